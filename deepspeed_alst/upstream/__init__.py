"""This package holds every private name of a library that we rely on, and every patch that we apply to a library.

Each library has one file here, and contract tests in `tests/upstream` that fail by name when the library changes.
These files import nothing from the rest of `deepspeed_alst`.
"""
