"""Implements the training command, `deepspeed --module deepspeed_alst.train`.

A run goes through `arguments.py` (its flags), `setup.py` (everything before the first step), `loop.py` (the steps) and
`export.py` (the trained model).
"""
