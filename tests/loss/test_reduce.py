"""`reduce_loss` gives the token-weighted mean over two replicas of two ranks, some of which have no tokens."""

import copy

import deepspeed
import pytest
import torch

from deepspeed_alst import reduce_loss
from deepspeed_alst.config import Settings
from deepspeed_alst.parallel.launch import start_distributed
from deepspeed_alst.parallel.mpu import Mpu
from tests.harness import LR, assert_close, ds_config, fails_everywhere, oracle, since, weights

COUNTS = [[3, 0, 1, 8], [0, 5, 2, 0]]  # by micro-batch and rank


def make_mpu(accumulate=1):
    start_distributed()
    return Mpu(Settings(size=2), ds_config(2, accumulate=accumulate))


def _values(compiled):
    mpu = make_mpu()
    rank = mpu.world.rank
    reduce = torch.compile(reduce_loss, fullgraph=True, backend="aot_eager") if compiled else reduce_loss
    lm_loss = torch.tensor([2.0, torch.nan, 6.0, 1.5][rank], requires_grad=True)
    aux_loss = torch.tensor(float(rank), requires_grad=True)
    count = torch.tensor(COUNTS[0][rank])
    result = reduce({"lm": lm_loss, "aux": aux_loss}, {"aux": torch.tensor(1), "lm": count}, mpu)
    result["lm"].backward()
    assert {name: value.item() for name, value in result.items()} == pytest.approx({"lm": 2.0, "aux": 1.5})
    assert lm_loss.grad.item() == pytest.approx(COUNTS[0][rank] / sum(COUNTS[0]) * mpu.replicas)
    assert count == COUNTS[0][rank] and aux_loss == rank  # The arguments are unchanged.
    assert reduce(torch.tensor([torch.nan, 0.0][rank % 2]), torch.tensor(0), mpu) == 0
    with pytest.raises(RuntimeError, match="num_tokens is 0 on every rank"):
        reduce(torch.tensor(float(rank == 2)), torch.tensor(0), mpu)


@pytest.mark.parametrize("compiled", [False, True])
def test_values_and_gradient_shares(ranks, compiled):
    ranks(4).run(_values, compiled)


def _through_an_engine():
    torch.manual_seed(0)
    plain = torch.nn.Linear(3, 1)
    net = copy.deepcopy(plain)
    start = weights(plain)
    tokens = [[torch.randn(count, 3) for count in counts] for counts in COUNTS]
    mpu = make_mpu(accumulate=2)
    optimizer = torch.optim.SGD(net.parameters(), LR)
    engine, *_ = deepspeed.initialize(model=net, config=ds_config(2, 2, accumulate=2), mpu=mpu, optimizer=optimizer)
    own_shards = [shards[mpu.world.rank] for shards in tokens]
    losses = []
    for shard in own_shards:
        local_mean = engine(shard).square().sum() / torch.tensor(len(shard))  # This is 0 / 0 on an empty rank.
        losses.append(reduce_loss(local_mean, len(shard), mpu, step_tokens=sum(map(len, own_shards))))
        engine.backward(losses[-1])
        engine.step()
    update, (expected,), _ = oracle(plain, [torch.cat(tokens[0] + tokens[1])], lambda net, x: net(x).square().mean())
    assert_close(since(start, net), update)
    assert (sum(losses) / 2).item() == pytest.approx(expected)


def test_accumulated_update(ranks):
    ranks(4).run(_through_an_engine)


def _without_a_count():
    reduce_loss({"a": torch.tensor(1.0)}, {"b": 1}, make_mpu())


def test_each_named_loss_needs_a_count(ranks):
    fails_everywhere(ranks(2), "Give each loss a count", _without_a_count)
