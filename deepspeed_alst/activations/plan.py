"""A plan says what each decoder layer keeps for backward, and where."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from deepspeed_alst.config import Settings

# A plan says when a tensor is stored by naming a layer: the tensor is stored from that layer's backward on. Backward
# counts the layers down, so the forward pass is like a layer beyond the last, and "never" like one before the first.
IN_FORWARD = 1 << 30
NOT_STORED = -1


class Place(enum.Enum):
    """A `Place` is where a stored tensor waits for backward. The values are the words of the log."""

    DEVICE = "on the device"
    HOST = "in host memory"
    DISK = "on disk"


@dataclass(frozen=True)
class LayerPlan:
    """A `LayerPlan` is one layer's part of a plan.

    With `everything`, the layer keeps its autograd graph and backward recomputes nothing. Otherwise it is checkpointed.

    An input that is not stored is rebuilt by rerunning the layers before it. `input_from` says when the input is
    stored. `IN_FORWARD` means in the forward pass. A value of 7 means that reruns pass over it until backward has come
    down to layer 7, and the next rerun then stores it. `attention_from` says the same of the outputs of attention and
    of any other exchange point, without which a rerun must compute them again. Only a tensor that the forward pass
    stores can leave the device.
    """

    everything: bool = False
    input_from: int = IN_FORWARD
    attention_from: int = IN_FORWARD
    input_place: Place = Place.DEVICE
    attention_place: Place = Place.DEVICE

    @property
    def offloads(self) -> bool:
        """Tells whether the layer offloads a tensor to host memory or to disk."""
        return self.input_place is not Place.DEVICE or self.attention_place is not Place.DEVICE


EVERYTHING = LayerPlan(everything=True)


class Tiling(NamedTuple):
    """A `Tiling` holds the sizes of a pass's tiles, and the number of groups in which its heads attend."""

    layer: bool | int  # as the config's `tiled_mlp`
    loss: bool | int  # as the config's `tiled_loss`
    head_chunks: int | None  # as the config's `attention_head_chunks`, with None for "auto"
    shrink: tuple[int, int] = (1, 1)  # These divide the default tile of a layer and of the loss, if that is used.
    # Where a document spans ranks, a mixer's tile runs twice. It may keep its GEMMs' results between the two runs.
    keeps_products: bool = True


class BackwardStep(NamedTuple):
    """A `BackwardStep` is the backward of one layer, with the reruns that rebuild its input first."""

    layer: int
    reruns: list[tuple[int, bool]]  # each layer that runs forward again, and whether it attends again
    attends: bool  # It is true if the layer's own attention output is not stored, and so is recomputed.
    new_inputs: list[int]  # the layers whose inputs the reruns leave stored, this layer among them
    new_attentions: list[int]  # the layers whose attention outputs the reruns leave stored


class TowerPlan(NamedTuple):
    """A `TowerPlan` says how the vision encoder runs."""

    patches: int = 8192  # It encodes at most this many at a time, but never less than one image or video.
    keeps_graph: bool = False  # Otherwise backward reruns the encoder.
    recomputes_layers: bool = False  # That rerun checkpoints each of the encoder's layers.


class TowerMemory(NamedTuple):
    """A `TowerMemory` holds the memory that the vision encoder takes on one rank. All but `largest` are bytes."""

    features: int = 0  # The encoder's results last through the whole pass.
    graph: int = 0  # So does its autograd graph, if that is kept.
    fixed: int = 0  # While it runs, the encoder takes this much, and more for each patch.
    per_patch: int = 0
    per_patch_recomputing: int = 0  # This replaces `per_patch` if the encoder's layers are checkpointed.
    largest: int = 0  # the number of patches in the largest image or video

    @property
    def least_bytes(self) -> int:
        """Returns the bytes that the encoder takes while it runs under its leanest plan."""
        return self.fixed + self.largest * min(self.per_patch, self.per_patch_recomputing)

    def fastest_plan(self, free_bytes: float, keeps_graph: bool) -> TowerPlan:
        """Returns the fastest plan under which the running encoder takes at most `free_bytes`."""
        recomputes_layers = not keeps_graph and self.fixed + self.largest * self.per_patch > free_bytes
        per_patch = self.per_patch_recomputing if recomputes_layers else self.per_patch
        patches_that_fit = (free_bytes - self.fixed) // max(per_patch, 1)
        patches = min(max(patches_that_fit, 1), TowerPlan().patches)
        return TowerPlan(patches=int(patches), keeps_graph=keeps_graph, recomputes_layers=recomputes_layers)


