"""Computes attention for one group of heads: blocks are merged in fp32, and keys and values pass around the ring.

A ring of one rank is plain blockwise attention. It finishes one row at a time, so it needs no sums of the whole length
for the queries, and may write a result over the queries that it came from.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import deepspeed.comm as dist
import torch
from torch import Tensor
from torch.linalg import vector_norm

from deepspeed_alst.attention.blocks import Row
from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.kernels.base import SoftmaxOptions, empty_token_major, token_major
from deepspeed_alst.kernels.table import Kernels
from deepspeed_alst.parallel.groups import Group

_KV_TAG = 0
_GRADIENT_TAG = 2


class _Step(NamedTuple):
    """Holds one step of the ring: the keys and values that are here now, and the rows of blocks against them."""

    rows: list[Row]
    softmax: SoftmaxOptions
    k: Tensor
    v: Tensor
    is_first: bool


@dataclass(frozen=True)
class Ring:
    """Attends this rank's queries to every rank's keys. Tensors are `[heads, tokens, dim]`, and `lse` has no `dim`.

    `steps[s]` lists the blocks against the keys of the rank `s` places before this one. Step 0 has a row for every
    query, and starts its sums.
    """

    group: Group
    steps: list[list[Row]]
    kernels: Kernels
    softmax: SoftmaxOptions

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
        """Fills `out`, which may be `q`, and the log-sum-exp `lse`. A sink is one more key, with a value of zero."""
        sums = out if self.group.size == 1 else sums_like(out)
        for step in self._circulate(k, v):
            for row in step.rows:
                if not step.is_first:
                    self._forward_row(step, row, q, sums[:, row.queries], lse)
                    continue
                total = _initial_sums(sums, row)
                if total is not None:
                    lse[:, row.queries] = -torch.inf
                total = self._forward_row(step, row, q, total, lse)
                if sinks is not None:
                    total = _widened(total)
                    _merge(total, lse[:, row.queries], total.new_zeros(()), sinks[:, None])
                sums[:, row.queries] = total
        if sums is not out:
            out.copy_(sums)

    def backward(
        self, grad: Tensor, delta: Tensor, q: Tensor, k: Tensor, v: Tensor, lse: Tensor, kv_grads: list[Tensor]
    ) -> None:
        """Replaces `q` with its gradient, and adds the gradients of `k` and `v` to the two entries of `kv_grads`.

        `delta` is `(grad * out).sum(-1)`, which is all that backward needs of the output.
        """
        sums = q if self.group.size == 1 else sums_like(q)
        for step in self._circulate(k, v):
            for row in step.rows:
                if step.is_first:
                    total = _initial_sums(sums, row)
                    sums[:, row.queries] = self._backward_row(step, row, grad, delta, q, lse, total, kv_grads)
                else:
                    self._backward_row(step, row, grad, delta, q, lse, sums[:, row.queries], kv_grads)
            # The sums follow their keys, and are home after the last step. Overlapping this would cost another copy.
            for index in range(len(kv_grads)):
                (kv_grads[index],) = self._pass_on([kv_grads[index]], _GRADIENT_TAG)()
        if sums is not q:
            q.copy_(sums)

    def _forward_row(self, step: _Step, row: Row, q: Tensor, total: Tensor | None, lse: Tensor) -> Tensor:
        """Merges a row's blocks into `total` and `lse`, and returns `total`. The first block starts a missing one."""
        for block in row.blocks:
            kernel = self.kernels.for_block(block)
            k, v = step.k[:, block.keys], step.v[:, block.keys]
            out, block_lse = kernel.forward(q[:, block.queries], k, v, block, step.softmax)
            if total is None:
                total = out
                lse[:, block.queries] = block_lse
            else:
                total = _widened(total)
                _merge(total[:, _within(block.queries, row)], lse[:, block.queries], _widened(out), block_lse)
        assert total is not None
        return total

    def _backward_row(
        self,
        step: _Step,
        row: Row,
        grad: Tensor,
        delta: Tensor,
        q: Tensor,
        lse: Tensor,
        total: Tensor | None,
        kv_grads: list[Tensor],
    ) -> Tensor:
        """Adds a row's gradients to `total`, which is its queries', and to `kv_grads`. Returns `total`."""
        row_grad = token_major(grad[:, row.queries])
        row_out = _stand_in_output(row_grad, delta[:, row.queries])
        for block in row.blocks:
            within = _within(block.queries, row)
            qkv = q[:, block.queries], step.k[:, block.keys], step.v[:, block.keys]
            dq, dk, dv = self.kernels.for_block(block).backward(
                row_grad[:, within], *qkv, row_out[:, within], lse[:, block.queries], block, step.softmax
            )
            if total is None:
                total = dq
            else:
                total = _widened(total)
                total[:, within].add_(dq)
            kv_grads[0][:, block.keys].add_(dk)
            kv_grads[1][:, block.keys].add_(dv)
        assert total is not None
        return total

    def _circulate(self, k: Tensor, v: Tensor) -> Iterator[_Step]:
        """Yields each step, while its keys and values are already on their way to the next rank."""
        for number, rows in enumerate(self.steps):
            arrival = None
            if number + 1 < len(self.steps):
                arrival = self._pass_on([k, v], _KV_TAG)
            softmax = replace(self.softmax, seed=hash((self.softmax.seed, number)))
            yield _Step(rows, softmax, k, v, is_first=number == 0)
            if arrival is not None:
                k, v = arrival()

    def _pass_on(self, parts: Sequence[Tensor], tag: int) -> Callable[[], list[Tensor]]:
        """Starts to send to the next rank. The returned function waits for what the previous rank has sent."""
        group = self.group
        if group.size == 1:
            return lambda: list(parts)
        previous_rank, next_rank = group.ranks[group.rank - 1], group.ranks[(group.rank + 1) % group.size]
        sent = [part.transpose(0, 1).contiguous() for part in parts]
        received = [torch.empty_like(part) for part in sent]
        receives = [
            dist.P2POp(dist.irecv, part, previous_rank, group.handle, tag + index)
            for index, part in enumerate(received)
        ]
        sends = [dist.P2POp(dist.isend, part, next_rank, group.handle, tag + index) for index, part in enumerate(sent)]
        works = dist.batch_isend_irecv(receives + sends)

        def arrival() -> list[Tensor]:
            while works:
                works.pop().wait()
            sent.clear()
            return [part.transpose(0, 1) for part in received]

        return arrival


