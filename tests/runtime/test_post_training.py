"""Tests `token_logprobs` and the zigzag helpers."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import deepspeed_alst
from deepspeed_alst import token_logprobs, zigzag
from tests.cases import extended
from tests.harness import assert_close, batch, build, ds_config, oracle, pair, since, start_engine, tiny, weights


def plain_logprobs(model, input_ids, labels, temperature=1.0, return_entropy=False):
    """Computes from whole logits what `token_logprobs` returns."""
    logprobs = (model(input_ids).logits[:, :-1] / temperature).log_softmax(-1)
    targets = labels[:, 1:]
    of_targets = logprobs.gather(-1, targets[..., None].clamp(min=0))[..., 0]
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    values = [F.pad(value * (targets != -100), (1, 0)) for value in (of_targets, entropy)]
    return values if return_entropy else values[0]


def _dpo(stage, section):
    def loss(logprobs, policy, reference, rows):
        with torch.no_grad():
            of_reference = logprobs(reference, **rows, temperature=0.7)
        of_policy, entropy = logprobs(policy, **rows, temperature=0.7, return_entropy=True)
        chosen, rejected = (of_policy - of_reference).sum(1)
        return -F.logsigmoid(0.1 * (chosen - rejected)) - 0.3 * entropy.mean()

    config = ds_config(2, stage, **section)
    plain_policy, plain_reference = build(tiny("cohere", layers=1)), build(tiny("qwen3", layers=1)).eval()
    policy, reference = copy.deepcopy(plain_policy), copy.deepcopy(plain_reference)
    start = weights(policy)
    deepspeed_alst.prepare(reference, config)
    engine = start_engine(policy, config)
    steps = [batch(2, 9, seed, labelled=range(5, 9)) for seed in range(3)]
    for rows in steps:
        engine.backward(loss(token_logprobs, engine, reference, rows))
        engine.step()
    expected, _, _ = oracle(plain_policy, steps, lambda model, rows: loss(plain_logprobs, model, plain_reference, rows))
    assert_close(since(start, policy), expected)


@pytest.mark.parametrize(
    ("stage", "section"), [extended(0, {}), extended(1, {}), (2, {}), extended(3, {}), (3, {"ring_size": 2})], ids=str
)
def test_dpo_update(ranks, stage, section):
    ranks(2).run(_dpo, stage, section)


def _packed_and_padded():
    plain, prepared = pair(model=tiny(layers=1))
    rows = batch(documents=[2, 5, 6, 3])
    ids = rows["input_ids"]
    mask = torch.tensor([[0] * 2 + [1] * 11 + [0] * 3])
    tile_sizes = []
    prepared.lm_head.register_forward_hook(lambda module, args, logits: tile_sizes.append(len(logits)))
    got = token_logprobs(prepared, ids, attention_mask=mask, position_ids=rows["position_ids"])
    expected = torch.cat([plain_logprobs(plain, part, part) for part in ids[:, 2:13].split([5, 6], 1)], 1)
    torch.testing.assert_close(got, F.pad(expected, (2, 3)))
    got.sum().backward()
    assert max(tile_sizes) <= 4
    with pytest.raises(ValueError, match="not prepared"):
        token_logprobs(plain, ids)
    with pytest.raises(ValueError, match="temperature"):
        token_logprobs(prepared, ids, temperature=0)


def test_logprobs_of_packed_and_padded_rows(ranks):
    ranks(2).run(_packed_and_padded)


def test_zigzag_example():
    assert [zigzag.split_tokens(torch.arange(8), 2, rank).tolist() for rank in (0, 1)] == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert zigzag.split_tokens(torch.arange(5), 2, 0, pad=-1).tolist() == [0, 1, -1, -1]
    repeat_last = zigzag.split_tokens(
        torch.arange(5), 2, 0, lambda ids, count: torch.cat([ids, ids[-1:].repeat(count)])
    )
    assert repeat_last.tolist() == [0, 1, 4, 4]
    assert [zigzag.split_response([6, 7, 8], 9, 2, rank) for rank in (0, 1)] == [[], [6, 7, 8]]
    with pytest.raises(ValueError, match="no prompt token"):
        zigzag.response_ranges(4, 4, 2, 0)


@given(st.integers(1, 4), st.integers(1, 200), st.data())
def test_response_ranges_tile_the_response(size, total, data):
    response = data.draw(st.integers(0, total - 1))
    tokens = []
    for rank in range(size):
        shard = zigzag.split_tokens(torch.arange(total), size, rank).tolist()
        for owned in zigzag.response_ranges(total, response, size, rank):
            assert [shard[place] for place in owned.shard] == list(owned.logits)
            assert list(owned.logits) == [token - 1 for token in owned.tokens]
            assert [total - response + place for place in owned.response] == list(owned.tokens)
            tokens += owned.tokens
    assert sorted(tokens) == list(range(total - response, total))


def _check_round_trips(samples, size, rank, group):
    for total, response in samples:
        tokens = torch.randn(2, total, 3)
        shard = zigzag.split_tokens(tokens, size, rank, dim=1)
        assert torch.equal(zigzag.gather_tokens(shard, total, group, 1), tokens)

        values = torch.randn(response)
        owned = zigzag.split_response(values, total, size, rank).requires_grad_()
        assert owned.tolist() == zigzag.split_response(values.tolist(), total, size, rank)
        gathered = zigzag.gather_response(owned, total, response, group)
        gathered.square().sum().backward()
        assert torch.equal(gathered, values) and torch.equal(owned.grad, 2 * owned)


def _check_reductions(samples, size, rank, group):
    totals = [total for total, _ in samples]
    responses = [torch.randn(response, requires_grad=True) for _, response in samples]
    masks = [torch.rand(response) < 0.6 for _, response in samples]

    def shard(values):
        return torch.cat([zigzag.split_response(*sample, size, rank) for sample in zip(values, totals, strict=True)])

    for per_token in (False, True):
        owned = shard(responses).detach().requires_grad_()
        got = zigzag.reduce_samples(owned, totals, masks, group, per_token)
        expected = 0
        for values, mask in zip(responses, masks, strict=True):
            expected = expected + values[mask].sum() / (1 if per_token else max(mask.sum(), 1))
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(torch.autograd.grad(got, owned)[0], shard(torch.autograd.grad(expected, responses)))

    advantages, mask = (zigzag.split_tokens(part, size, rank) for part in (torch.arange(8.0), torch.ones(8)))
    assert zigzag.masked_mean_var(advantages, mask, group) == (3.5, 5.25)
    assert zigzag.masked_mean_var(advantages, mask * 0, group) == (0, 0)


def _zigzag_collectives(size, longest):
    """Runs on the first `size` ranks, with every response length in every sequence of up to `longest` tokens."""
    group = dist.new_group(range(size)) if size > 1 else None
    rank = dist.get_rank()
    if rank >= size:
        return
    torch.manual_seed(0)
    samples = [(total, response) for total in range(1, longest + 1) for response in range(total)]
    _check_round_trips(samples, size, rank, group)
    _check_reductions(samples, size, rank, group)


@pytest.mark.parametrize(("size", "longest"), [(1, 5), (2, 9), (3, 8), *(extended(size, 18) for size in (1, 2, 3, 4))])
def test_zigzag_collectives(ranks, size, longest):
    ranks(4).run(_zigzag_collectives, size, longest)
