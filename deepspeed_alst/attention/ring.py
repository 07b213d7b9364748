"""Attention of one group of heads: blocks merged in fp32, with keys and values passed around the ring.

A ring of one rank is plain blockwise attention. It finishes a row at a time, so it needs no whole-length sums for
queries and may write a result over the queries that it came from.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import deepspeed.comm as dist
import torch
from torch import Tensor

from deepspeed_alst.attention.blocks import Row
from deepspeed_alst.attention.kernels import Kernel, Scores, wide
from deepspeed_alst.parallel.groups import Group


@dataclass(frozen=True)
class Ring:
    """`steps[s]` lists the work against the keys of the rank `s` places before this one."""

    group: Group
    steps: list[list[Row]]
    kernel: Kernel
    scores: Scores

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
        """Fill `out`, which may be `q`, and `lse`. A sink is one more key, with a value of zero."""
        lse[:] = -torch.inf if sinks is None else sinks[:, None]
        sums = self._sums(out)
        for rows, scores, keys, values in self._visits(k, v):
            for row in rows:
                total = _zeros(out[:, row.queries]) if sums is None else sums[:, row.queries]
                for block in row.blocks:
                    part, part_lse = self.kernel.forward(
                        q[:, block.queries], keys[:, block.keys], values[:, block.keys], block, scores
                    )
                    running = lse[:, block.queries]
                    weight = torch.sigmoid(part_lse - running)[..., None]
                    total[:, _within(block.queries, row)].lerp_(part.to(total.dtype), weight)
                    torch.logaddexp(running, part_lse, out=running)
                if sums is None:
                    out[:, row.queries] = total
        if sums is not None:
            out.copy_(sums)

    def backward(
        self, grad: Tensor, delta: Tensor, q: Tensor, k: Tensor, v: Tensor, lse: Tensor, kv_grads: list[Tensor]
    ) -> None:
        """Replace `q` with its gradient, and add those of `k` and `v` to the two entries of `kv_grads`.

        `delta` is `(grad * out).sum(-1)`, which is all that backward needs of the output.
        """
        sums = self._sums(q)
        for rows, scores, keys, values in self._visits(k, v):
            for row in rows:
                total = _zeros(q[:, row.queries]) if sums is None else sums[:, row.queries]
                out = _stand_in_output(grad[:, row.queries], delta[:, row.queries])
                for block in row.blocks:
                    at, within = block.queries, _within(block.queries, row)
                    inputs = q[:, at], keys[:, block.keys], values[:, block.keys]
                    parts = self.kernel.backward(grad[:, at], *inputs, out[:, within], lse[:, at], block, scores)
                    total[:, within] += parts[0]
                    kv_grads[0][:, block.keys] += parts[1]
                    kv_grads[1][:, block.keys] += parts[2]
                if sums is None:
                    q[:, row.queries] = total
            # The sums follow their keys, and are home after the last step. Overlapping this would cost another copy.
            for index in range(len(kv_grads)):
                (kv_grads[index],) = self._pass_on([kv_grads[index]], tag=2)()
        if sums is not None:
            q.copy_(sums)

    def _sums(self, like: Tensor) -> Tensor | None:
        return _zeros(like) if self.group.size > 1 else None

    def _visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Row], Scores, Tensor, Tensor]]:
        for step, rows in enumerate(self.steps):
            arrive = self._pass_on([k, v], tag=0) if step + 1 < len(self.steps) else None
            yield rows, replace(self.scores, seed=hash((self.scores.seed, step))), k, v
            if arrive is not None:
                k, v = arrive()

    def _pass_on(self, parts: Sequence[Tensor], tag: int) -> Callable[[], list[Tensor]]:
        """Start sending to the next rank. The result waits for what the previous rank sent."""
        group = self.group
        if group.size == 1:
            return lambda: list(parts)
        received = [torch.empty_like(part) for part in parts]
        moves = ((dist.irecv, received, group.rank - 1), (dist.isend, parts, (group.rank + 1) % group.size))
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
            return received

        return arrive


def _stand_in_output(grad: Tensor, delta: Tensor) -> Tensor:
    """The output's projection on its gradient. Kernels use the output only through their dot product, `delta`."""
    largest = grad.abs().amax(-1, keepdim=True).to(delta.dtype)
    largest.masked_fill_(largest == 0, 1)
    direction = grad / largest  # scaled so that tiny gradients do not vanish when squared
    length = direction.square().sum(-1, keepdim=True).clamp_(min=1)
    return direction.mul_(delta[..., None] / largest / length).to(grad.dtype)


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=wide(like.dtype))


def _within(queries: slice, row: Row) -> slice:
    return slice(queries.start - row.queries.start, queries.stop - row.queries.start)
