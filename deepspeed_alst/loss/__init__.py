"""The output head that runs in tiles, what it computes from logits, and the reduction of losses across ranks.

This package may import `tiling` and the packages before that one.
"""
