"""Holds the output head that runs in tiles, what it computes from logits, and the reduction of losses across ranks."""
