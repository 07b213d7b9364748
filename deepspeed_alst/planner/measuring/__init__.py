"""Measures a model once, on a copy with `meta` tensors. It imports from no other folder of the planner."""
