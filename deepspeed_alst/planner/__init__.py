"""Chooses what a pass keeps for backward, and predicts its memory and time.

`measuring` runs a model once, on `meta` tensors. `costs` turns that profile into memory and time at any length, and
`search` finds the fastest plan that fits. Both a running `job` and the `command` `deepspeed-alst plan` use that search.
"""
