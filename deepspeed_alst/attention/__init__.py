"""Exact causal attention over a sharded sequence: Ulysses exchange, ring and local kernels."""
