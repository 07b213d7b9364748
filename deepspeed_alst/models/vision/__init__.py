"""Divides images and videos among the ranks, encodes them, and sends their features to the tokens."""
