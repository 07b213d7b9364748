"""Holds heads, which turn a shard's last hidden states into the results of the whole batch."""
