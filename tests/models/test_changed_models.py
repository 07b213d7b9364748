"""A model still trains exactly after its user has changed it in a token-wise way."""

import copy
import warnings

import pytest
import torch
from torch import nn

from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    matches_oracle,
    oracle,
    pair,
    same_gradients,
    since,
    start_engine,
    tiny,
    train,
    weights,
)
from tests.models.helpers import DOWN_PROJECTION, change_output, extended, loss_on_one_row


def hook_tanh_on_projection(model):
    change_output(model, DOWN_PROJECTION, torch.tanh)


def wrap_projection(model):
    model.model.layers[1].mlp.down_proj = nn.Sequential(model.get_submodule(DOWN_PROJECTION), nn.Tanh())


def square_after_mlp(model):
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda hidden: type(mlp).forward(mlp, hidden).square()


def halve_some_gradients(model):
    for name in (DOWN_PROJECTION, "model.layers.0.self_attn.q_proj", "lm_head", "model.norm"):
        model.get_submodule(name).weight.register_hook(lambda grad: grad * 0.5)


def change_some_tokens(model):
    def tanh_behind_a_branch(output):
        is_chosen = output[..., 0] > output[..., 1:].amax(-1)
        if not is_chosen.any():
            return output
        return torch.where(is_chosen[..., None], output.tanh(), output)

    def square_by_value(output):
        return torch.where(output[..., :1] > 0.1, output.square(), output)

    change_output(model, DOWN_PROJECTION, tanh_behind_a_branch)
    change_output(model, "model.layers.0.mlp", square_by_value)


def _change_after_a_step(change, stage):
    plain = build(tiny())
    prepared = copy.deepcopy(plain)
    start = weights(plain)
    engine = start_engine(prepared, ds_config(stage=stage))

    first_batch = batch(1, 13)
    train(engine, [first_batch])
    oracle(plain, [[first_batch]])
    change(plain)
    change(prepared)
    # Few tokens take the branch in `change_some_tokens`, so that change needs a longer batch.
    second_batch = batch(2, 41 if change is change_some_tokens else 11, seed=1)
    train(engine, [second_batch])
    oracle(plain, [[second_batch]])

    start = dict(zip(weights(plain), start.values(), strict=True))  # A change may rename weights.
    assert_close(since(start, prepared), since(start, plain))
    engine.destroy()


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        extended(hook_tanh_on_projection, 0),
        (hook_tanh_on_projection, 3),
        (wrap_projection, 0),
        (square_after_mlp, 0),
        (change_some_tokens, 0),
        extended(halve_some_gradients, 2),
        (halve_some_gradients, 3),
    ],
)
def test_token_wise_changes_after_the_first_step_are_exact(ranks, change, stage):
    ranks(2).run(_change_after_a_step, change, stage)


def _unfreeze_after_a_pass():
    plain, prepared = pair()
    prepared.model.layers.requires_grad_(False)
    loss_on_one_row(prepared).backward()
    prepared.requires_grad_(True)
    same_gradients(plain, prepared, loss_on_one_row)


def test_weights_that_are_unfrozen_later_get_their_gradients(ranks):
    ranks(2).run(_unfreeze_after_a_pass)


def _remove_a_hook_before_backward():
    def loss_of(model):
        with change_output(model, DOWN_PROJECTION, torch.tanh):
            return loss_on_one_row(model)

    same_gradients(*pair(), loss_of)


def test_a_hook_that_is_removed_before_backward_still_counts(ranks):
    ranks(2).run(_remove_a_hook_before_backward)


def _run_with_a_hook_that_removes_itself():
    def loss_of(model):
        def double_once(output):
            handle.remove()
            return output * 2

        handle = change_output(model, "model.layers.0", double_once)
        return loss_on_one_row(model)

    same_gradients(*pair(), loss_of)


def test_the_check_does_not_use_up_a_hook_that_removes_itself(ranks):
    ranks(2).run(_run_with_a_hook_that_removes_itself)


def _train_while_detecting_anomalies(family):
    with torch.autograd.detect_anomaly():
        matches_oracle([batch(1, 13)], model=tiny(family, layers=1))


@pytest.mark.parametrize("family", [extended("llama"), "qwen3"])
def test_anomaly_detection_raises_no_false_alarm(ranks, family):
    ranks(2).run(_train_while_detecting_anomalies, family)


def _warnings_of_tiles():
    _, model = pair()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name in ("model.layers.0", DOWN_PROJECTION, "model.layers.0.mlp"):
            change_output(model, name, torch.tanh)
            loss_on_one_row(model)
    return [str(warning.message) for warning in caught if "sees tiles" in str(warning.message)]


def test_one_warning_names_the_first_hook_inside_a_layer(ranks):
    for (message,) in ranks(2).run(_warnings_of_tiles):
        assert DOWN_PROJECTION in message


def _state_after_each_of_two_passes():
    def count_call(module, args):
        module.calls.add_(1)

    _, model = pair()
    norm = model.model.norm
    norm.register_buffer("calls", torch.zeros(()))
    norm.register_forward_pre_hook(count_call)
    states = []
    for _ in range(2):
        torch.manual_seed(0)
        norm.calls.zero_()
        loss_on_one_row(model)
        states.append((torch.rand(()).item(), norm.calls.item()))
    return states


def test_the_check_leaves_no_trace_in_buffers_or_random_numbers(ranks):
    for with_check, without_check in ranks(2).run(_state_after_each_of_two_passes):
        assert with_check == without_check
