"""Moving checkpoints to host memory or disk in the background, and fetching them ahead of backward."""

import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import IO, Any

import torch
from torch import Tensor

from deepspeed_alst.activations.plan import Place

# Pinned allocations round up to a power of two, so tensors are stored in pieces of that size.
_PIECE = 1 << 26
_MOST_IN_FLIGHT = 3  # one layer's input, attention output and log-sum-exp


class Copier:
    """The thread and the stream that copy for one model. They last, as each new stream gets its own cached memory."""

    def __init__(self) -> None:
        self._lanes: dict[torch.device, tuple[ThreadPoolExecutor, torch.Stream | None]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Copier":
        return Copier()

    def submit(self, copy: Callable[[Tensor], None], tensor: Tensor) -> "Future[None]":
        """Run `copy` on the tensor's bytes in the background, after the work that the device has queued so far."""
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        worker, stream = self._lane(data.device)
        ready = None if stream is None else torch.accelerator.current_stream(data.device).record_event()

        def task() -> None:
            with stream or nullcontext():
                if stream is not None:
                    stream.wait_event(ready)  # type: ignore[arg-type]
                copy(data)

        return worker.submit(task)

    def _lane(self, device: torch.device) -> tuple[ThreadPoolExecutor, torch.Stream | None]:
        if device not in self._lanes:
            # A new thread starts on device 0, and would open a context there.
            on_device = None if device.type == "cpu" else lambda: torch.accelerator.set_device_index(device)
            stream = None if device.type == "cpu" else torch.Stream(device)
            self._lanes[device] = ThreadPoolExecutor(1, "activation-offload", on_device), stream
        return self._lanes[device]


class Offload:
    """The checkpoints of one forward pass. `folder` is for those that go to disk."""

    def __init__(self, folder: str | None, copier: Copier) -> None:
        self.folder, self.submit = folder, copier.submit
        self._writes: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def store(self, tensor: Tensor, place: Place) -> "OffloadedTensor":
        self.drain(_MOST_IN_FLIGHT - 1)
        stored = OffloadedTensor(tensor, self, self.folder if place is Place.DISK else None)
        self._writes.append(self.submit(stored.write, tensor))
        return stored

    def finish(self) -> None:
        """Wait for the writes. A failure is raised only here, where all ranks can learn of it together."""
        self.drain(0)
        if self._error is not None:
            raise OSError(
                f"activation_offload could not store a checkpoint in {self.folder or 'host memory'}: {self._error}. "
                "Free some space, offload to a larger disk, or train on shorter sequences."
            ) from self._error

    def drain(self, leave: int) -> None:
        """Wait until at most `leave` writes are under way."""
        while len(self._writes) > leave:
            error = self._writes.popleft().exception()
            self._error = self._error or (error and error.with_traceback(None))


class OffloadedTensor:
    """One stored tensor. Its file has no name, so the system frees it when this object or the process ends."""

    def __init__(self, tensor: Tensor, offload: Offload, folder: str | None) -> None:
        self._folder = folder
        self._offload, self._shape, self._dtype, self._device = offload, tensor.shape, tensor.dtype, tensor.device
        self._pieces: list[Tensor] = []
        self._file: IO[bytes] | None = None
        self._coming: tuple[Tensor, Future[None]] | None = None

    def write(self, data: Tensor) -> None:
        if self._folder is None:
            self._pieces = [self._host(piece).copy_(piece) for piece in data.split(_PIECE)]
            return
        self._file = file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, _close, file)
        for piece in data.split(_PIECE):
            file.write((piece if piece.is_cpu else self._host(piece).copy_(piece)).numpy().data)
        file.flush()

    def fetch(self) -> None:
        if self._coming is None:
            tensor = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._coming = tensor, self._offload.submit(self._read, tensor)

    def take(self) -> Tensor:
        self.fetch()
        assert self._coming is not None
        (tensor, done), self._coming = self._coming, None
        done.result()
        return tensor

    def _read(self, data: Tensor) -> None:
        for piece, source in zip(data.split(_PIECE), self._sources(data), strict=True):
            piece.copy_(source)

    def _sources(self, data: Tensor) -> Iterator[Tensor]:
        if self._file is None:
            yield from self._pieces
            return
        self._file.seek(0)
        for piece in data.split(_PIECE):
            host = piece if piece.is_cpu else self._host(piece)
            if self._file.readinto(host.numpy().data) != len(host):  # type: ignore[attr-defined]
                raise OSError(f"A checkpoint in {self._folder} was cut short. Check that disk.")
            yield host

    @staticmethod
    def _host(like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=not like.is_cpu)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # The disk was full, which `finish` reports.
        file.close()
