"""Tests `token_losses`, and this package's own functions of a tile's logits."""

import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import deepspeed_alst
from deepspeed_alst import token_losses
from deepspeed_alst.loss.divergence import Divergence
from deepspeed_alst.loss.logprobs import STATISTICS, Logprobs
from tests.cases import extended
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    hybrid,
    oracle,
    pair,
    same_gradients,
    since,
    start_engine,
    tiny,
    weights,
)


def z_loss(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1) + 0.1 * logits.logsumexp(-1) ** 2


def kl(logits, labels, teacher_logits):
    assert len(logits) <= 4 and not teacher_logits.requires_grad
    return F.kl_div(logits.log_softmax(-1), teacher_logits.log_softmax(-1), reduction="none", log_target=True).sum(-1)


def plain_losses(model, fn, teacher=None, *, input_ids, labels):
    """Computes from whole logits what `token_losses` returns. Like it, this gives `fn` four tokens at a time."""
    targets = labels[:, 1:].flatten()
    arguments = [model(input_ids).logits[:, :-1].flatten(0, 1), targets.clamp(min=0)]
    if teacher is not None:
        arguments.append(teacher(input_ids).logits[:, :-1].flatten(0, 1).detach())
    tiles = zip(*(argument.split(4) for argument in arguments), strict=True)
    losses = torch.cat([fn(*tile) for tile in tiles]) * (targets != -100)
    return F.pad(losses.view(len(labels), -1), (1, 0))


def _distil(stage, section):
    def loss(losses, model, teacher, rows):
        return (losses(model, kl, teacher, **rows) * torch.arange(9)).mean() + losses(model, z_loss, **rows).mean()

    config = ds_config(2, stage, **section)
    plain_student = build(tiny("gemma2", layers=1))
    plain_teacher = build(tiny("cohere", layers=1, hidden_size=32, logit_scale=0.5)).eval()
    student, teacher = copy.deepcopy(plain_student), copy.deepcopy(plain_teacher)
    start = weights(student)
    mpu = deepspeed_alst.prepare(teacher, config)
    if stage == 3:
        teacher = deepspeed.initialize(model=teacher, config=copy.deepcopy(config), mpu=mpu)[0]
    engine = start_engine(student, config)
    steps = [batch(2, 9, 0), batch(1, 9, 1, labelled=[7, 8]), batch(1, 9, 2)]
    for rows in steps:
        engine.backward(loss(token_losses, engine, teacher, rows))
        engine.step()
    expected, _, _ = oracle(plain_student, steps, lambda model, rows: loss(plain_losses, model, plain_teacher, rows))
    assert_close(since(start, student), expected)


@pytest.mark.parametrize(
    ("stage", "section"),
    [(0, {"disable_in_eval": True, "ring_size": 2}), extended(2, {"ring_size": 2}), (3, {})],
    ids=str,
)
def test_distillation_update(ranks, stage, section):
    ranks(2).run(_distil, stage, section)


def _on_a_hybrid():
    plain, prepared = pair(model=hybrid())
    rows = batch(2, 13)
    losses = {plain: plain_losses, prepared: token_losses}
    same_gradients(plain, prepared, lambda model: losses[model](model, z_loss, **rows).square().mean())


def test_on_a_hybrid(ranks):
    ranks(2).run(_on_a_hybrid)


def _with_fault(fault):
    def one_loss_for_the_tile(logits, labels):
        return logits.sum()

    def fails_on_one_rank(logits, labels):
        return logits.sum(1) * (1 / (1 - dist.get_rank()))

    config = tiny(layers=1)
    plain, student = pair(model=config)
    if fault == "shape":
        token_losses(student, one_loss_for_the_tile, **batch())
    elif fault == "error":
        token_losses(student, fails_on_one_rank, **batch())
    elif fault == "size":
        _, teacher = pair(size=1, model=config)
        token_losses(student, kl, teacher, **batch())
    else:
        token_losses(student, kl, plain, **batch())


@pytest.mark.parametrize(
    ("fault", "message"),
    [("shape", "a loss for each token"), ("error", "by zero"), ("size", "same size"), ("plain", "not prepared")],
)
def test_faults_reach_every_rank(ranks, fault, message):
    fails_everywhere(ranks(2), message, _with_fault, fault)


def _same_values_and_gradients(ours, theirs):
    logits = torch.randn(11, 70_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 3
    logits.requires_grad_()
    got, expected = ours(logits * 1), theirs(logits)
    torch.testing.assert_close(got, expected)
    output_grad = torch.arange(got.numel(), dtype=got.dtype).view_as(got).cos()
    torch.testing.assert_close(*(torch.autograd.grad(output, logits, output_grad) for output in (got, expected)))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_divergence(beta):
    teacher = torch.arange(11 * 70_000, dtype=torch.float64).view(11, -1).sin() * 4

    def divergence(p, q):
        return (p * (p / q).log()).sum(1)

    def plain(logits):
        p, q = (logits / 0.8).softmax(-1), (teacher / 0.8).softmax(-1)
        if beta == 0:
            value = divergence(q, p)
        elif beta == 1:
            value = divergence(p, q)
        else:
            mixture = (1 - beta) * p + beta * q
            value = (1 - beta) * divergence(p, mixture) + beta * divergence(q, mixture)
        return torch.stack([value, -(p * p.log()).sum(1).detach()], 1)

    _same_values_and_gradients(lambda logits: Divergence(beta, 0.8)(logits, None, teacher), plain)


def test_statistics():
    targets = torch.arange(11) * 5

    def plain(logits):
        p = (logits / 0.8).softmax(-1)
        with_gradient = [p[range(11), targets].log(), -(p * p.log()).sum(1)]
        without_gradient = [p.argmax(1) == targets, logits.mean(1) / 0.8, p.square().sum(1).log()]
        return torch.stack([*with_gradient, *(column.detach() for column in without_gradient)], 1)

    _same_values_and_gradients(lambda logits: Logprobs(0.8, STATISTICS)(logits, targets), plain)
