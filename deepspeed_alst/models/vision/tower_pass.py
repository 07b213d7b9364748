"""The tower's part of a pass: each rank encodes its share of the items, and sends features to their placeholders."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import deepspeed.comm as dist
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from deepspeed_alst.activations.plan import TowerPlan
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.intercept.positions import without_own_checkpointing
from deepspeed_alst.models.vision.media import Media
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.parallel.collectives import gather_objects
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.tiling.call import in_order
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.rerun import ModuleState, RngState
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import copy_hooks, with_hooks
from deepspeed_alst.upstream.transformers import is_input_gradient_hook
from deepspeed_alst.zero.hooks import call_gathered, gradients_held, parameters_of

_CPU_PATCHES = 1024  # More would only leave the cache.
_KNOWN_FIELDS = ("pooler_output", "deepstack_features", "last_hidden_state", "hidden_states", "attentions")


class _Form(NamedTuple):
    """How the tower returns features: the class of its output, and whether each depth is a list, of what rank."""

    kind: type
    depths: tuple[tuple[bool, int], ...]
    width: int
    dtype: torch.dtype

    def output(self, features: Tensor) -> Any:
        """From `[tokens, depths, width]`."""
        parts = [each[(None,) * (rank - 2)] for each, (_, rank) in zip(features.unbind(1), self.depths, strict=True)]
        first, *deeper = ([each] if is_list else each for each, (is_list, _) in zip(parts, self.depths, strict=True))
        return self.kind(pooler_output=first, **({"deepstack_features": deeper} if deeper else {}))


@dataclass
class _Route:
    """One modality's way. This rank's features are sent in `order`, so many to each rank, and so many arrive."""

    form: _Form
    order: Tensor
    sent: list[int]
    received: list[int]
    chunks: list[tuple[range, int]]  # the items of each, and its tokens
    graphs: list[Tensor] = field(default_factory=list)


class TowerPass:
    """ZeRO sees one call and one gradient for each weight, on every rank, whatever images its replica has.

    A fault is added to `errors`, and the pass goes on without features, so that all ranks can raise it together.
    """

    def __init__(
        self, tower: Tower, media: Mapping[str, Media], layout: Layout, plan: TowerPlan, errors: list[Exception]
    ) -> None:
        self._tower, self._media, self._layout, self._plan, self._errors = tower, media, layout, plan, errors
        self._weights = [param for param in parameters_of(tower.modules) if param.requires_grad]
        self._keeps = plan.keeps_graph and torch.is_grad_enabled() and bool(self._weights)
        self._routes: dict[str, _Route] = {}

    def run(self, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
        """All of this shard's features, and the same as the tower's output for each modality. Collective."""
        self._device, self._rng, self._state = device, RngState(device), ModuleState(self._tower.modules)
        features = call_gathered(
            self._tower.modules, lambda _: _Encode.apply(self, *in_order(self._weights)), torch.empty(0, device=device)
        )
        parts = features.split([sum(route.received) for route in self._routes.values()] or [0])
        return features, {name: route.form.output(part) for (name, route), part in zip(self._routes.items(), parts)}  # noqa: B905

    def forward(self) -> Tensor:
        received = [part for name in self._media if (part := self._encode_and_send(name)) is not None]
        return received[0] if len(received) == 1 else torch.cat(received or [torch.empty(0, device=self._device)])

    def backward(self, grad: Tensor) -> list[Tensor]:
        sums, group = GradientSums([], [], self._weights, False), self._layout.topology.sequence
        parts = grad.split([sum(route.received) for route in self._routes.values()] or [0])
        with torch.enable_grad(), self._state.restored(), gradients_held(self._weights):
            for (name, route), part in zip(self._routes.items(), parts):  # noqa: B905
                mine = _exchange(part.contiguous(), route.received, route.sent, group)[route.order.argsort()]
                seeds = mine.split([tokens for _, tokens in route.chunks])
                for (items, _), seed in zip(route.chunks, seeds):  # noqa: B905
                    features = route.graphs.pop(0) if route.graphs else self._encode(name, items)[0]
                    sums.add(slice(0), [], [features], [seed], fresh=True)
                    del features
        _, grads, undeclared = sums.take()
        if any(isinstance(each, torch.nn.Parameter) for each in undeclared):
            raise ValueError("The tower uses weights of the decoder, which only the ranks with images would train.")
        return grads[: len(self._weights)]

    def _encode_and_send(self, name: str) -> Tensor | None:
        media, group = self._media[name], self._layout.topology.sequence
        most = min(self._plan.patches, _CPU_PATCHES) if self._device.type == "cpu" else self._plan.patches
        chunks = media.chunks(media.share(group.rank, group.size), most)
        parts, form, fault = [], None, None
        try:
            with torch.set_grad_enabled(self._keeps):
                for items in chunks:
                    features, form = self._encode(name, items)
                    parts.append(features)
        except Exception as error:
            fault = f"The tower failed on this batch's {name}s: {error}"
        counts, forms, faults = zip(*gather_objects((sum(map(len, parts)), form, fault), group), strict=True)
        if any(faults) or sum(counts) != len(media.slots):
            mismatch = (
                f"{name.capitalize()} features and {name} tokens do not match, tokens: {len(media.slots)}, features: "
                f"{sum(counts)}. Pass the processor's batch whole, and truncate no {name}."
            )
            self._errors.append(ValueError(next(filter(None, faults), mismatch)))
            return None
        form, owners = next(filter(None, forms)), self._layout.owners(media.slots).split(counts)
        route = self._routes[name] = _Route(
            form,
            owners[group.rank].argsort(stable=True).to(self._device),
            owners[group.rank].bincount(minlength=group.size).tolist(),
            [int((each == group.rank).sum()) for each in owners],
            list(zip(chunks, map(len, parts), strict=True)),
            parts if self._keeps else [],
        )
        mine = torch.cat(parts or [torch.empty(0, len(form.depths), form.width, dtype=form.dtype, device=self._device)])
        del parts
        mine = mine[route.order]
        return _exchange(mine, route.sent, route.received, group)

    def _encode(self, name: str, items: range) -> tuple[Tensor, _Form]:
        """`[tokens, depths, width]`."""
        pixels, arguments = self._media[name].take(items, self._device)
        encoder: Any = self._tower.encoder(name)
        with self._rng.tile(hash((name == "video", items.start))), self._recomputing():
            output = encoder(pixels, **arguments, return_dict=True)
        for extra in (key for key in output if key not in _KNOWN_FIELDS):
            raise ValueError(f"it returns {extra}, which belongs to no placeholder")
        depths = [output.pooler_output, *(output.get("deepstack_features") or ())]
        rows = [torch.cat([part.flatten(0, -2) for part in tensors_in(depth)]) for depth in depths]
        shapes = tuple((not isinstance(depth, Tensor), tensors_in(depth)[0].dim()) for depth in depths)
        features = torch.stack(rows, 1)
        return features, _Form(type(output), shapes, features.shape[2], features.dtype)

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """As our plan says. transformers' own checkpointing would also build a graph through frozen layers."""
        parts = [part for each in self._tower.modules for part in each.modules()]
        with ExitStack() as stack:
            stack.enter_context(without_own_checkpointing(parts))
            for part in parts:
                stack.enter_context(with_hooks(part, copy_hooks(part, without=is_input_gradient_hook)))
            for layer in self._tower.layers if self._plan.recomputes_layers and torch.is_grad_enabled() else ():
                forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
                stack.enter_context(patch_attribute(layer, "forward", forward))
            yield


def tie(embeddings: Tensor, features: Tensor) -> Tensor:
    """`embeddings`, from which backward also reaches the tower, even on a rank that has no features."""
    return _Tie.apply(embeddings, features) if features.requires_grad else embeddings


def _exchange(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: Group) -> Tensor:
    if group.size == 1:
        return rows
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows, list(received), list(sent), group=group.handle)
    return arrived


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tower_pass: TowerPass, *weights: Tensor) -> Tensor:
        ctx.tower_pass = tower_pass
        return tower_pass.forward()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.tower_pass.backward(grad)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, features: Tensor) -> Tensor:
        return embeddings.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
