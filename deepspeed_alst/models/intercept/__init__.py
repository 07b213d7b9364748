"""Routes a model's calls of attention, masks, scans, norms and rotary embeddings to this package."""
