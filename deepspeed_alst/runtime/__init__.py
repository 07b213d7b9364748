"""Joining a model to a DeepSpeed engine."""
