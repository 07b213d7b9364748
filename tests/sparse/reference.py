"""Random inputs for sparse attention, and dense attention under the same mask to compare with."""

import torch

from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.sparse.attention import Picks, sparse_attention
from deepspeed_alst.sparse.keys import gather_keys
from deepspeed_alst.sparse.torch_kernel import Options

# Each has query heads, KV heads, the key's width, where the value starts, its width, and the heads with own picks.
FORMS = {
    "grouped heads": (6, 2, 16, 16, 16, 1),
    "picks for each KV head": (4, 2, 24, 24, 8, 2),
    "latent": (20, 1, 40, 0, 32, 1),
    "latent of an odd width": (3, 1, 28, 0, 20, 1),
    "keys as values": (70, 1, 16, 0, 16, 1),
}


def results(form, has_sinks, queries=7, keys=90, picks=75, dtype=torch.float32, device="cpu"):
    """Returns the output and all gradients, from sparse attention and from dense attention in fp64."""
    heads, kv_heads, key_dim, value_start, value_dim, pick_heads = form
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    inputs = [random(queries, heads, key_dim), random(keys, kv_heads, max(key_dim, value_start + value_dim))]
    if has_sinks:
        inputs.append(random(heads))
    grad = random(queries, heads, value_dim)
    rows = torch.rand(queries, pick_heads, keys, generator=generator).argsort(2)[..., :picks].int()
    rows[torch.rand(rows.shape, generator=generator) < 0.3] = -1
    rows[1] = -1
    rows[2, :, 3:] = -1
    rows = rows.to(device)
    options = Options(key_dim**-0.5, value_start, value_dim)

    def sparse(q, table, sinks=None):
        return sparse_attention(q, gather_keys(table, Group()), Picks([rows], lambda each: each, picks), sinks, options)

    def dense(q, table, sinks=None):
        table = table.repeat_interleave(heads // kv_heads, 1)
        is_picked = (rows[..., None] == torch.arange(keys, device=device)).any(2)
        scores = torch.einsum("qhd,khd->qhk", q, table[..., :key_dim]) * options.scale
        weights = scores.exp() * is_picked.repeat_interleave(heads // pick_heads, 1)
        total = weights.sum(2, keepdim=True) + (1e-100 if sinks is None else sinks.exp()[:, None])
        return torch.einsum("qhk,khd->qhd", weights / total, table[..., value_start : value_start + value_dim])

    def run(function, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        return [tensor.double() for tensor in (out, *torch.autograd.grad(out, leaves, grad.to(dtype)))]

    return run(sparse, dtype), run(dense, torch.float64)


def assert_all_close(got, expected, tolerance):
    for mine, theirs in zip(got, expected, strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()
