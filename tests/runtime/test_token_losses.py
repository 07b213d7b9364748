"""`token_losses`, and the functions of a tile's logits that we bring."""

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
    logits = [each(input_ids).logits[:, :-1].flatten(0, 1) for each in (model, teacher) if each is not None]
    targets = labels[:, 1:].flatten()
    parts = [each.split(4) for each in (logits[0], targets.clamp(min=0), *(each.detach() for each in logits[1:]))]
    return F.pad((torch.cat(list(map(fn, *parts))) * (targets != -100)).view(len(labels), -1), (1, 0))


def _distil(stage, section):
    def loss(losses, model, teacher, rows):
        return (losses(model, kl, teacher, **rows) * torch.arange(9)).mean() + losses(model, z_loss, **rows).mean()

    plain, frozen = build(tiny("gemma2")), build(tiny("cohere", hidden_size=32, logit_scale=0.5)).eval()
    config, model, teacher = ds_config(2, stage, **section), copy.deepcopy(plain), copy.deepcopy(frozen)
    mpu = deepspeed_alst.prepare(teacher, config)
    if stage == 3:
        teacher = deepspeed.initialize(model=teacher, config=copy.deepcopy(config), mpu=mpu)[0]
    engine, start = start_engine(model, config), weights(plain)
    steps = [batch(2, 9, 0), batch(1, 9, 1, labelled=[7, 8]), batch(2, 9, 2)]
    for rows in steps:
        engine.backward(loss(token_losses, engine, teacher, rows))
        engine.step()
    assert_close(since(start, model), oracle(plain, steps, lambda it, rows: loss(plain_losses, it, frozen, rows))[0])


@pytest.mark.parametrize(
    ("stage", "section"), [(0, {"disable_in_eval": True}), (2, {"ring_size": 2}), (3, {})], ids=str
)
def test_distillation_update(ranks, stage, section):
    ranks(2).run(_distil, stage, section)


def _on_a_hybrid():
    (plain, prepared), rows = pair(model=hybrid()), batch(2, 13)
    losses = {plain: plain_losses, prepared: token_losses}
    same_gradients(plain, prepared, lambda model: losses[model](model, z_loss, **rows).square().mean())


def test_on_a_hybrid(ranks):
    ranks(2).run(_on_a_hybrid)


def _with(fault):
    def fails_on_one_rank(logits, labels):
        return logits.sum(1) * (1 / (1 - dist.get_rank()))

    fn = {"shape": lambda logits, labels: logits.sum(), "error": fails_on_one_rank}.get(fault, kl)
    teacher = {"size": lambda: pair(size=1)[1], "plain": lambda: build(tiny())}.get(fault, lambda: None)()
    token_losses(pair()[1], fn, teacher, **batch())


@pytest.mark.parametrize(
    ("fault", "message"),
    [("shape", "a loss for each token"), ("error", "by zero"), ("size", "same size"), ("plain", "not prepared")],
)
def test_faults_reach_every_rank(ranks, fault, message):
    fails_everywhere(ranks(2), message, _with, fault)


def _same_values_and_gradients(ours, theirs):
    logits = torch.randn(11, 70_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 3
    logits.requires_grad_()
    got, expected = ours(logits * 1), theirs(logits)
    torch.testing.assert_close(got, expected)
    seeds = torch.arange(got.numel(), dtype=got.dtype).view_as(got).cos()
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, seeds) for each in (got, expected)))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_divergence(beta):
    teacher = torch.arange(11 * 70_000, dtype=torch.float64).view(11, -1).sin() * 4

    def plain(logits):
        p, q = ((each / 0.8).softmax(-1) for each in (logits, teacher))
        m, shares = {0: (p, (0, 1)), 1: (q, (1, 0))}.get(beta, ((1 - beta) * p + beta * q, (1 - beta, beta)))
        value = sum(share * (each * (each / m).log()).sum(1) for share, each in zip(shares, (p, q), strict=True))
        return torch.stack([value, -(p * p.log()).sum(1).detach()], 1)

    _same_values_and_gradients(lambda logits: Divergence(beta, 0.8)(logits, None, teacher), plain)


def test_statistics():
    targets = torch.arange(11) * 5

    def plain(logits):
        p = (logits / 0.8).softmax(-1)
        fixed = [p.argmax(1) == targets, logits.mean(1) / 0.8, p.square().sum(1).log()]
        return torch.stack([p[range(11), targets].log(), -(p * p.log()).sum(1), *(each.detach() for each in fixed)], 1)

    _same_values_and_gradients(lambda logits: Logprobs(0.8, STATISTICS)(logits, targets), plain)
