"""Checks what we assume of torch's private names, and that our patches of torch stay on one thread."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import nn

from deepspeed_alst.upstream import torch as upstream

REGISTER = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


def call(module):
    module(torch.ones(1, 2, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("kind", REGISTER)
def test_hook_tables(kind):
    module, calls = nn.Linear(2, 2), []

    def hook(*args):
        calls.append(kind)

    handle = getattr(module, f"register_{kind}")(hook)
    assert upstream.hook_tables(module) == [{handle.id: hook}]
    with upstream.with_hooks(module, upstream.copy_hooks(module, without=lambda other: other is hook)):
        call(module)
    assert not calls
    call(module)
    assert calls == [kind]
    assert upstream.take_backward_hooks(module, bool) == ([hook] if kind == "full_backward_hook" else [])


def test_no_hook_table_is_unknown():
    tables = {name for name in vars(nn.Module()) if name.startswith(("_forward", "_backward"))}
    assert tables == upstream.copy_hooks(nn.Module()).keys()


@pytest.mark.parametrize("kind", REGISTER[:2])
def test_global_hook_tables(kind):
    with getattr(nn.modules.module, f"register_module_{kind}")(print) as handle:
        assert upstream.global_hooks() == {handle.id: print}


def test_call_impl_is_the_whole_call():
    module, calls = nn.Identity(), []
    module.register_forward_hook(lambda *args: calls.append(None))
    with upstream.patch_call(module, lambda value: value + 1):
        assert module(1) == 2 and not calls
    assert upstream.whole_call(module)(1) == 1 and calls


def test_parameters_and_buffers():
    norm = nn.BatchNorm1d(1)
    with upstream.state_restored(norm), upstream.with_weights(norm, {"weight": torch.zeros(1)}):
        assert not norm(torch.tensor([[1.0], [3.0]])).any() and norm.running_mean
    assert norm.weight and not norm.running_mean


def test_tensor_backward_hooks():
    weight = torch.ones(1, requires_grad=True)
    handle = weight.register_hook(torch.neg)
    assert upstream.gradient_hooks(weight) == {handle.id: torch.neg}
    with upstream.without_gradient_hooks([weight]):
        assert torch.autograd.grad(weight * 2, weight)[0] == 2
    assert torch.autograd.grad(weight * 2, weight)[0] == -2


@pytest.mark.parametrize("holder", [None, "a hook", "a view", "another branch", "the caller"])
def test_use_counts_tell_a_shared_gradient(holder):
    answers, kept = [], []

    class Ask(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value.clone()

        @staticmethod
        def backward(ctx, *grads):
            answers.append(upstream.only_backward_holds(grads))

    value = torch.ones(3, requires_grad=True)
    branch, out = value * 3, Ask.apply(value)
    if holder in ("a hook", "a view"):
        out.register_hook(lambda grad: kept.append(grad if holder == "a hook" else grad.detach()[1:]))
    root = {"another branch": (out + branch) * 2, "the caller": out}.get(holder, out * 2)
    root.backward(torch.ones(3))
    assert answers == [holder is None]


def test_saved_result_and_schemas():
    value = torch.ones(1, requires_grad=True)
    assert upstream.backward_reads(value.tanh()) and not upstream.backward_reads(value.sin())
    assert upstream.mutates(upstream.aten.add_.Tensor) and not upstream.mutates(upstream.aten.add.Tensor)


def test_init_fn_of_a_custom_operator():
    @torch.library.custom_op("contract::twice", mutates_args=())
    def twice(value: torch.Tensor) -> torch.Tensor:
        return value * 2

    assert list(upstream.signature_of(twice).parameters) == ["value"]


def test_recompile_limit():
    with upstream.recompile_limit(77):
        assert torch._dynamo.config.recompile_limit == 77


def test_allocator_settings():
    assert inspect.isbuiltin(torch._C._accelerator_setAllocatorSettings)


def _timeout():
    group = torch.distributed.new_group(timeout=timedelta(seconds=77))
    return upstream.timeout_of(group, torch.device("cpu"))


def test_timeout_of_a_group(ranks):
    assert ranks(2).run(_timeout)[0] == timedelta(seconds=77)


def _counts():
    group = torch.distributed.new_group()
    before = upstream.collectives_started()
    torch.distributed.all_reduce(torch.ones(1), group=group)
    return [count - before[name] for name, count in upstream.collectives_started().items() if count != before[name]]


def test_sequence_number_of_a_group(ranks):
    assert ranks(2).run(_counts) == [[1], [1]]


def test_identity_of_a_tensor():
    tensor = torch.ones(4)
    before = upstream.identity(tensor)
    assert before == upstream.identity(tensor.detach())
    assert before not in [upstream.identity(other) for other in (tensor.clone(), tensor[1:], tensor.mul_(2))]


def test_version_of_a_tensor():
    tensor = torch.zeros(2)
    before, alias = upstream.version_of(tensor), tensor.detach()
    assert upstream.version_of(alias) == before != upstream.version_of(tensor.add_(1)) == upstream.version_of(alias)
    with torch.inference_mode():
        tensor = torch.zeros(2)
        assert upstream.version_of(tensor) != upstream.version_of(tensor)


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_autocast_accepts_meta_on_the_calling_thread_only():
    real_autocast = torch.autocast
    with upstream.autocast_accepts_meta():
        with torch.autocast(device_type="meta", enabled=False), torch.autocast("cpu"):
            assert torch.is_autocast_enabled("cpu")
        with pytest.raises(RuntimeError):
            on_another_thread(torch.autocast, "meta")
    assert torch.autocast is real_autocast


def test_device_properties_accept_meta_on_the_calling_thread_only():
    meta = torch.device("meta")
    with mock.patch("torch.cuda.get_device_properties", lambda device: device):
        with upstream.device_properties_accept_meta():
            assert torch.cuda.get_device_properties(meta) is None
            assert torch.cuda.get_device_properties(1) == 1
            assert on_another_thread(torch.cuda.get_device_properties, meta) == meta
        assert torch.cuda.get_device_properties(meta) == meta
