"""Holds the back ends that compute attention on one block of queries and keys, and the table that picks among them."""
