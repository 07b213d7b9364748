"""All that knows transformers: finding the parts of a model and running them on a shard."""
