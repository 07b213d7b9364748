"""Computes attention in which each query reads only the keys that were picked for it.

Queries stay on their rank, and the keys of the whole sequence are gathered. Nothing here knows a model.
"""