@dataclass(frozen=True)
class Plan:
    """A `Plan` says what each layer of one pass keeps and where, and how large its tiles are."""

    layers: tuple[LayerPlan, ...]
    tiling: Tiling
    tower: TowerPlan = TowerPlan()  # noqa: RUF009

    @classmethod
    def configured(cls, settings: Settings, layer_count: int) -> "Plan":
        """Returns the plan that the config's keys describe, with each key that is not set taken at its default."""
        place = {"cpu": Place.HOST, "nvme": Place.DISK}.get(settings.activation_offload.device, Place.DEVICE)
        attention_from = IN_FORWARD if settings.keep_attention_output else NOT_STORED
        keep = LayerPlan(attention_from=attention_from, input_place=place, attention_place=place)
        head_chunks = None if settings.attention_head_chunks == "auto" else settings.attention_head_chunks
        tiling = Tiling(layer=settings.tiled_mlp, loss=settings.tiled_loss, head_chunks=head_chunks)
        return cls((keep,) * layer_count, tiling)

    def with_all(self, keep: LayerPlan) -> "Plan":
        """Returns a copy in which every layer follows `keep`."""
        return replace(self, layers=(keep,) * len(self.layers))

    def backward_steps(self) -> Iterator[BackwardStep]:
        """Yields what backward does, from the last layer to the first."""
        has_input = [keep.input_from == IN_FORWARD for keep in self.layers]
        has_attention = [keep.attention_from == IN_FORWARD for keep in self.layers]
        for layer in reversed(range(len(self.layers))):
            start = layer
            while not has_input[start]:
                start -= 1
            reruns, new_inputs, new_attentions = [], [], []
            for index in range(start, layer):
                reruns.append((index, not has_attention[index]))
                if not has_attention[index] and layer <= self.layers[index].attention_from:
                    has_attention[index] = True
                    new_attentions.append(index)
                following = index + 1  # The rerun's result is this layer's input.
                if following == layer or layer <= self.layers[following].input_from:
                    has_input[following] = True
                    new_inputs.append(following)
            yield BackwardStep(layer, reruns, not has_attention[layer], new_inputs, new_attentions)

    def rerun_count(self) -> int:
        """Counts the forward runs of a layer that rebuilding inputs takes."""
        return sum(len(step.reruns) for step in self.backward_steps())

    def reachable_from(self, earlier: "Plan") -> "Plan":
        """Returns the nearest plan that a pass can still change to, if its forward has run under `earlier`."""
        same_tiles = self.tiling == earlier.tiling
        last_layer = len(self.layers) - 1
        pairs = zip(self.layers, earlier.layers, strict=True)
        layers = tuple(_reachable(wanted, followed, same_tiles, last_layer) for wanted, followed in pairs)
        return Plan(layers, self.tiling, earlier.tower)

    def __str__(self) -> str:
        checkpointed = [keep for keep in self.layers if not keep.everything]
        clauses = [f"{len(self.layers) - len(checkpointed)} of {len(self.layers)} layers keep everything"]
        for place in Place:
            inputs = sum(keep.input_from == IN_FORWARD and keep.input_place is place for keep in checkpointed)
            outputs = sum(keep.attention_from == IN_FORWARD and keep.attention_place is place for keep in checkpointed)
            if inputs or outputs:
                clauses.append(f"{inputs} inputs and {outputs} attention outputs wait {place.value}")
        if reruns := self.rerun_count():
            clauses.append(f"missing inputs take {reruns} reruns of a layer")
        shrink = max(self.tiling.shrink)
        if shrink > 1:
            clauses.append(f"tiles are 1/{shrink} of their default")
        return "; ".join(clauses)


def _reachable(wanted: LayerPlan, followed: LayerPlan, same_tiles: bool, last_layer: int) -> LayerPlan:
    """Returns what comes nearest to `wanted` for a layer whose forward has run under `followed`.

    A tensor that was dropped cannot be kept after all, and one that was offloaded stays where it is.
    """
    if wanted.everything:
        if followed.everything:
            return followed
        wanted = LayerPlan()

    # Other tiles need other states of a mixer, and a graph has no separate attention output.
    has_attention = followed.attention_from == IN_FORWARD and not followed.everything and same_tiles
    if has_attention and followed.attention_place is not Place.DEVICE:
        wanted = replace(wanted, attention_from=IN_FORWARD, attention_place=followed.attention_place)
    elif wanted.attention_from == IN_FORWARD and not has_attention:
        wanted = replace(wanted, attention_from=NOT_STORED, attention_place=Place.DEVICE)

    has_input = followed.input_from == IN_FORWARD
    if has_input and followed.input_place is not Place.DEVICE:
        wanted = replace(wanted, input_from=IN_FORWARD, input_place=followed.input_place)
    elif wanted.input_from == IN_FORWARD and not has_input:
        # The first rerun that passes this layer stores its input.
        wanted = replace(wanted, input_from=last_layer, input_place=Place.DEVICE)
    return wanted
