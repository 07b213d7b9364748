"""Checks on CPU ranks that a shrunken copy of a model trains exactly like plain transformers."""
