"""From whole batches to shards, and from loaders to optimizer steps."""
