"""One rank that steps through the case's lengths, and reports the processor time of each step and of its planning."""

import contextlib
import json
import sys
import time
from collections import Counter
from unittest import mock

import torch
from measure import Contender, go_on, join_ranks, make_batch, report

from deepspeed_alst.models.forward import layers
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.models.forward.sharded_pass import ShardedPass
from deepspeed_alst.planner.budget import Budget

TIMED = {
    "call": (PreparedModel, "_sharded"),
    "model": (ShardedPass, "run"),
    "trace": (layers, "trace_layer"),
    "plan": (Budget, "plan"),
}


def start_timers():
    """Returns the processor seconds spent in each function of `TIMED`."""
    spent = Counter()

    def timed(label, function):
        def wrapper(*args, **kwargs):
            began = time.process_time()
            result = function(*args, **kwargs)
            spent[label] += time.process_time() - began
            return result

        return wrapper

    for label, (owner, name) in TIMED.items():
        setattr(owner, name, timed(label, getattr(owner, name)))
    return spent


@contextlib.contextmanager
def without_values():
    """The mock's values cost more host time than a step. So what the host reads back is that of a healthy step."""
    from mock_h100.card import card

    card().copy_limit = 1 << 16  # Longer copies are the card's work.
    real_item, real_bool = torch.Tensor.item, torch.Tensor.__bool__
    stand_ins = {
        "item": lambda tensor: real_item(torch.zeros((), dtype=tensor.dtype) if tensor.is_cuda else tensor),
        "__bool__": lambda tensor: not tensor.is_cuda and real_bool(tensor),
        "isfinite": lambda tensor: torch.tensor(True),
    }
    # transformers reads from the card whether the peer's row holds several documents.
    one_document = mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None)
    with mock.patch.multiple(torch.Tensor, **stand_ins), one_document:
        yield


def main(case):
    first = later = contextlib.nullcontext
    if "mock_ranks" in case:
        from mock_h100.card import join_job
        from mock_h100.triton_tuning import take_first_configs
        from mock_h100.values import SMALL, Values

        join_job(case["mock_ranks"])
        first, later = (lambda: Values(SMALL)), without_values
    else:
        join_ranks(case)
    with first():
        contender, spent = Contender(case), start_timers()
    if "mock_ranks" in case:
        take_first_configs()
    contender.tiles |= case.get("tiles", {})
    for step, length in enumerate(case["steps"]):
        if not go_on():
            return
        with later() if step else first():
            batch = make_batch(case, length, on_host=case["kind"] == "ours")
            spent.clear()
            began = time.process_time()
            contender.step(batch)
            seconds = time.process_time() - began
        planning = spent["call"] - spent["model"] + spent["trace"]
        report({"seconds": seconds, "planning": planning, "plan": spent["plan"]})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
