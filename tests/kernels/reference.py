"""The fp64 attention that the stand-ins for CUDA kernels compute, and the checks that several of them share."""

import torch


def band(rows, columns, causal, left):
    """Returns which keys each query sees by FlashAttention's documented rule. A `left` below 0 means no window."""
    keys_back = torch.arange(rows)[:, None] + columns - rows - torch.arange(columns)
    visible = torch.ones(rows, columns, dtype=torch.bool)
    if causal:
        visible &= keys_back >= 0
    if left >= 0:
        visible &= keys_back <= left
    return visible


def as_bias(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)


def swap_heads_and_tokens(*parts):
    return [part.transpose(-3, -2) for part in parts]


def assert_aligned(*parts):
    """Fused kernels read 8 entries at a time."""
    for part in parts:
        assert part.stride(-1) == 1
        assert part.shape[-1] % 8 == 0
        assert part.storage_offset() % 8 == 0
        assert all(stride % 8 == 0 for stride, size in zip(part.stride()[:-1], part.shape, strict=False) if size > 1)


def _for_each_query_head(part, q):
    return part.double().repeat_interleave(q.shape[-3] // part.shape[-3], -3)


def _scores(q, k, bias, scale, softcap):
    """Returns the scores, and their derivative with respect to the dot products."""
    scores = q.double() @ _for_each_query_head(k, q).mT * scale
    if not softcap:
        return scores + bias, scale
    squashed = torch.tanh(scores / softcap)
    return squashed * softcap + bias, (1 - squashed**2) * scale


def forward(q, k, v, bias, scale, softcap=0, dropout_factors=1):
    """Returns the output and the log-sum-exp. Tensors are `[..., heads, tokens, dim]`."""
    scores, _ = _scores(q, k, bias, scale, softcap)
    out = (scores.softmax(-1) * dropout_factors) @ _for_each_query_head(v, q)
    return out.to(q.dtype), scores.logsumexp(-1).to(torch.promote_types(q.dtype, torch.float32))


def backward(grad, q, k, v, out, lse, bias, scale, softcap=0, dropout_factors=1):
    """Returns the gradients of q, k and v. Like the real kernels, it trusts the `out` and `lse` that it is given."""
    assert grad.dtype == q.dtype == k.dtype == v.dtype == out.dtype
    assert lse.dtype.itemsize >= 4

    def summed_for_each_kv_head(part):
        return part.unflatten(-3, (k.shape[-3], -1)).sum(-3)

    grad = grad.double()
    scores, slope = _scores(q, k, bias, scale, softcap)
    weights = (scores - lse[..., None]).exp()
    dweights = (grad @ _for_each_query_head(v, q).mT) * dropout_factors
    dproducts = weights * (dweights - (grad * out.double()).sum(-1, keepdim=True)) * slope
    dq = dproducts @ _for_each_query_head(k, q)
    dk = summed_for_each_kv_head(dproducts.mT @ q.double())
    dv = summed_for_each_kv_head((weights * dropout_factors).mT @ grad)
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def _flash_bias(q, k, v, lengths, causal, window):
    """Checks the arguments as flash_api.cpp does, and returns the mask.

    Tensors are `[tokens, heads, dim]` with cumulative lengths, or `[batch, tokens, heads, dim]` without.
    """
    query_edges, key_edges, most_queries, most_keys = lengths
    left, right = window
    assert_aligned(q, k, v)
    assert q.shape[-1] == v.shape[-1] <= 256
    assert q.shape[-2] % k.shape[-2] == 0
    assert right == (0 if causal else -1)
    if query_edges is None:
        assert q.dim() == 4
        documents = [(q.shape[1], k.shape[1])]
    else:
        assert q.dim() == 3
        assert query_edges.dtype == key_edges.dtype == torch.int32
        assert (query_edges[-1], key_edges[-1]) == (len(q), len(k))
        assert (query_edges.diff().max(), key_edges.diff().max()) == (most_queries, most_keys)
        documents = list(zip(query_edges.diff().tolist(), key_edges.diff().tolist(), strict=True))
    # With a window on the left alone, the kernel bounds the right side by the number of keys.
    assert left < 0 or all(rows <= columns for rows, columns in documents)
    return as_bias(torch.block_diag(*(band(rows, columns, causal, left) for rows, columns in documents)))


def flash_forward(q, k, v, lengths, scale, causal, window, softcap):
    bias = _flash_bias(q, k, v, lengths, causal, window)
    out, lse = forward(*swap_heads_and_tokens(q, k, v), bias, scale, softcap)
    return out.transpose(-3, -2).contiguous(), lse


def flash_backward(dout, q, k, v, out, lse, lengths, scale, causal, window, softcap):
    bias = _flash_bias(q, k, v, lengths, causal, window)
    assert_aligned(dout, out)
    assert lse.is_contiguous() and lse.storage_offset() == 0
    assert lse.shape == (*q.shape[:-3], q.shape[-2], q.shape[-3])
    grads = backward(*swap_heads_and_tokens(dout, q, k, v, out), lse, bias, scale, softcap)
    return tuple(swap_heads_and_tokens(*grads))
