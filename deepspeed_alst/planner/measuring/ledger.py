"""Counts what a computation does on one device: GEMMs, memory traffic, launches, host syncs and live memory."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from deepspeed_alst.tiling.dataflow import reads_values
from deepspeed_alst.upstream.torch import TorchDispatchMode, grouped_mm, index_put, to_copy, unsafe_view

_ALLOCATOR_GRANULE = 512  # CUDA's allocator rounds each size up to a multiple of this many bytes.
_NARROW_SIDE = 128  # A GEMM with a shorter side than this, as in LoRA, is bound by memory traffic.
# The GEMM operators, each with the position of its left matrix among its tensor arguments.
_LEFT_MATRIX = {"mm": 0, "bmm": 0, grouped_mm.overloadpacket.__name__: 0, "addmm": 1, "baddbmm": 1, "addmm_": 1}
_WRITE_ONLY = ("copy_", "fill_", "zero_")
_GATHERS = ("index", "index_select", "gather", "embedding")
_SCATTERS = ("index_put_", index_put.overloadpacket.__name__, "scatter_add_", "index_add_")


def _zeros() -> defaultdict[Any, float]:
    return defaultdict(float)


@dataclass
class Counts:
    """`Counts` hold an amount of work, in units that do not depend on the GPU."""

    flops: defaultdict[str, float] = field(default_factory=_zeros)  # by kernel, such as "products" or "cudnn forward"
    pairs: defaultdict[str, float] = field(default_factory=_zeros)  # of a query and a key, by attention back end
    sent: defaultdict[int, float] = field(default_factory=_zeros)  # bytes, by how many adjacent ranks the group spans
    bytes_moved: float = 0  # read from or written to the device's memory
    launches: float = 0
    host_syncs: float = 0
    offloaded: float = 0  # bytes that go to host memory or disk

    @classmethod
    def of_products(cls, flops: float, itemsize: int) -> "Counts":
        """Returns the counts of GEMMs whose elements take `itemsize` bytes."""
        return cls(flops=defaultdict(float, {_products_key(itemsize): flops}))

    def add(self, other: "Counts", times: float = 1) -> "Counts":
        """Adds `times * other` in place, and returns `self`."""
        for kernel, count in other.flops.items():
            self.flops[kernel] += times * count
        for backend, count in other.pairs.items():
            self.pairs[backend] += times * count
        for span, count in other.sent.items():
            self.sent[span] += times * count
        self.bytes_moved += times * other.bytes_moved
        self.launches += times * other.launches
        self.host_syncs += times * other.host_syncs
        self.offloaded += times * other.offloaded
        return self

    def copy(self) -> "Counts":
        return Counts().add(self)

    def without_products(self, itemsize: int) -> "Counts":
        """Returns a copy without the GEMMs whose elements take `itemsize` bytes."""
        rest = self.copy()
        rest.flops.pop(_products_key(itemsize), None)
        return rest


class Ledger(TorchDispatchMode):
    """Inside `with`, a `Ledger` books each operator that touches `device` to its present `section`.

    The caller may set `section` to any label at any time. `live` is the number of bytes that the booked operators have
    allocated and that are not yet freed. `peaks` has the highest `live` after each operator in each section.
    """

    def __init__(self, device: str = "meta") -> None:
        super().__init__()
        self.section: Hashable = None
        self.live = 0
        self.sections: dict[Hashable, Counts] = {}
        self.peaks: dict[tuple[Hashable, Any], int] = {}
        self._device = device
        self._live_storages: dict[int, weakref.ref] = {}  # by id

    @property
    def counts(self) -> Counts:
        """Returns the counts of the present section."""
        if self.section not in self.sections:
            self.sections[self.section] = Counts()
        return self.sections[self.section]

    @property
    def peak(self) -> int:
        return max(self.peaks.values(), default=0)

    def total(self) -> Counts:
        """Returns the sum of all sections' counts."""
        total = Counts()
        for counts in self.sections.values():
            total.add(counts)
        return total

    def add_kernel(self, tensors: list[Tensor]) -> None:
        """Books a launch that is no operator of torch's. The kernel is taken to read or write each tensor once."""
        self.counts.launches += 1
        self.counts.bytes_moved += _total_bytes(tensors)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one operator. A subclass may answer it in another way, or book more for it."""
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self.run(operator, args, kwargs)
        if operator.is_view:
            return result
        inputs = _tensors([*args, *kwargs.values()])
        outputs = _tensors([result])
        if any(tensor.device.type == self._device for tensor in (*inputs, *outputs)):
            self._book_memory(operator, inputs, outputs)
            self._book_work(operator, inputs, outputs, blocking=not kwargs.get("non_blocking"))
        return result

    def _book_memory(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in outputs:
            if tensor.device.type != self._device:
                continue
            storage = tensor.untyped_storage()
            key = id(storage)
            if key not in input_storages and key not in self._live_storages:
                size = (storage.nbytes() + _ALLOCATOR_GRANULE - 1) // _ALLOCATOR_GRANULE * _ALLOCATOR_GRANULE
                self._live_storages[key] = weakref.ref(storage, functools.partial(self._free, key, size))
                self.live += size
        if self.live > self.peaks.get((self.section, operator), 0):
            self.peaks[self.section, operator] = self.live

    def _free(self, key: int, size: int, dead_reference: weakref.ref) -> None:
        del self._live_storages[key]
        self.live -= size

    def _book_work(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor], blocking: bool) -> None:
        name = operator.overloadpacket.__name__
        counts = self.counts
        if "empty" in name or operator is unsafe_view:  # These launch no kernel.
            return
        counts.launches += 1

        is_copy = operator is to_copy or name == "copy_"
        crosses_devices = is_copy and len({tensor.device.type for tensor in (*inputs, *outputs)}) > 1
        if reads_values(operator, inputs) or (crosses_devices and blocking):
            counts.host_syncs += 1

        # The time of attention and of a wide GEMM follows from its FLOPs, so its memory traffic is not counted too.
        is_compute_bound = "attention" in name
        if name in _LEFT_MATRIX:
            position = _LEFT_MATRIX[name]
            left, right = inputs[position : position + 2]
            counts.flops[_products_key(left.itemsize)] += 2 * left.numel() * right.shape[-1]
            is_compute_bound = min(*left.shape[-2:], right.shape[-1]) >= _NARROW_SIDE
        if not is_compute_bound:
            counts.bytes_moved += _bytes_moved(name, inputs, outputs)


def _products_key(itemsize: int) -> str:
    return "fp32 products" if itemsize >= 4 else "products"


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Returns the bytes that the operator called `name` reads and writes."""
    if name in _GATHERS:  # It reads only the rows that it writes.
        return 2 * _total_bytes(outputs)
    if name in _SCATTERS:  # It reads the new values, and reads and writes as many old ones.
        return 3 * _total_bytes(inputs[-1:])
    if name in _WRITE_ONLY or name.endswith("_like") or name.startswith("new_"):
        inputs = inputs[1:]  # The first argument's values are not read.
    return _total_bytes(inputs) + _total_bytes(outputs)


def _total_bytes(tensors: list[Tensor]) -> int:
    """Adds up the tensors' sizes. An entry that is broadcast counts once."""
    return sum(min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """Lists the tensors among an operator's arguments or results, which may be nested in lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors(value)
    return tensors
