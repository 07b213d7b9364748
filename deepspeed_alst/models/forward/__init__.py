"""Implements the forward pass of a prepared model, which takes whole batches and runs on shards."""
