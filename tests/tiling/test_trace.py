"""Which products a rerun skips."""

import pytest
import torch
from torch import nn

from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.tiling.products import skip_forward
from deepspeed_alst.tiling.trace import trace_layer
from tests.harness import batch, pair, tiny

QKV = ["q_proj", "k_proj", "v_proj"]


def skipped_by_run(trace):
    """Returns the linears that three runs of a layer with one point skip, among those that the run reaches."""
    before = [linear for linear in trace.linears if linear in trace.feeding[0]]
    after = [linear for linear in trace.linears if linear not in before]
    in_forward = trace.unused(values_at=[1])
    in_backward_to_point = [linear for linear in trace.unused(graph_to=[0]) if linear in before]
    in_backward_to_end = [linear for linear in trace.unused(graph_to=[1]) if linear in after]
    return in_forward, in_backward_to_point, in_backward_to_end


def _skipped(family):
    model = pair(model=tiny(family, 4))[1]
    model(**batch())
    known = prepared_of(model).state.findings.current(model)._known
    (traced,) = (found for (question, _), found in known.items() if question[0] is model.model.layers[-1])
    names = {module: name.split(".")[-1] for name, module in model.named_modules()}
    return [[names[linear] for linear in linears] for linears in skipped_by_run(traced.trace)]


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

    def run(exchange):
        before = layer.before(torch.ones(1, 1, 4, requires_grad=True))
        return use(before, layer.after(exchange("site", before)))

    with torch.autograd.graph.save_on_cpu():
        trace = trace_layer(layer, run, lambda site, call: call, torch.device("cpu"))
    assert (layer.before in trace.unused(values_at=[1])) == skipped_before
    assert (layer.after in trace.unused(graph_to=[1])) == skipped_after


def test_each_run_of_a_layer_with_two_points_needs_only_its_own_products():
    layer = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("first", "between", "second", "last")})

    def run(exchange):
        hidden = torch.ones(1, 1, 4, requires_grad=True)
        hidden = hidden + layer.between(exchange("one", layer.first(hidden)))
        return hidden + layer.last(exchange("two", layer.second(hidden)))

    trace = trace_layer(layer, run, lambda site, call: call, torch.device("cpu"))
    assert trace.sites == ["one", "two"]
    assert trace.unused(values_at=[1]) == [layer.first, layer.last]
    assert trace.unused(values_at=[2]) == [layer.first, layer.second]
    assert trace.unused(graph_to=[1]) == [layer.first, layer.second, layer.last]


def test_a_skipped_product_is_nan_and_has_its_true_gradients():
    linear, inputs, grad = nn.Linear(3, 2), torch.randn(1, 4, 3, requires_grad=True), torch.randn(1, 4, 2)
    with skip_forward([linear]):
        skipped = linear(inputs)
    assert skipped.isnan().all()
    leaves = [inputs, *linear.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad) for out in (skipped, linear(inputs))))
