"""Computes causal attention over a sharded sequence: its blocks, the Ulysses exchange and the ring."""
