"""Launchers, process groups, the mpu, collectives and index arithmetic.

This package may import `config` and `upstream`.
"""
