"""A structural copy has tensors of its own, and nothing in it leads back to the original."""

import functools
import inspect
import types

import pytest
import torch
from torch import nn
from transformers import PreTrainedConfig

from deepspeed_alst.upstream.module_copy import StructuralCopy


def copy_of(model, configs=(), keeps_hook=lambda hook: False):
    """Returns a copy in which every weight and buffer is zero."""
    return StructuralCopy(list(model.modules()), configs, torch.zeros_like, keeps_hook).of(model)


def test_what_was_shared_stays_shared_within_the_copy():
    first, second, config = nn.Linear(2, 2), nn.Linear(2, 2), PreTrainedConfig(window=3)
    second.weight = first.weight
    first.config = second.config = config
    model = nn.Sequential(first, second, first, nn.BatchNorm1d(2))
    copy = copy_of(model, [config])
    assert copy[0] is copy[2] and copy[0] is not first
    assert copy[0].weight is copy[1].weight and not copy[0].weight.any()
    assert copy[0].config is copy[1].config and copy[0].config is not config and copy[0].config.window == 3
    assert not copy[3].running_var.any() and model[3].running_var.all()


def test_hooks_are_filtered_and_the_copy_s_tables_are_its_own():
    model, calls = nn.Identity(), []

    def kept(*args):
        calls.append("kept")

    model.register_forward_hook(kept)
    model.register_forward_hook(lambda *args: calls.append("left out"))
    copy = copy_of(model, keeps_hook=lambda hook: hook is kept)
    copy.register_forward_pre_hook(lambda *args: calls.append("added"))
    copy(1)
    model(1)
    assert calls == ["added", "kept", "kept", "left out"]


def in_a_closure(linear):
    forward = linear.forward

    @functools.wraps(forward)
    def wrapper(input):
        return forward(input)

    return wrapper


WRAPPERS = {
    "a bound method": lambda linear: types.MethodType(nn.Linear.forward, linear),
    "a partial": lambda linear: functools.partial(nn.Linear.forward, linear),
    "a default": lambda linear: lambda input, *, weight=linear.weight: input @ weight,
    "a closure": in_a_closure,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_replaced_forward_runs_on_the_copy(wrapper):
    linear = nn.Linear(2, 2)
    linear.forward = WRAPPERS[wrapper](linear)
    copy = copy_of(linear)
    assert not copy(torch.ones(2)).any() and linear(torch.ones(2)).all()
    assert inspect.signature(copy.forward).parameters.keys() == inspect.signature(linear.forward).parameters.keys()


def test_a_compiled_module_s_copy_runs_itself():
    linear = nn.Linear(2, 2)
    linear.compile(backend="eager")
    assert not copy_of(linear)(torch.ones(2)).any()


def test_a_function_that_refers_to_nothing_copied_is_shared():
    def recursive(depth):
        return recursive(depth - 1) if depth else None

    model = nn.Identity()
    model.function = recursive
    assert copy_of(model).function is recursive
