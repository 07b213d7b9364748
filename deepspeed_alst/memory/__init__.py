"""Tiling, recomputation and offload."""