def sums_like(tensor: Tensor) -> Tensor:
    """Allocates a tensor, uninitialized and at least in fp32, for sums of tensors like this one."""
    heads, tokens, dim = tensor.shape
    return empty_token_major(tensor, heads, tokens, dim, accumulation_dtype(tensor.dtype))


def _initial_sums(whole: Tensor, row: Row) -> Tensor | None:
    """Returns zeros for a row's sums, or None if its first block covers all its queries and so can start them."""
    if row.blocks[0].queries == row.queries:
        return None
    return sums_like(whole[:, row.queries]).zero_()


def _merge(total: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Updates the output `total` and its `lse` in place, to cover the keys of `part` too."""
    total.lerp_(part, (part_lse - lse).sigmoid_()[..., None])
    torch.logaddexp(lse, part_lse, out=lse)


def _stand_in_output(grad: Tensor, delta: Tensor) -> Tensor:
    """Returns the output's projection on its gradient. Kernels use the output only in that dot product, `delta`."""
    largest = vector_norm(grad, torch.inf, -1, keepdim=True).clamp_(min=torch.finfo(grad.dtype).tiny)
    direction = grad / largest  # Without this scaling, tiny gradients would vanish when they are squared.
    squared_length = vector_norm(direction, 2, -1, keepdim=True, dtype=delta.dtype).square_().clamp_(min=1e-30)
    return direction.mul_((delta[..., None] / largest).div_(squared_length))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulation_dtype(tensor.dtype))


def _within(queries: slice, row: Row) -> slice:
    """Returns the slice of these queries among the row's."""
    return slice(queries.start - row.queries.start, queries.stop - row.queries.start)
