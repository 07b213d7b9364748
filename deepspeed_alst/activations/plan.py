"""What each decoder layer keeps for backward, and where."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from deepspeed_alst.config import Settings

FORWARD, NEVER = 1 << 30, -1


class Place(enum.Enum):
    DEVICE = "on the device"
    HOST = "in host memory"
    DISK = "on disk"


@dataclass(frozen=True)
class Keep:
    """One layer's part of a plan.

    An input that is missing is rebuilt by rerunning the layers before it. `input_from` says when it is stored: in
    `FORWARD`, or by the first rerun for the backward of that layer or an earlier one. `attention_from` says the same of
    attention's output, without which a rerun attends again. Only what forward stores can leave the device.
    """

    everything: bool = False
    input_from: int = FORWARD
    attention_from: int = FORWARD
    input_place: Place = Place.DEVICE
    attention_place: Place = Place.DEVICE

    @property
    def spills(self) -> bool:
        return not self.input_place == self.attention_place == Place.DEVICE


EVERYTHING = Keep(everything=True)


class Tiling(NamedTuple):
    """The section's `tiled_mlp`, `tiled_loss` and `attention_head_chunks`. Tiles of `True` are divided by `shrink`."""

    layer: bool | int
    loss: bool | int
    head_chunks: int | None
    shrink: tuple[int, int] = (1, 1)
    keeps_products: bool = True  # between the two runs of a mixer's tile, where a document spans ranks


class Visit(NamedTuple):
    """Backward reaches `layer`. Before that, each of `reruns` runs forward, with or without attending."""

    layer: int
    reruns: list[tuple[int, bool]]
    attends: bool
    new_inputs: list[int]  # the layers whose inputs those reruns leave stored, this layer among them
    new_attentions: list[int]


class TowerPlan(NamedTuple):
    """A vision tower runs on at most `patches` at a time, or one item. Backward reruns it unless it `keeps_graph`."""

    patches: int = 8192
    keeps_graph: bool = False
    recomputes_layers: bool = False  # in that rerun


class TowerNeed(NamedTuple):
    """Bytes on one rank. `features` last through the pass, and so does the `graph` if it is kept.

    While it runs, the tower takes `fixed` bytes and some for each patch. The `largest` item has so many patches.
    """

    features: int = 0
    graph: int = 0
    fixed: int = 0
    per_patch: int = 0
    per_patch_recomputing: int = 0
    largest: int = 0

    @property
    def least(self) -> int:
        return self.fixed + self.largest * min(self.per_patch, self.per_patch_recomputing)

    def plan(self, room: float, keeps_graph: bool) -> TowerPlan:
        """The fastest whose work fits in `room`."""
        recomputes = not keeps_graph and self.fixed + self.largest * self.per_patch > room
        patches = (room - self.fixed) // max(self.per_patch_recomputing if recomputes else self.per_patch, 1)
        return TowerPlan(int(min(max(patches, 1), TowerPlan().patches)), keeps_graph, recomputes)


@dataclass(frozen=True)
class Plan:
    layers: tuple[Keep, ...]
    tiling: Tiling
    tower: TowerPlan = TowerPlan()  # noqa: RUF009

    @classmethod
    def configured(cls, settings: Settings, count: int) -> "Plan":
        """What the section's keys say, each taken at its default where it is not set."""
        place = {"cpu": Place.HOST, "nvme": Place.DISK}.get(settings.activation_offload.device, Place.DEVICE)
        keep = Keep(False, FORWARD, FORWARD if settings.keep_attention_output else NEVER, place, place)
        chunks = None if settings.attention_head_chunks == "auto" else settings.attention_head_chunks
        return cls((keep,) * count, Tiling(settings.tiled_mlp, settings.tiled_loss, chunks))

    def with_all(self, keep: Keep) -> "Plan":
        return replace(self, layers=(keep,) * len(self.layers))

    def visits(self) -> Iterator[Visit]:
        """What backward does, from the last layer to the first."""
        has_input = [keep.input_from == FORWARD for keep in self.layers]
        has_attention = [keep.attention_from == FORWARD for keep in self.layers]
        for layer in reversed(range(len(self.layers))):
            first = layer
            while not has_input[first]:
                first -= 1
            reruns = [(index, not has_attention[index]) for index in range(first, layer)]
            inputs = [at for at in range(first + 1, layer + 1) if at == layer or layer <= self.layers[at].input_from]
            attentions = [at for at, attends in reruns if attends and layer <= self.layers[at].attention_from]
            for index in inputs:
                has_input[index] = True
            for index in attentions:
                has_attention[index] = True
            yield Visit(layer, reruns, not has_attention[layer], inputs, attentions)

    def reruns(self) -> int:
        """Counts the forward runs of a layer that rebuilding inputs takes."""
        return sum(len(visit.reruns) for visit in self.visits())

    def reachable_from(self, earlier: "Plan") -> "Plan":
        """Returns the nearest plan that a pass can still change to, if its forward has run under `earlier`."""
        last, layers = len(self.layers) - 1, []
        for wanted, old in zip(self.layers, earlier.layers, strict=True):
            if wanted.everything:
                wanted = old if old.everything else Keep()
            if wanted.everything:
                layers.append(wanted)
                continue
            # Other tiles need other states of a mixer, and a graph has no separate attention output.
            has_attention = old.attention_from == FORWARD and not old.everything and self.tiling == earlier.tiling
            if has_attention and old.attention_place is not Place.DEVICE:
                wanted = replace(wanted, attention_from=FORWARD, attention_place=old.attention_place)
            elif wanted.attention_from == FORWARD and not has_attention:
                wanted = replace(wanted, attention_from=NEVER, attention_place=Place.DEVICE)
            if old.input_from == FORWARD and old.input_place is not Place.DEVICE:
                wanted = replace(wanted, input_from=FORWARD, input_place=old.input_place)
            elif wanted.input_from == FORWARD and old.input_from != FORWARD:  # The first rerun that passes stores it.
                wanted = replace(wanted, input_from=last, input_place=Place.DEVICE)
            layers.append(wanted)
        return Plan(tuple(layers), self.tiling, earlier.tower)

    def __str__(self) -> str:
        layers = [keep for keep in self.layers if not keep.everything]
        parts = [f"{len(self.layers) - len(layers)} of {len(self.layers)} layers keep everything"]
        for place in Place:
            inputs = sum(keep.input_from == FORWARD and keep.input_place is place for keep in layers)
            outputs = sum(keep.attention_from == FORWARD and keep.attention_place is place for keep in layers)
            if inputs or outputs:
                parts.append(f"{inputs} inputs and {outputs} attention outputs wait {place.value}")
        if reruns := self.reruns():
            parts.append(f"missing inputs take {reruns} reruns of a layer")
        if (shrink := max(self.tiling.shrink)) > 1:
            parts.append(f"tiles are 1/{shrink} of their default")
        return "; ".join(parts)
