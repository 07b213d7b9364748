"""Builds test matrices of which `make test` runs only a covering part."""

import itertools

import pytest


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def matrix(*axes, always):
    """Returns every combination of the axes' values. Those that are not listed in `always` are marked `extended`."""
    combinations = list(itertools.product(*axes))
    assert all(combination in combinations for combination in always)
    return [combination if combination in always else extended(*combination) for combination in combinations]
