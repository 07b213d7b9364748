"""Runs the output head in tiles, fused with a per-token function of its logits, so that no whole logits exist."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.tiling.call import TiledCall, TiledSum
from deepspeed_alst.tiling.functions import along, widest
from deepspeed_alst.tiling.tiles import cut, tile_tokens
from deepspeed_alst.upstream.torch import frozen_copy
from deepspeed_alst.zero.hooks import call_gathered

# A `PerToken` maps a tile's `[tokens, vocabulary]` logits, its `[tokens]` targets and any teacher's logits to
# `[tokens, columns]`.
PerToken = Callable[..., Tensor]


@dataclass(frozen=True)
class Head:
    """A `Head` turns hidden states into logits, for labelled tokens only and one tile at a time.

    `module` is the model's output layer, and `finish` applies the model's scales and soft caps to its result. `tile`,
    `on_cpu` and `shrink` set the size of a tile, as `tile_tokens` describes.
    """

    module: nn.Module
    finish: Callable[[Tensor], Tensor]
    tile: bool | int
    on_cpu: bool
    shrink: int = 1

    def logits(self, hidden: Tensor) -> Tensor:
        """Maps `[tokens, width]` hidden states to `[tokens, vocabulary]` logits."""
        return self.finish(self.module(hidden))

    def loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Returns `(F.cross_entropy(logits, targets, reduction="none") * weights).sum()`. `targets` is on the CPU."""

        def tile_loss(hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
            return -(Logprobs()(self.logits(hidden), targets)[:, 0] * weights).sum()

        return self._run_in_tiles(TiledSum, tile_loss, "sum", hidden, targets, weights.to(hidden.device))

    def per_token(
        self, function: PerToken, hidden: Tensor, targets: Tensor, teacher: "Teacher | None", *others: Tensor
    ) -> Tensor:
        """Returns `function(logits, targets, *others)`, or `function(logits, targets, teacher_logits)` with a teacher.

        Tokens without a target get zeros.
        """

        def alone(hidden: Tensor, targets: Tensor, *others: Tensor) -> Tensor:
            return function(self.logits(hidden), targets, *others)

        if teacher is None:
            return self._run_in_tiles(TiledCall, alone, "cat", hidden, targets, *others)
        teacher_head = teacher.head

        def with_teacher(hidden: Tensor, targets: Tensor, teacher_hidden: Tensor) -> Tensor:
            return function(self.logits(hidden), targets, teacher_head.logits(teacher_hidden))

        return self._run_in_tiles(TiledCall, with_teacher, "cat", hidden, targets, teacher.hidden)

    def as_teacher(self, hidden: Tensor, layout: Layout) -> "Teacher":
        """Returns a frozen copy of this head with `hidden`. Under ZeRO-3, the copy holds the gathered weights."""
        copies: list[nn.Module] = []
        call_gathered([self.module], lambda _: copies.append(frozen_copy(self.module)), hidden)
        return Teacher(replace(self, module=copies[0]), hidden, layout)

    def _run_in_tiles(
        self,
        call_type: type[TiledCall],
        function: Callable[..., Tensor],
        reduction: str,
        hidden: Tensor,
        targets: Tensor,
        *other_inputs: Tensor,
    ) -> Tensor:
        """Calls `function(hidden, targets, *other_inputs)` on each tile of labelled tokens, and joins the results."""
        labelled = (targets != IGNORE).nonzero().flatten().to(hidden.device)
        fp32_bytes_per_token = widest(self.module) * 4
        tile_size = tile_tokens(self.tile, len(labelled), fp32_bytes_per_token, self.on_cpu, self.shrink)
        tiles = [labelled[part] for part in cut(len(labelled), tile_size)]
        tiled = call_type(function, [self.module], tiles, len(hidden), along(0), reduction)
        return call_gathered([self.module], tiled, hidden, targets.to(hidden.device), *other_inputs)


@dataclass(frozen=True)
class Teacher:
    """A `Teacher` holds another model's head, that model's last hidden states, `[shard, width]`, and its layout."""

    head: Head
    hidden: Tensor
    layout: Layout
