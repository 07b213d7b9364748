"""Runs a token-wise function in tiles of tokens, and a decoder layer in tiles around its exchange points."""
