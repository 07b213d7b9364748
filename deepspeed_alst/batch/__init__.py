"""Turns whole batches into shards, and loaders into optimizer steps."""
