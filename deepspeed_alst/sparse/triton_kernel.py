"""Attends to picked keys on a GPU, forward and backward. `torch_kernel.py` describes the arguments.

A program takes one query and a block of the heads that share a KV head. Those heads are the rows of its matrix
products, and each picked key is read once for all of them. Triton's blocks have sides that are powers of two, so a key
is cut into a main part and a tail, such as a latent of 512 and its 64 rotary columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_alst.sparse.torch_kernel import Options, last_picks

_SMALLEST_SIDE = 16  # of a matrix product on tensor cores
_SHARED_MEMORY_IN_INTERPRETER = 200 << 10


def forward(
    q: Tensor, table: Tensor, rows: Tensor, sinks: Tensor | None, options: Options, out: Tensor, lse: Tensor
) -> None:
    """Writes attention's output and its log-sum-exp."""
    grid, settings = _launch_settings(q, table, rows, options, is_backward=False)
    _sparse_attention_forward[grid](
        q, table, rows, last_picks(rows), sinks, out, lse, options.scale, rows.shape[2], **settings
    )


def backward(
    q: Tensor,
    table: Tensor,
    rows: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    options: Options,
    q_grad: Tensor,
    table_grad: Tensor,
    delta: Tensor,
) -> None:
    """Writes `q_grad` and `delta`, which is `(out * grad).sum(-1)`, and adds to `table_grad`."""
    grid, settings = _launch_settings(q, table, rows, options, is_backward=True)
    tensors = q, table, rows, last_picks(rows), out, lse, grad, q_grad, table_grad, delta
    _sparse_attention_backward[grid](*tensors, options.scale, rows.shape[2], **settings)


def _launch_settings(
    q: Tensor, table: Tensor, rows: Tensor, options: Options, is_backward: bool
) -> tuple[tuple[int], dict[str, Any]]:
    """Returns the grid, and the largest blocks whose sums fit in registers and whose inputs fit in shared memory."""
    (queries, heads, key_dim), (_, kv_heads, row_dim) = q.shape, table.shape
    main = max(1 << (key_dim.bit_length() - 1), _SMALLEST_SIDE)
    tail = _side(key_dim - main) if key_dim > main else 0
    values = _side(options.value_dim)
    value_is_main = options.value_start == 0 and options.value_dim == main
    loaded_row = main + tail if value_is_main else main + tail + values

    def fits(block_heads: int, block_picks: int) -> bool:
        if is_backward:
            sums = (block_heads + block_picks) * (main + tail)
            inputs = block_heads * (main + tail + values) + 2 * block_picks * loaded_row
        else:
            sums = block_heads * values
            inputs = block_heads * (main + tail) + 2 * block_picks * loaded_row
        return sums <= 1 << 15 and inputs * q.itemsize <= 0.9 * _shared_memory(q.device)

    group = heads // kv_heads
    candidates = [(side, picks) for side in (64, 32, 16) if side <= _side(group) for picks in (64, 32, 16)]
    fitting = [block for block in candidates if fits(*block)]
    block_heads, block_picks = fitting[0] if fitting else candidates[-1]
    settings = {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "PICK_HEADS": rows.shape[1],
        "KEY_DIM": key_dim,
        "ROW_DIM": row_dim,
        "VALUE_START": options.value_start,
        "VALUE_DIM": options.value_dim,
        "VALUE_IS_MAIN": value_is_main,
        "MAIN": main,
        "TAIL": tail,
        "VALUES": values,
        "BLOCK_HEADS": block_heads,
        "BLOCK_PICKS": block_picks,
        "num_warps": 8 if max(block_heads, block_picks) * main > 4096 else 4,
        "num_stages": 2 if fitting else 1,
    }
    return (queries * kv_heads * triton.cdiv(group, block_heads),), settings


def _side(size: int) -> int:
    return max(triton.next_power_of_2(size), _SMALLEST_SIDE)


def _shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return _SHARED_MEMORY_IN_INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


