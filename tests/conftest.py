import functools

import pytest

from deepspeed_alst.cli.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a pool of n gloo ranks that lasts the whole run."""
    pools = []

    @functools.cache
    def pool(size):
        pools.append(Ranks(size))
        return pools[-1]

    yield pool
    for each in pools:
        each.close()
