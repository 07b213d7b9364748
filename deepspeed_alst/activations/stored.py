"""One layer's saved tensors. Its input and attention's output may be dropped or offloaded, also after forward."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.activations.offload import Offload, OffloadedTensor
from deepspeed_alst.activations.plan import FORWARD, Keep, Place
from deepspeed_alst.upstream.torch import has_saved_tensor_hooks, version_of


class Stored:
    """The saved tensors of a tiled call, which stay as autograd keeps them."""

    keep = Keep()

    def __init__(self) -> None:
        self._context: Callable[[], Any] = lambda: None

    def saving(self) -> AbstractContextManager[Any]:
        """Surrounds the autograd function's `apply`."""
        return nullcontext()

    def save(self, context: Any, inputs: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        """Saves them in the autograd function's context, which frees them after backward."""
        context.save_for_backward(*inputs, *kept)
        self._context = weakref.ref(context)

    def take(self) -> list[Tensor]:
        """Returns them for the call's own backward."""
        return list(self._context().saved_tensors)

    def fetch_earlier(self, everything: bool) -> None:
        """Starts fetching for the layer that backward reaches next: its input, or everything."""


class StoredLayer(Stored):
    """Belongs to the decoder layer `index`. If there is a `rebuild`, `rebuild(target)` reruns the layer before it."""

    def __init__(
        self, index: int, keep: Keep, earlier: "StoredLayer | None", rebuild: Callable[[int], Tensor] | None
    ) -> None:
        super().__init__()
        self.keep, self._index, self._earlier, self._rebuild = keep, index, earlier, rebuild
        self.attention: list[Tensor] = []  # that a rerun has stored
        self._input: Tensor | None = None  # likewise
        self._slots: list[weakref.ref[_Slot]] = []
        self._input_count = 0

    def saving(self) -> AbstractContextManager[Any]:
        if has_saved_tensor_hooks() and not self.keep.spills and self.keep.input_from == FORWARD:
            return nullcontext()  # The program's own hooks store them.
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _Slot.unpack)

    def save(self, context: Any, inputs: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        super().save(context, inputs, kept)
        self._input_count = len(inputs)

    def follow(self, keep: Keep, offload: Offload | None) -> None:
        """Drops and offloads what `keep` says. Other inputs, such as rotary tables, are shared between layers."""
        self.keep, slots = keep, self._live_slots()
        if not slots:
            return
        if keep.input_from == FORWARD:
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
            if keep.attention_from == FORWARD:
                slot.move(keep.attention_place, offload)
            else:
                slot.content = None
        if offload and not keep.spills:  # No later write would wait for the earlier ones, which hold their tensors.
            offload.drain(0)

    def read(self, target: int) -> list[Tensor]:
        """Returns the inputs and any output of attention, for the backward of this layer or of the later `target`."""
        slots = self._live_slots()
        if not slots or slots[0].content is not None:
            first = None
        else:
            assert self._rebuild is not None
            first = self._rebuild(target) if self._input is None else self._input
            self._input = first if target <= self.keep.input_from else None
        saved = super().take()
        if slots and slots[-1].content is None:
            del saved[self._input_count :]
        return [saved[0] if first is None else first, *saved[1:], *self.attention]

    def take(self) -> list[Tensor]:
        tensors, self._input, self.attention = self.read(self._index), None, []
        return tensors

    def fetch_earlier(self, everything: bool) -> None:
        slots = self._earlier._live_slots() if self._earlier else []
        for slot in slots if everything else slots[:1]:
            if isinstance(slot.content, OffloadedTensor):
                slot.content.fetch()

    def _pack(self, tensor: Tensor) -> "_Slot":
        slot = _Slot(tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def _live_slots(self) -> list["_Slot"]:
        return [slot for reference in self._slots if (slot := reference())]


class _Slot:
    """What autograd holds in place of a saved tensor. `content` is None once the tensor is dropped."""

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
