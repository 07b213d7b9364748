import functools
import multiprocessing
import os

import pytest

from deepspeed_alst.verifier.ranks import Ranks

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test builds.


def pytest_collection_modifyitems(items):
    for item in items:
        if "ranks" in item.fixturenames:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a pool of n gloo ranks that lasts the whole run.

    The ranks are forked from a server that has imported the libraries once, so a new pool starts in a second.
    """
    multiprocessing.set_forkserver_preload(["tests.preload"])
    pools = []

    @functools.cache
    def pool(size):
        pools.append(Ranks(size, start_method="forkserver"))
        return pools[-1]

    yield pool
    for each in pools:
        each.close()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with a real tokenizer and chat template."""
    from transformers import AutoTokenizer

    from tests.harness import build, tiny

    folder, tokenizer = (
        tmp_path_factory.mktemp("model"),
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
    build(tiny(vocab_size=len(tokenizer), hidden_size=16, tie_word_embeddings=True)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
