"""Chooses what a pass keeps for backward, and predicts its memory and time.

A model is measured once, on `meta` tensors. Formulas turn that profile into costs at any length, and one search finds
the fastest plan that fits, both for a running job and for `deepspeed-alst plan`.
"""