@triton.jit
def _locate(HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PICK_HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr):
    """Returns this program's KV head, its list of picks, its heads, their vectors of q, and which of those exist.

    The programs of one query are neighbours, so they find each other's keys in the L2 cache.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    blocks: tl.constexpr = (group + BLOCK_HEADS - 1) // BLOCK_HEADS
    program = tl.program_id(0).to(tl.int64)
    query = program // (KV_HEADS * blocks)
    kv_head = program // blocks % KV_HEADS
    in_group = program % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    heads = kv_head * group + in_group
    return kv_head, query * PICK_HEADS + kv_head % PICK_HEADS, heads, query * HEADS + heads, in_group < group


@triton.jit
def _cells(base, starts, exists, FIRST: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr):
    """Returns pointers to `WIDTH` columns from `FIRST` on, and a mask of those before `STOP` in rows that exist."""
    columns = FIRST + tl.arange(0, WIDTH)
    return base + starts[:, None] + columns[None, :], exists[:, None] & (columns < STOP)[None, :]


@triton.jit
def _load(base, starts, exists, FIRST: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = _cells(base, starts, exists, FIRST, STOP, WIDTH)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store(base, starts, exists, block, FIRST: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = _cells(base, starts, exists, FIRST, STOP, WIDTH)
    tl.store(pointers, block.to(base.dtype.element_ty), mask)


@triton.jit
def _add(base, starts, exists, block, FIRST: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = _cells(base, starts, exists, FIRST, STOP, WIDTH)
    tl.atomic_add(pointers, block, mask, sem="relaxed")


@triton.jit
def _dot(left, right):
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _sparse_attention_forward(
    Q,
    Table,
    Rows,
    Counts,
    Sinks,
    Out,
    Lse,
    scale,
    picks,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PICK_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ROW_DIM: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_IS_MAIN: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PICKS: tl.constexpr,
):
    kv_head, pick_list, heads, vectors, has_head = _locate(HEADS, KV_HEADS, PICK_HEADS, BLOCK_HEADS)
    q = _load(Q, vectors * KEY_DIM, has_head, 0, KEY_DIM, MAIN)
    if TAIL > 0:
        q_tail = _load(Q, vectors * KEY_DIM, has_head, MAIN, KEY_DIM, TAIL)

    # This is the online softmax of FlashAttention. A sink is a first key without a value.
    if Sinks is None:
        largest = tl.full([BLOCK_HEADS], -1e30, tl.float32)
        total = tl.zeros([BLOCK_HEADS], tl.float32)
    else:
        largest = tl.load(Sinks + heads, has_head, other=0.0)
        total = tl.full([BLOCK_HEADS], 1.0, tl.float32)
    out = tl.zeros([BLOCK_HEADS, VALUES], tl.float32)

    count = tl.load(Counts + pick_list)
    for first in range(0, count, BLOCK_PICKS):
        numbers = first + tl.arange(0, BLOCK_PICKS)
        rows = tl.load(Rows + pick_list * picks + numbers, numbers < count, other=-1)
        has_key = rows >= 0
        starts = (rows.to(tl.int64) * KV_HEADS + kv_head) * ROW_DIM
        k = _load(Table, starts, has_key, 0, KEY_DIM, MAIN)
        scores = _dot(q, tl.trans(k))
        if TAIL > 0:
            scores += _dot(q_tail, tl.trans(_load(Table, starts, has_key, MAIN, KEY_DIM, TAIL)))
        scores = tl.where(has_key[None, :], scores * scale, float("-inf"))
        v = k if VALUE_IS_MAIN else _load(Table, starts, has_key, VALUE_START, VALUE_START + VALUE_DIM, VALUES)

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shrink = tl.exp(largest - new_largest)
        weights = tl.exp(scores - new_largest[:, None])
        total = total * shrink + tl.sum(weights, 1)
        out = out * shrink[:, None] + _dot(weights, v)
        largest = new_largest

    total = tl.maximum(total, 1.0)  # Only a query without keys has less.
    _store(Out, vectors * VALUE_DIM, has_head, out / total[:, None], 0, VALUE_DIM, VALUES)
    tl.store(Lse + vectors, largest + tl.log(total), has_head)


@triton.jit
def _sparse_attention_backward(
    Q,
    Table,
    Rows,
    Counts,
    Out,
    Lse,
    OutGrad,
    QGrad,
    TableGrad,
    Delta,
    scale,
    picks,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PICK_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ROW_DIM: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_IS_MAIN: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PICKS: tl.constexpr,
):
    kv_head, pick_list, _, vectors, has_head = _locate(HEADS, KV_HEADS, PICK_HEADS, BLOCK_HEADS)
    q = _load(Q, vectors * KEY_DIM, has_head, 0, KEY_DIM, MAIN)
    q_grad = tl.zeros([BLOCK_HEADS, MAIN], tl.float32)
    if TAIL > 0:
        q_tail = _load(Q, vectors * KEY_DIM, has_head, MAIN, KEY_DIM, TAIL)
        q_tail_grad = tl.zeros([BLOCK_HEADS, TAIL], tl.float32)
    out_grad = _load(OutGrad, vectors * VALUE_DIM, has_head, 0, VALUE_DIM, VALUES)
    out = _load(Out, vectors * VALUE_DIM, has_head, 0, VALUE_DIM, VALUES)
    delta = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    tl.store(Delta + vectors, delta, has_head)
    lse = tl.load(Lse + vectors, has_head, other=0.0)

    count = tl.load(Counts + pick_list)
    for first in range(0, count, BLOCK_PICKS):
        numbers = first + tl.arange(0, BLOCK_PICKS)
        rows = tl.load(Rows + pick_list * picks + numbers, numbers < count, other=-1)
        has_key = rows >= 0
        starts = (rows.to(tl.int64) * KV_HEADS + kv_head) * ROW_DIM
        k = _load(Table, starts, has_key, 0, KEY_DIM, MAIN)
        scores = _dot(q, tl.trans(k))
        if TAIL > 0:
            k_tail = _load(Table, starts, has_key, MAIN, KEY_DIM, TAIL)
            scores += _dot(q_tail, tl.trans(k_tail))
        weights = tl.exp(tl.where(has_key[None, :], scores * scale - lse[:, None], float("-inf")))
        v = k if VALUE_IS_MAIN else _load(Table, starts, has_key, VALUE_START, VALUE_START + VALUE_DIM, VALUES)
        score_grads = weights * (_dot(out_grad, tl.trans(v)) - delta[:, None]) * scale

        # Many queries pick the same key, so its gradient is added atomically.
        q_grad += _dot(score_grads, k)
        k_grad = _dot(tl.trans(score_grads), q)
        v_grad = _dot(tl.trans(weights), out_grad)
        if VALUE_IS_MAIN:
            k_grad += v_grad
        else:
            _add(TableGrad, starts, has_key, v_grad, VALUE_START, VALUE_START + VALUE_DIM, VALUES)
        _add(TableGrad, starts, has_key, k_grad, 0, KEY_DIM, MAIN)
        if TAIL > 0:
            q_tail_grad += _dot(score_grads, k_tail)
            _add(TableGrad, starts, has_key, _dot(tl.trans(score_grads), q_tail), MAIN, KEY_DIM, TAIL)

    _store(QGrad, vectors * KEY_DIM, has_head, q_grad, 0, KEY_DIM, MAIN)
    if TAIL > 0:
        _store(QGrad, vectors * KEY_DIM, has_head, q_tail_grad, MAIN, KEY_DIM, TAIL)
