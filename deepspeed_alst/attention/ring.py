"""Attention of one group of heads: blocks merged in fp32, with keys and values passed around the ring.

A ring of one rank is plain blockwise attention. It finishes a row at a time, so it needs no whole-length sums for
queries and may write a result over the queries that it came from.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import deepspeed.comm as dist
import torch
from torch import Tensor
from torch.linalg import vector_norm

from deepspeed_alst.attention.blocks import Row
from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.kernels.base import SoftmaxOptions, empty_token_major, token_major
from deepspeed_alst.kernels.table import Kernels
from deepspeed_alst.parallel.groups import Group


@dataclass(frozen=True)
class Ring:
    """`steps[s]` lists the work against the keys of the rank `s` places before this one.

    In step 0 a row's first block starts its queries' sums, if it covers them all.
    """

    group: Group
    steps: list[list[Row]]
    kernels: Kernels
    softmax: SoftmaxOptions

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
        """Fill `out`, which may be `q`, and `lse`. A sink is one more key, with a value of zero."""
        sums = out if self.group.size == 1 else sums_like(out)
        for step, (rows, softmax, keys, values) in enumerate(self._visits(k, v)):
            for row in rows:
                total = sums[:, row.queries] if step else _empty_sums(sums, row)
                if not step and total is not None:
                    lse[:, row.queries] = -torch.inf
                for block in row.blocks:
                    part, part_lse = self.kernels.for_block(block).forward(
                        q[:, block.queries], keys[:, block.keys], values[:, block.keys], block, softmax
                    )
                    if total is None:
                        total, lse[:, block.queries] = part, part_lse
                    else:
                        total = _widened(total)
                        _merge(total[:, _within(block.queries, row)], lse[:, block.queries], _widened(part), part_lse)
                if not step:
                    assert total is not None
                    if sinks is not None:
                        total = _widened(total)
                        _merge(total, lse[:, row.queries], total.new_zeros(()), sinks[:, None])
                    sums[:, row.queries] = total
        if sums is not out:
            out.copy_(sums)

    def backward(
        self, grad: Tensor, delta: Tensor, q: Tensor, k: Tensor, v: Tensor, lse: Tensor, kv_grads: list[Tensor]
    ) -> None:
        """Replace `q` with its gradient, and add those of `k` and `v` to the two entries of `kv_grads`.

        `delta` is `(grad * out).sum(-1)`, which is all that backward needs of the output.
        """
        sums = q if self.group.size == 1 else sums_like(q)
        for step, (rows, softmax, keys, values) in enumerate(self._visits(k, v)):
            for row in rows:
                total = sums[:, row.queries] if step else _empty_sums(sums, row)
                row_grad = token_major(grad[:, row.queries])
                out = _stand_in_output(row_grad, delta[:, row.queries])
                for block in row.blocks:
                    at, within = block.queries, _within(block.queries, row)
                    inputs = row_grad[:, within], q[:, at], keys[:, block.keys], values[:, block.keys], out[:, within]
                    dq, dk, dv = self.kernels.for_block(block).backward(*inputs, lse[:, at], block, softmax)
                    if total is None:
                        total = dq
                    else:
                        total = _widened(total)
                        total[:, within].add_(dq)
                    kv_grads[0][:, block.keys].add_(dk)
                    kv_grads[1][:, block.keys].add_(dv)
                if not step:
                    assert total is not None
                    sums[:, row.queries] = total
            # The sums follow their keys, and are home after the last step. Overlapping this would cost another copy.
            for index in range(len(kv_grads)):
                (kv_grads[index],) = self._pass_on([kv_grads[index]], tag=2)()
        if sums is not q:
            q.copy_(sums)

    def _visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Row], SoftmaxOptions, Tensor, Tensor]]:
        for step, rows in enumerate(self.steps):
            arrive = self._pass_on([k, v], tag=0) if step + 1 < len(self.steps) else None
            yield rows, replace(self.softmax, seed=hash((self.softmax.seed, step))), k, v
            if arrive is not None:
                k, v = arrive()

    def _pass_on(self, parts: Sequence[Tensor], tag: int) -> Callable[[], list[Tensor]]:
        """Start sending to the next rank. The result waits for what the previous rank sent."""
        group = self.group
        if group.size == 1:
            return lambda: list(parts)
        sent = [part.transpose(0, 1).contiguous() for part in parts]
        received = [torch.empty_like(part) for part in sent]
        moves = ((dist.irecv, received, group.rank - 1), (dist.isend, sent, (group.rank + 1) % group.size))
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(move, tensor, group.ranks[peer], group.handle, tag + index)
                for move, tensors, peer in moves
                for index, tensor in enumerate(tensors)
            ]
        )

        def arrive() -> list[Tensor]:
            while works:
                works.pop().wait()
            sent.clear()
            return [part.transpose(0, 1) for part in received]

        return arrive


def sums_like(part: Tensor) -> Tensor:
    """Uninitialized room for sums of tensors like `part`."""
    heads, tokens, dim = part.shape
    return empty_token_major(part, heads, tokens, dim, accumulation_dtype(part.dtype))


def _empty_sums(whole: Tensor, row: Row) -> Tensor | None:
    return None if row.blocks[0].queries == row.queries else sums_like(whole[:, row.queries]).zero_()


def _merge(total: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    total.lerp_(part, (part_lse - lse).sigmoid_()[..., None])
    torch.logaddexp(lse, part_lse, out=lse)


def _stand_in_output(grad: Tensor, delta: Tensor) -> Tensor:
    """The output's projection on its gradient. Kernels use the output only through their dot product, `delta`."""
    largest = vector_norm(grad, torch.inf, -1, keepdim=True).clamp_(min=torch.finfo(grad.dtype).tiny)
    direction = grad / largest  # scaled so that tiny gradients do not vanish when squared
    length = vector_norm(direction, 2, -1, keepdim=True, dtype=delta.dtype).square_().clamp_(min=1e-30)
    return direction.mul_((delta[..., None] / largest).div_(length))


def _widened(part: Tensor) -> Tensor:
    return part.to(accumulation_dtype(part.dtype))


def _within(queries: slice, row: Row) -> slice:
    return slice(queries.start - row.queries.start, queries.stop - row.queries.start)
