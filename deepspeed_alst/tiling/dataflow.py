"""Follows which marked tensors a computation's results depend on. No value is read, so it runs on `meta` too."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.torch import TorchDispatchMode, mutates

_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_POINTERS = (Tensor.data_ptr, Tensor.__dlpack__)


class Dataflow:
    """Tracks marks, which stick to a tensor's memory and pass from an operator's inputs to its outputs.

    `read_by_host` is set once Python has seen a value, since it may then take another path for other inputs.
    """

    def __init__(self) -> None:
        self.read_by_host = False
        self._marks: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._unwritten: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._all_marks: set[Hashable] = set()
        self._escaped: set[Hashable] = set()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Inside the block, every operator passes marks on."""
        with _Operators(self), _Methods(self):
            yield

    def mark(self, tensor: Tensor, mark: Hashable) -> None:
        self._all_marks.add(mark)
        self._marks[tensor.untyped_storage()] = self.marks_of([tensor]) | {mark}

    def marks_of(self, tensors: Iterable[Tensor]) -> set[Hashable]:
        return set().union(*(self._marks.get(storage, ()) for storage in _storages(tensors)))

    def marks_in_use(self) -> set[Hashable]:
        """Returns the marks of all memory that is still alive, or whose address code outside torch was given."""
        return self._escaped.union(*self._marks.values())

    def escape(self, tensor: Tensor) -> None:
        """Notes that code outside torch has the tensor's address, and may read it unseen."""
        self._escaped |= self.marks_of([tensor])

    def flow(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Passes the marks of one operator's inputs to its outputs."""
        self.read_by_host |= reads_values(operator, inputs)
        if mutates(operator):
            for storage in _storages(outputs):
                if self._unwritten.pop(storage, False):
                    del self._marks[storage]
        # A kernel outside torch may fill new memory from anything, so it has all marks until an operator writes it.
        is_uninitialized = "empty" in operator.name()
        marks = set(self._all_marks) if is_uninitialized else self.marks_of(inputs)
        for storage in _storages(outputs):
            self._marks[storage] = marks | self._marks.get(storage, set())
            if is_uninitialized:
                self._unwritten[storage] = True


def reads_values(operator: Any, inputs: list[Tensor]) -> bool:
    """Tells whether the host must wait for these inputs' values, to return a number or to size the result."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in inputs[1:])
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class _Operators(TorchDispatchMode):
    """Reports every operator to the dataflow."""

    def __init__(self, dataflow: Dataflow) -> None:
        super().__init__()
        self._dataflow = dataflow

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        inputs = tensors_in((args, kwargs))
        outputs = tensors_in(result)
        if result is None and mutates(operator):  # Some operators write into their arguments and return nothing.
            outputs = inputs
        self._dataflow.flow(operator, inputs, outputs)
        return result


class _Methods(TorchFunctionMode):
    """Reports the methods that give out a tensor's values or address without running an operator."""

    def __init__(self, dataflow: Dataflow) -> None:
        super().__init__()
        self._dataflow = dataflow

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._dataflow.read_by_host |= function in _READS
        if function in _POINTERS:
            self._dataflow.escape(args[0])
        return function(*args, **(kwargs or {}))


def _storages(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
