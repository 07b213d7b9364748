"""A stack of experts gets its gradient from the factors that all tiles have left."""

import copy

import pytest
import torch
from torch import nn

from deepspeed_alst.planner.measuring.ledger import Ledger
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.tiles import cut
from deepspeed_alst.trees import token_dim

EXPERTS, WIDTH = 24, 32


class Experts(nn.Module):
    """A token's first entry names its expert. The last experts get no token."""

    def __init__(self, transposed=True, uses=1):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(EXPERTS, *([2 * WIDTH, WIDTH] if transposed else [WIDTH, 2 * WIDTH])))
        self.transposed, self.uses = transposed, uses

    def forward(self, tokens):
        experts, order = tokens[:, 0].detach().long().sort()
        offsets = experts.bincount(minlength=EXPERTS).cumsum(0).int()
        stack = self.weight.transpose(-2, -1) if self.transposed else self.weight
        if tokens.dtype == torch.float64:
            return torch.einsum("ti,tio->to", tokens[order], stack[experts])[order.argsort()]
        products = [nn.functional.grouped_mm(tokens[order], stack, offs=offsets) for _ in range(self.uses)]
        return (sum(products) / self.uses)[order.argsort()]


def tokens(count, dtype=torch.float32):
    values = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count))
    values[:, 0] = torch.arange(count) * 7 % (EXPERTS - 3)
    return values.bfloat16().to(dtype).requires_grad_()


def gradients(module, inputs, tile=None):
    if tile is None:
        result = module(inputs)
    else:
        result = TiledCall(module, [module], cut(len(inputs), tile), len(inputs), token_dim)(inputs)
    seed = torch.arange(result.numel()).sin().view_as(result).bfloat16().to(result.dtype)
    return torch.autograd.grad(result, [module.weight, inputs], seed)


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(("count", "uses"), [(53, 1), (53, 2), (999, 1)], ids=["factors", "used twice", "long shard"])
def test_tiles_give_the_gradient_of_one_call(transposed, count, uses):
    module = Experts(transposed, uses)
    torch.testing.assert_close(
        gradients(module, tokens(count), tile=17), gradients(module, tokens(count)), rtol=1e-4, atol=1e-3
    )


def test_no_sum_and_no_gradient_of_a_tile_is_held():
    module = Experts().bfloat16()
    with Ledger("cpu") as ledger:
        gradients(module, tokens(32, torch.bfloat16), tile=8)
    assert module.weight.nbytes <= ledger.peak < 1.5 * module.weight.nbytes  # A sum would make it three times.


def test_many_tiles_round_no_more_than_one():
    module = Experts().bfloat16()
    exact, _ = gradients(copy.deepcopy(module).double(), tokens(512, torch.float64))
    one, many = (gradients(module, tokens(512, torch.bfloat16), tile)[0] for tile in (512, 4))
    assert (many - exact).norm() <= 1.01 * (one - exact).norm()
