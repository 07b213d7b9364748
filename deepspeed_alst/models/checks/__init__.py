"""Runs trials on a few tokens, which show whether a model can be sharded exactly."""
