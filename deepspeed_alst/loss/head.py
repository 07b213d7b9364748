"""The output head, fused with what is computed from its logits. One per-token primitive lies under every loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.tiling.call import TiledCall, TiledSum
from deepspeed_alst.tiling.functions import along, widest
from deepspeed_alst.tiling.tiles import cut, tile_tokens
from deepspeed_alst.upstream.torch import frozen_copy
from deepspeed_alst.zero.hooks import call_gathered

# From a tile's `[tokens, vocabulary]` logits, its `[tokens]` targets and any teacher's logits, to `[tokens, columns]`.
PerToken = Callable[..., Tensor]


@dataclass(frozen=True)
class Head:
    """Logits are `finish(module(hidden))`. Only labelled tokens are computed, `tile` at a time (see `tile_tokens`)."""

    module: nn.Module
    finish: Callable[[Tensor], Tensor]
    tile: bool | int
    on_cpu: bool
    shrink: int = 1

    def logits(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to `[tokens, vocabulary]`."""
        return self.finish(self.module(hidden))

    def loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Equals `(F.cross_entropy(logits, targets, reduction="none") * weights).sum()`. `targets` is on the CPU."""

        def tile_loss(hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
            return -(Logprobs()(self.logits(hidden), targets)[:, 0] * weights).sum()

        return self._run(TiledSum, tile_loss, "sum", hidden, targets, weights.to(hidden.device))

    def per_token(self, function: PerToken, hidden: Tensor, targets: Tensor, teacher: "Teacher | None") -> Tensor:
        """Equals `function(logits, targets)`, or with the teacher's logits too. Tokens without a target get zeros."""
        heads, states = ([teacher.head], [teacher.hidden]) if teacher else ([], [])

        def tile(hidden: Tensor, targets: Tensor, *its_states: Tensor) -> Tensor:
            return function(self.logits(hidden), targets, *map(Head.logits, heads, its_states))

        return self._run(TiledCall, tile, "cat", hidden, targets, *states)

    def as_teacher(self, hidden: Tensor) -> "Teacher":
        """Under ZeRO-3 this gathers the head's weights, and the result holds them."""
        copies: list[nn.Module] = []
        call_gathered([self.module], lambda _: copies.append(frozen_copy(self.module)), hidden)
        return Teacher(replace(self, module=copies[0]), hidden)

    def _run(
        self,
        kind: type[TiledCall],
        function: Callable[..., Tensor],
        reduction: str,
        hidden: Tensor,
        targets: Tensor,
        *more: Tensor,
    ) -> Tensor:
        rows = (targets != IGNORE).nonzero().flatten().to(hidden.device)
        fp32_bytes = widest(self.module) * 4
        size = tile_tokens(self.tile, len(rows), fp32_bytes, self.on_cpu, self.shrink)
        tiles = [rows[part] for part in cut(len(rows), size)]
        tiled = kind(function, [self.module], tiles, len(hidden), along(0), reduction)
        return call_gathered([self.module], tiled, hidden, targets.to(hidden.device), *more)


@dataclass(frozen=True)
class Teacher:
    """Another model's head, and its last hidden states on the same tokens, `[tokens, width]`."""

    head: Head
    hidden: Tensor
