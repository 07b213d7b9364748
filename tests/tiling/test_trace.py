"""Which products a rerun skips."""

import pytest
import torch
from torch import nn

from deepspeed_alst.attention.sharded import AttentionCall, MaskSpec
from deepspeed_alst.kernels.base import SoftmaxOptions
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.tiling.products import skip_forward
from deepspeed_alst.tiling.trace import trace_layer
from tests.harness import batch, pair, tiny

QKV = ["q_proj", "k_proj", "v_proj"]


def names_in(model, trace):
    names = {part: name.split(".")[-1] for name, part in model.named_modules()}
    return [
        [names[part] for part in parts] for parts in (trace.feeds_attention, trace.ends_projection, trace.ends_layer)
    ]


def _skipped(family):
    model = pair(model=tiny(family, 4))[1]
    model(**batch())
    known = prepared_of(model).state.findings.current(model)._known
    (trace,) = (found for (question, _), found in known.items() if question[0] is model.model.layers[-1])
    return names_in(model, trace.layer)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", [QKV, QKV, ["down_proj"]]),
        ("gemma2", [QKV, QKV, []]),  # a norm reads the MLP's output
        ("qwen3", [QKV, ["v_proj"], ["down_proj"]]),  # and here the queries and keys
        ("qwen3_next", [["k_proj", "v_proj"], ["v_proj"], []]),  # q_proj also makes a gate
    ],
)
def test_reruns_skip_only_unused_products(ranks, family, expected):
    assert ranks(2).run(_skipped, family)[0] == expected


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.value = value
        return value * value


def by_pointer(value):
    value.data_ptr()
    return torch.zeros(value.shape)


def filled_unseen(value):
    return torch.empty(value.shape)


@pytest.mark.parametrize(
    ("use", "skipped_before", "skipped_after"),
    [
        (lambda before, after: after, True, True),
        (lambda before, after: after + before, False, True),
        (lambda before, after: after.tanh(), True, False),
        (lambda before, after: Stashing.apply(after), True, False),
        (lambda before, after: after + torch.where(before > 1e9, 1.0, 0.0), False, True),
        (lambda before, after: torch.zeros(after.shape).add_(before)[0] + after, False, True),
        (lambda before, after: torch.empty(after.shape).copy_(after), True, True),
        (lambda before, after: after + by_pointer(before), False, True),
        (lambda before, after: after + filled_unseen(before), False, True),
        (lambda before, after: after + before if after.sum() > 1e9 else after, False, False),
        (lambda before, after: after * len(after.tolist()), False, False),
    ],
)
def test_a_product_is_kept_if_anything_could_use_it(use, skipped_before, skipped_after):
    layer = nn.ModuleDict({"before": nn.Linear(4, 4), "after": nn.Linear(4, 4)})

    def run(attend):
        before = layer.before(torch.ones(1, 1, 4, requires_grad=True))
        return use(
            before, layer.after(attend(AttentionCall(before, before, before, None, SoftmaxOptions(1.0), MaskSpec())))
        )

    with torch.autograd.graph.save_on_cpu():
        trace = trace_layer(layer, run, torch.device("cpu"))
    assert (len(trace.feeds_attention), len(trace.ends_layer)) == (skipped_before, skipped_after)


def test_a_skipped_product_is_nan_and_has_its_true_gradients():
    linear, inputs, grad = nn.Linear(3, 2), torch.randn(1, 4, 3, requires_grad=True), torch.randn(1, 4, 2)
    with skip_forward([linear]):
        skipped = linear(inputs)
    assert skipped.isnan().all()
    leaves = [inputs, *linear.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad) for out in (skipped, linear(inputs))))
