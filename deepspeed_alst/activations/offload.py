"""Moves checkpoints to host memory or disk in the background, and fetches them ahead of backward."""

import functools
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.activations.plan import Place

# Pinned allocations round up to a power of two, so tensors are stored in pieces of such a size.
_PIECE_BYTES = 1 << 26
_MOST_WRITES_IN_FLIGHT = 3  # These are one layer's input, attention output and log-sum-exp.


class _Worker(NamedTuple):
    """A `_Worker` is the thread that copies for one device, and the stream that it copies on. A CPU has no stream."""

    thread: ThreadPoolExecutor
    stream: torch.Stream | None


class Copier:
    """A `Copier` runs one model's copies in the background.

    Its thread and its stream last as long as the model, because each new stream gets cached memory of its own.
    """

    def __init__(self) -> None:
        self._workers: dict[torch.device, _Worker] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Copier":
        return Copier()

    def submit(self, copy: Callable[[Tensor], None], tensor: Tensor) -> "Future[None]":
        """Calls `copy` on the tensor's bytes in the background, after the work that the device has queued so far."""
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        thread, stream = self._worker_for(data.device)
        if stream is None:
            return thread.submit(copy, data)
        ready = torch.accelerator.current_stream(data.device).record_event()

        def copy_on_stream() -> None:
            with stream:
                stream.wait_event(ready)
                copy(data)

        return thread.submit(copy_on_stream)

    def _worker_for(self, device: torch.device) -> _Worker:
        if device not in self._workers:
            select_device, stream = None, None
            if device.type != "cpu":
                # A new thread starts on device 0, and would open a context there.
                select_device = functools.partial(torch.accelerator.set_device_index, device)
                stream = torch.Stream(device)
            thread = ThreadPoolExecutor(1, thread_name_prefix="activation-offload", initializer=select_device)
            self._workers[device] = _Worker(thread, stream)
        return self._workers[device]


class Offload:
    """An `Offload` stores the checkpoints of one forward pass. Checkpoints that go to disk are written in `folder`."""

    def __init__(self, folder: str | None, copier: Copier) -> None:
        self._folder = folder
        self._copier = copier
        self._writes: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def store(self, tensor: Tensor, place: Place) -> "OffloadedTensor":
        """Starts to copy `tensor` to `place`. The tensor is held until that copy ends."""
        self.drain(_MOST_WRITES_IN_FLIGHT - 1)
        stored = OffloadedTensor(tensor, self._copier, self._folder if place is Place.DISK else None)
        self._writes.append(self._copier.submit(stored.write, tensor))
        return stored

    def finish(self) -> None:
        """Waits for all writes. A failure is raised only here, where all ranks can learn of it together."""
        self.drain(0)
        if self._error is not None:
            raise OSError(
                f"activation_offload could not store a checkpoint in {self._folder or 'host memory'}: {self._error}. "
                "Free some space, offload to a larger disk, or train on shorter sequences."
            ) from self._error

    def drain(self, leave: int) -> None:
        """Waits until at most `leave` writes are under way, and notes the first failure."""
        while len(self._writes) > leave:
            error = self._writes.popleft().exception()
            if error is not None and self._error is None:
                self._error = error.with_traceback(None)  # The traceback's frames would hold the tensor.


class OffloadedTensor:
    """An `OffloadedTensor` holds one tensor's bytes: in a file in `folder`, or without a folder in host memory.

    The file has no name, so the system frees it when this object or the process ends.
    """

    def __init__(self, tensor: Tensor, copier: Copier, folder: str | None) -> None:
        self._copier = copier
        self._folder = folder
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        self._device = tensor.device
        self._host_pieces: list[Tensor] = []
        self._file: IO[bytes] | None = None
        self._fetching: tuple[Tensor, Future[None]] | None = None  # the tensor that is being filled, and that copy

    def write(self, data: Tensor) -> None:
        """Stores `data`, the tensor's bytes. The copier's thread calls this."""
        if self._folder is None:
            self._host_pieces = [_host_buffer(piece).copy_(piece) for piece in data.split(_PIECE_BYTES)]
            return
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        for piece in data.split(_PIECE_BYTES):
            self._file.write(_on_host(piece).numpy().data)
        self._file.flush()

    def fetch(self) -> None:
        """Starts to copy the tensor back to its device, unless that copy is under way."""
        if self._fetching is None:
            tensor = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._fetching = tensor, self._copier.submit(self._read, tensor)

    def take(self) -> Tensor:
        """Returns the tensor on its device, once it has arrived. The stored bytes stay, for another backward."""
        self.fetch()
        assert self._fetching is not None
        tensor, copy = self._fetching
        self._fetching = None
        copy.result()
        return tensor

    def _read(self, data: Tensor) -> None:
        pieces = data.split(_PIECE_BYTES)
        if self._file is None:
            for piece, stored in zip(pieces, self._host_pieces, strict=True):
                piece.copy_(stored)
            return
        self._file.seek(0)
        for piece in pieces:
            buffer = piece if piece.is_cpu else _host_buffer(piece)
            if self._file.readinto(buffer.numpy().data) != len(buffer):  # type: ignore[attr-defined]
                raise OSError(f"A checkpoint in {self._folder} was cut short. Check that disk.")
            piece.copy_(buffer)


def _host_buffer(like: Tensor) -> Tensor:
    """Returns an empty host tensor of the same size, which is pinned if `like` is on an accelerator."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=not like.is_cpu)


def _on_host(piece: Tensor) -> Tensor:
    return piece if piece.is_cpu else _host_buffer(piece).copy_(piece)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # The disk was full, which `Offload.finish` reports.
        file.close()
