"""Continues sharded prompts one token at a time, from a KV cache that stays divided among the ranks.

Every rank runs the new tokens of all rows, laid out as `[1, rows]`. It attends to the keys that it holds, and the ranks
merge their results.
"""
