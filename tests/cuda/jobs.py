"""Runs full-size training steps on the mock, as the first rank of a job."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import torch
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
from deepspeed.runtime.engine import DeepSpeedEngine
from transformers.initialization import no_init_weights

import deepspeed_alst
from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.planner.costs.pass_costs import MemoryUse
from deepspeed_alst.planner.job.budget import Budget
from deepspeed_alst.planner.search.plan_search import SIZE_SHARE
from mock_h100.card import card, join_job
from mock_h100.packages import import_mamba_without_its_extension
from mock_h100.values import SMALL, Values

K = 1024
GIB = 2**30
README_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
    "zero_optimization": {"stage": 3},
    "sequence_parallel": {"size": 8},
}


def run_as_first_rank(function, *args, ranks=8, **kwargs):
    """Returns the function's result from a process of its own, as DeepSpeed frees an engine's memory only in part."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "deepspeed_alst.train.loop"])
    with ProcessPoolExecutor(1, context, _join, (ranks,)) as process:
        return process.submit(function, *args, **kwargs).result()


def _join(ranks):
    import_mamba_without_its_extension()
    join_job(ranks)
    # DeepSpeed compiles these two with the CUDA toolkit, and its CPU Adam would write every page of the moments.
    for builder in (FusedAdamBuilder, CPUAdamBuilder):
        builder.load = lambda self, verbose=False: _IdleOp()


class _IdleOp:
    def __getattr__(self, name):
        return lambda *args: 0


def with_sections(**sections):
    """Returns the README's config, with these keys added to its sections."""
    return README_CONFIG | {name: README_CONFIG.get(name, {}) | keys for name, keys in sections.items()}


def on_card(config):
    with no_init_weights(), torch.device("cuda"):
        return model_class(config).from_config(config, dtype=torch.bfloat16).train()


def row(tokens, documents=None):
    ids = torch.randint(3, 1000, (1, tokens), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    if documents:
        batch["position_ids"] = torch.cat([torch.arange(length) for length in documents])[None]
    return batch


@dataclass
class StepRecord:
    plan: Plan
    predicted: MemoryUse
    before: int = 0  # what was allocated when the pass began
    added: int = 0  # the most that forward and backward allocated beyond what is held between steps


@contextlib.contextmanager
def recorded_steps():
    """Yields a list that gets a record of each training pass. No launch may be refused or made on a null pointer."""
    real_log = Budget._log
    real_forward = DeepSpeedEngine.forward
    real_backward = DeepSpeedEngine.backward
    records = []
    between_steps = []  # This is read before the plan, by when ZeRO-3 has already fetched the first layers.

    def forward(*args, **kwargs):
        between_steps.append(torch.cuda.memory_allocated())
        return real_forward(*args, **kwargs)

    def log(self, plan, use):
        torch.cuda.reset_peak_memory_stats()
        records.append(StepRecord(plan, use, torch.cuda.memory_allocated()))
        real_log(self, plan, use)

    def backward(*args, **kwargs):
        real_backward(*args, **kwargs)
        records[-1].added = torch.cuda.max_memory_allocated() - between_steps[-1]

    with (
        mock.patch.object(Budget, "_log", log),
        mock.patch.multiple(DeepSpeedEngine, forward=forward, backward=backward),
    ):
        yield records
    assert not card().null_launches and not card().refused_launches


def start_engine(model, config):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return deepspeed_alst.initialize(model=model, config=config, model_parameters=trained)[0]


def train(model, config, batches):
    """Takes a step on each batch, and returns their records."""
    with Values(SMALL), recorded_steps() as records:
        engine = start_engine(model, config)
        for batch in batches:
            engine.backward(engine(**batch).loss)
            engine.step()
    assert not engine.skipped_steps
    return records


def assert_predicted(record):
    """Asserts that a step allocated about what its plan predicted.

    The prediction may be as low as the margin of a budget allows for. It may be high by 5%, plus the 3 GiB of weights
    that ZeRO-3 may gather by default, which it counts whether or not they are there at the peak.
    """
    predicted = record.predicted.peak / GIB
    added = record.added / GIB
    assert SIZE_SHARE * added <= predicted <= 1.05 * added + 3, (predicted, added, str(record.plan))


def assert_tuned_at_length(tuned):
    """Asserts that Triton's autotuners ran, and only on long calls. `tuned` is the result of `take_first_configs`."""
    lengths = [length for length in tuned.values() if length]
    assert lengths and min(lengths) >= 4096, tuned
