"""The fused head and the reduction of losses across ranks."""
