"""Runs one rank that steps through several lengths, and reports the processor time of each step and of its planning.

A case lists the lengths as "steps", and may give the peer's "tiles". With "mock_ranks", the process is the first of
that many ranks on the mock H100.
"""

import contextlib
import functools
import json
import sys
import time
from collections import Counter
from unittest import mock

import torch
from measure import Contender, join_ranks, make_batch, report, wait_for_turn

from deepspeed_alst.models.forward import layer_code
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.models.forward.sharded_pass import ShardedPass
from deepspeed_alst.planner.job.budget import Budget

TIMED = {
    "call": (PreparedModel, "_run_sharded"),
    "model": (ShardedPass, "run"),
    "trace": (layer_code, "trace_layer"),
    "plan": (Budget, "plan"),
}


def start_timers():
    """Returns a counter that gets the processor seconds spent in each function of `TIMED`."""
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
    """Makes the host read back from the mock what a healthy step would give, without computing any value.

    Computing the mock's values would take more host time than the step itself.
    """
    from mock_h100.card import card

    card().copy_limit = 1 << 16  # Longer copies are the card's work.
    real_item = torch.Tensor.item
    real_bool = torch.Tensor.__bool__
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
    on_mock = "mock_ranks" in case
    during_start = during_later_steps = contextlib.nullcontext
    if on_mock:
        from mock_h100.card import join_job
        from mock_h100.triton_tuning import take_first_configs
        from mock_h100.values import SMALL, Values

        join_job(case["mock_ranks"])
        during_start = functools.partial(Values, SMALL)  # The checks of the model and the kernels need values.
        during_later_steps = without_values
    else:
        join_ranks(case)
    with during_start():
        contender = Contender(case)
    spent = start_timers()
    if on_mock:
        take_first_configs()
    contender.tiles |= case.get("tiles", {})
    for step, length in enumerate(case["steps"]):
        if not wait_for_turn():
            return
        with during_start() if step == 0 else during_later_steps():
            batch = make_batch(case, length, on_host=case["kind"] == "ours")
            spent.clear()
            began = time.process_time()
            contender.step(batch)
            seconds = time.process_time() - began
        # Planning is all that the prepared model does around the model's own forward, plus the traces of layers.
        planning = spent["call"] - spent["model"] + spent["trace"]
        report({"seconds": seconds, "planning": planning, "plan": spent["plan"]})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
