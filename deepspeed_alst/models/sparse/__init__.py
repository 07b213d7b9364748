"""Finds a model's sparse attention, and runs its own indexers and compressors on parts of a sequence."""
