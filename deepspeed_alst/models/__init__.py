"""Holds everything that knows transformers' models: it finds their parts, and runs them on shards."""
