"""Loads a model for the commands, with its config overrides, its LoRA adapter and its source's files."""
