"""Holds the tensors that a tiled call saves for backward.

A layer's may be dropped or offloaded, also after its forward.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.activations.offload import Offload, OffloadedTensor
from deepspeed_alst.activations.plan import IN_FORWARD, LayerPlan, Place
from deepspeed_alst.upstream.torch import has_saved_tensor_hooks, version_of


class Stored:
    """Holds the saved tensors of a tiled call, which stay where autograd keeps them."""

    def __init__(self) -> None:
        self._context: Callable[[], Any] = lambda: None

    def saving(self) -> AbstractContextManager[Any]:
        """Returns the context that must surround the autograd function's `apply`."""
        return nullcontext()

    def save(self, context: Any, inputs: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        """Saves the tensors in the autograd function's context, which frees them after backward."""
        context.save_for_backward(*inputs, *kept)
        self._context = weakref.ref(context)

    def take(self) -> list[Tensor]:
        """Returns the inputs and then the kept tensors, for the call's own backward."""
        return list(self._context().saved_tensors)


class StoredLayer(Stored):
    """Holds the saved tensors of the decoder layer `index`: its inputs, and what its exchange points have kept.

    `earlier` belongs to the layer before it. If this layer's input is that layer's result, `rebuild(target)` computes
    the input again, for the backward of the layer `target`.
    """

    def __init__(
        self, index: int, keep: LayerPlan, earlier: "StoredLayer | None", rebuild: Callable[[int], Tensor] | None
    ) -> None:
        super().__init__()
        self.keep = keep
        self.kept_by_rerun: list[Tensor] = []
        self._index = index
        self._earlier = earlier
        self._rebuild = rebuild
        self._rebuilt_input: Tensor | None = None
        self._slots: list[weakref.ref[_Slot]] = []
        self._input_count = 0

    def saving(self) -> AbstractContextManager[Any]:
        if has_saved_tensor_hooks() and not self.keep.offloads and self.keep.input_from == IN_FORWARD:
            return nullcontext()  # The program's own hooks store the tensors.
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _Slot.unpack)

    def save(self, context: Any, inputs: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        super().save(context, inputs, kept)
        self._input_count = len(inputs)

    def follow(self, keep: LayerPlan, offload: Offload | None) -> None:
        """Drops and offloads tensors as `keep` says.

        Of the inputs, only the hidden states move. The others, such as rotary tables, are shared between layers.
        """
        self.keep = keep
        slots = self._live_slots()
        if not slots:
            return
        if keep.input_from == IN_FORWARD:
            slots[0].move(keep.input_place, offload)
        elif self._rebuild is not None:
            slots[0].content = None
        else:
            warnings.warn(
                "A layer's input is not the result of the layer before it, as when a hook changes it. So it is kept "
                "and not rebuilt, and the step may pass activation_memory by its size.",
                stacklevel=1,
            )
        for slot in slots[self._input_count :]:
            if keep.attention_from == IN_FORWARD:
                slot.move(keep.attention_place, offload)
            else:
                slot.content = None
        if offload and not keep.offloads:  # No later write would wait for the earlier ones, which hold their tensors.
            offload.drain(0)

    def read(self, target: int) -> list[Tensor]:
        """Returns the inputs and any kept tensors, for the backward of this layer or of the later layer `target`."""
        slots = self._live_slots()
        hidden = None
        if slots and slots[0].content is None:
            hidden = self._input_again(target)
        saved = super().take()
        if hidden is not None:
            saved[0] = hidden
        if slots and slots[-1].content is None:
            del saved[self._input_count :]
        return [*saved, *self.kept_by_rerun]

    def take(self) -> list[Tensor]:
        tensors = self.read(self._index)
        self._rebuilt_input = None
        self.kept_by_rerun = []
        return tensors

    def fetch_earlier(self, everything: bool) -> None:
        """Starts to fetch what the layer before this one has offloaded: its input, or `everything`."""
        if self._earlier is None:
            return
        slots = self._earlier._live_slots()
        if not everything:
            slots = slots[:1]
        for slot in slots:
            if isinstance(slot.content, OffloadedTensor):
                slot.content.fetch()

    def _input_again(self, target: int) -> Tensor:
        """Returns the dropped hidden states, and holds them from now on if the plan says so."""
        hidden = self._rebuilt_input
        if hidden is None:
            assert self._rebuild is not None
            hidden = self._rebuild(target)
        self._rebuilt_input = hidden if target <= self.keep.input_from else None
        return hidden

    def _pack(self, tensor: Tensor) -> "_Slot":
        slot = _Slot(tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def _live_slots(self) -> list["_Slot"]:
        """Returns the slots, which autograd frees once the layer's backward is done."""
        slots = (reference() for reference in self._slots)
        return [slot for slot in slots if slot is not None]


class _Slot:
    """Autograd holds this in place of a saved tensor. `content` is None once the tensor is dropped."""

    def __init__(self, tensor: Tensor) -> None:
        self.content: Tensor | OffloadedTensor | None = tensor.detach()
        self._version = version_of(tensor)

    def move(self, place: Place, offload: Offload | None) -> None:
        if place is not Place.DEVICE and offload and isinstance(self.content, Tensor):
            self.content = offload.store(self.content, place)

    def unpack(self) -> Tensor:
        if self.content is None:
            return torch.empty(0)
        if isinstance(self.content, OffloadedTensor):
            return self.content.take()
        if version_of(self.content) != self._version:  # Autograd leaves this check to whoever packs a tensor.
            raise RuntimeError("An input of a decoder layer has been modified by an inplace operation after forward.")
        return self.content
