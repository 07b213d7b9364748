"""Counting what a computation does on one device: products, memory traffic, launches, host syncs and live memory."""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from deepspeed_alst.tiling.dataflow import reads_values
from deepspeed_alst.upstream.torch import TorchDispatchMode, grouped_mm, index_put, to_copy, unsafe_view

_ALLOCATOR_GRANULE = 512
_NARROW = 128  # A GEMM with a shorter side than this, as in LoRA, waits for memory.
_FIRST_FACTOR = {"mm": 0, "bmm": 0, grouped_mm.overloadpacket.__name__: 0, "addmm": 1, "baddbmm": 1, "addmm_": 1}
_WRITE_ONLY = ("copy_", "fill_", "zero_")
_GATHERS = ("index", "index_select", "gather", "embedding")
_SCATTERS = ("index_put_", index_put.overloadpacket.__name__, "scatter_add_", "index_add_")


def _sums() -> defaultdict[Any, float]:
    return defaultdict(float)


@dataclass
class Counts:
    """`flops` is by kernel, and `pairs` of a query and a key by attention back end.

    `sent`, in bytes, is by the number of adjacent ranks that the group spans. `offloaded` is in bytes too.
    """

    flops: defaultdict[str, float] = field(default_factory=_sums)
    pairs: defaultdict[str, float] = field(default_factory=_sums)
    sent: defaultdict[int, float] = field(default_factory=_sums)
    bytes_moved: float = 0
    launches: float = 0
    host_syncs: float = 0
    offloaded: float = 0

    @classmethod
    def of_products(cls, flops: float, itemsize: int) -> "Counts":
        return cls(defaultdict(float, {_products_key(itemsize): flops}))

    def add(self, other: "Counts", times: float = 1) -> "Counts":
        """Adds `times * other` in place."""
        for mine, theirs in ((self.flops, other.flops), (self.pairs, other.pairs), (self.sent, other.sent)):
            for key, count in theirs.items():
                mine[key] += times * count  # type: ignore[index]
        self.bytes_moved += times * other.bytes_moved
        self.launches += times * other.launches
        self.host_syncs += times * other.host_syncs
        self.offloaded += times * other.offloaded
        return self

    def without_products(self, itemsize: int) -> "Counts":
        """Returns a copy without the GEMMs in the model's own precision."""
        rest = Counts().add(self)
        rest.flops.pop(_products_key(itemsize), None)
        return rest


class Ledger(TorchDispatchMode):
    """Inside `with`, operators on `device` are booked to `section`. `live` counts the memory that they allocated.

    `peaks` has the most that was live after each operator of each section.
    """

    def __init__(self, device: str = "meta") -> None:
        super().__init__()
        self.section: Hashable = None
        self.live = 0
        self.sections: dict[Hashable, Counts] = {}
        self.peaks: dict[tuple[Hashable, Any], int] = {}
        self._device = device
        self._known: dict[int, weakref.ref] = {}

    @property
    def counts(self) -> Counts:
        """Of the present section."""
        return self.sections.get(self.section) or self.sections.setdefault(self.section, Counts())

    @property
    def peak(self) -> int:
        return max(self.peaks.values(), default=0)

    def total(self) -> Counts:
        total = Counts()
        for counts in self.sections.values():
            total.add(counts)
        return total

    def add_kernel(self, tensors: list[Tensor]) -> None:
        """Books a launch that passes no operator of torch's. It is taken to read or write each tensor once."""
        self.counts.launches += 1
        self.counts.bytes_moved += sum(map(_size, tensors))

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(operator, args, kwargs or {})
        if operator.is_view:
            return result
        inputs, outputs = _tensors((*args, *(kwargs or {}).values())), _tensors([result])
        mine = [tensor for tensor in (*inputs, *outputs) if tensor.device.type == self._device]
        if mine:
            self._allocate(operator, inputs, outputs)
            self._count(operator, inputs, outputs, blocking=not (kwargs or {}).get("non_blocking"))
        return result

    def _allocate(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs if tensor.device.type == self._device):
            key = id(storage)
            if key not in given and key not in self._known:
                size = -(-storage.nbytes() // _ALLOCATOR_GRANULE) * _ALLOCATOR_GRANULE
                self._known[key] = weakref.ref(storage, lambda _, key=key, size=size: self._free(key, size))  # type: ignore[misc]
                self.live += size
        if self.live > self.peaks.get((self.section, operator), 0):
            self.peaks[self.section, operator] = self.live

    def _free(self, key: int, size: int) -> None:
        del self._known[key]
        self.live -= size

    def _count(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor], blocking: bool) -> None:
        name, counts = operator.overloadpacket.__name__, self.counts
        if "empty" in name or operator is unsafe_view:
            return
        copies = operator is to_copy or name == "copy_"
        crosses = copies and len({tensor.device.type for tensor in (*inputs, *outputs)}) > 1
        counts.host_syncs += reads_values(operator, inputs) or (crosses and blocking)
        counts.launches += 1
        moved = _bytes_moved(name, inputs, outputs)
        if name in _FIRST_FACTOR:
            left, right = inputs[_FIRST_FACTOR[name] :][:2]
            flops = 2 * left.numel() * right.shape[-1]
            counts.flops[_products_key(left.itemsize)] += flops
            if min(*left.shape[-2:], right.shape[-1]) >= _NARROW:
                moved = 0
        counts.bytes_moved += 0 if "attention" in name else moved


def _products_key(itemsize: int) -> str:
    return "fp32 products" if itemsize >= 4 else "products"


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _GATHERS:
        return 2 * sum(map(_size, outputs))
    if name in _SCATTERS:
        return 3 * _size(inputs[-1])
    shape_only = name in _WRITE_ONLY or name.endswith("_like") or name.startswith("new_")
    return sum(map(_size, (*inputs[shape_only:], *outputs)))


def _size(tensor: Tensor) -> int:
    """Broadcast entries are read once."""
    return min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes())


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found
