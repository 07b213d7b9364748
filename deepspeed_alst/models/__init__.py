"""Everything that knows transformers' models: finding their parts, and running them on shards."""
