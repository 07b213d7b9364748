"""This package holds every private name of a library that we rely on, and every patch of a library's code.

A file is named after its library, or after the part of the library that it concerns. Code elsewhere only uses public
interfaces, and replaces attributes of the user's own model or trainer. `tests/upstream` has contract tests that fail
by name when a library changes.
"""
