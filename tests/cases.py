"""Builds test matrices of which `make test` runs only a covering part."""

import itertools

import pytest


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def cases(usual, among):
    """Returns test parameters for all cases `among`, of which only the `usual` ones run in `make test`."""
    assert all(case in among for case in usual)
    return [pytest.param(*case) if case in usual else extended(*case) for case in among]


def matrix(*axes, always):
    """Returns every combination of the axes' values. Those that are not listed in `always` are marked `extended`."""
    return cases(always, list(itertools.product(*axes)))
