"""Holds the table of attention back ends, and the choice of which one runs each kind of block on a card."""

import logging
import re
import warnings
from dataclasses import dataclass
from types import ModuleType

import torch

from deepspeed_alst.kernels.base import Block, Capability, Kernel, Problem
from deepspeed_alst.kernels.cpu import CpuKernel
from deepspeed_alst.kernels.cudnn import CudnnKernel
from deepspeed_alst.kernels.efficient import EfficientKernel
from deepspeed_alst.kernels.flash_packages import Flash2Kernel, Flash3Kernel, Flash4Kernel, PackageKernel
from deepspeed_alst.kernels.flex import FlexKernel
from deepspeed_alst.kernels.math import GpuMathKernel, MathKernel
from deepspeed_alst.kernels.torch_flash import TorchFlashKernel
from deepspeed_alst.kernels.trial import try_out
from deepspeed_alst.parallel.indices import binary_pieces, pieces

# The back ends are listed fastest first, and "auto" takes the first that can run a layer.
BACKENDS: tuple[type[Kernel], ...] = (
    Flash3Kernel,
    Flash4Kernel,
    CudnnKernel,
    Flash2Kernel,
    TorchFlashKernel,
    EfficientKernel,
    FlexKernel,
    CpuKernel,
    MathKernel,
)
# "auto" tries these back ends only on these major compute capabilities, unless the model was loaded with one.
_AUTO_ONLY_ON = {Flash3Kernel: (9,), Flash4Kernel: (9, 10), CudnnKernel: (9, 10)}
_OUT_OF_MEMORY = re.compile("out of memory|OUT_OF_MEMORY|ALLOC_FAILED")
_SHORTEST_SIDE = 4096  # No side of a cuDNN block is shorter, which keeps its blocks to about twenty shapes.
# This many heads times tokens make four waves of 128 queries on each of about 132 multiprocessors.
_ROWS_TO_FILL_A_CARD = 65536
logger = logging.getLogger("deepspeed_alst")


@dataclass(frozen=True)
class Kernels:
    """These are the back ends of one kind of attention layer.

    `long` is cuDNN, which compiles for each new shape. So it takes only blocks of one document, without a window, whose
    sides are powers of two. Both sides must reach `min_side`, and the longer one `min_long_side`. `general` takes every
    other block.
    """

    general: Kernel
    long: Kernel | None = None
    min_long_side: int = _SHORTEST_SIDE
    min_side: int = _SHORTEST_SIDE

    def __str__(self) -> str:
        if self.long is None or self.long is self.general:
            return self.general.name
        return f"{self.long.name} for long documents, and {self.general.name} for short ones and windows"

    @property
    def limit(self) -> int:
        """Returns the most queries or keys that a block may have, whichever kernel takes it."""
        if self.long is None:
            return self.general.limit
        return min(self.general.limit, self.long.limit)

    def cut(self, span: range, limit: int) -> list[range]:
        """Cuts a span of tokens into the sides of blocks, in powers of two if `long` can then take them."""
        if self.long is None or len(span) < self.min_long_side:
            return pieces(span, limit)
        return binary_pieces(span, limit, self.min_side)

    def for_block(self, block: Block) -> Kernel:
        """Returns the kernel that computes `block`."""
        if self.long is None or block.left is not None or block.edges:
            return self.general
        sides_fit = all(side >= self.min_side and side.bit_count() == 1 for side in block.shape)
        if sides_fit and max(block.shape) >= self.min_long_side:
            return self.long
        return self.general


class KernelChoice:
    """A `KernelChoice` picks the kernels for each kind of attention layer of one model, and remembers them.

    `backend` is the config's `attention_backend`. `loaded` is the `attn_implementation` that the model was loaded with.
    `hub` maps the name of each hub kernel to its module.
    """

    def __init__(self, backend: str = "auto", loaded: str | None = None, hub: dict[str, ModuleType] | None = None):
        self._backend = backend
        self._loaded = loaded
        self._kernels = _all_kernels(hub or {})
        self._chosen: dict[Problem, Kernels] = {}

    def __call__(self, problem: Problem, heads: int, device: torch.device) -> Kernels:
        """Returns the kernels for a layer that attends `heads` query heads in each call."""
        if problem not in self._chosen:
            self._chosen[problem] = self._choose(problem, device)
            self.log_choice(problem, self._chosen[problem])
        chosen = self._chosen[problem]
        min_long_side = _SHORTEST_SIDE
        if chosen.long is not chosen.general:  # `general` is faster on a block that would not fill the card.
            min_long_side = max(_ROWS_TO_FILL_A_CARD // heads, _SHORTEST_SIDE)
        return Kernels(chosen.general, chosen.long, min_long_side=min_long_side, min_side=_SHORTEST_SIDE)

    def capability(self, device: torch.device) -> Capability:
        """Returns None for a CPU, and (0, 0), which no fused kernel runs on, for an accelerator that is not CUDA's."""
        if device.type == "cpu":
            return None
        if device.type == "cuda":
            return torch.cuda.get_device_capability(device)
        return (0, 0)

    def check_named(self, device: torch.device) -> None:
        """Raises `ValueError` if the config names a back end that cannot run on this device, whatever the model."""
        if self._backend == "auto":
            return
        kernel = self._named_kernel()
        reason = kernel.device_refusal(self.capability(device)) or self.import_failure(kernel)
        if reason:
            raise self._named_backend_error(reason)

    def import_failure(self, kernel: Kernel) -> str | None:
        """Imports the kernel's package. Returns the reason if that fails, and otherwise None."""
        try:
            kernel.load()
        except Exception as error:  # A wheel built for another torch fails in many ways.
            return f"it cannot be imported ({_first_line(error)})"
        return None

    def trial_failure(
        self, kernel: Kernel, problem: Problem, device: torch.device, plain_blocks_only: bool = False
    ) -> str | None:
        """Runs a CUDA kernel's trial. Returns the reason if it fails, and otherwise None."""
        if kernel.capabilities is None:
            return None
        try:
            try_out(kernel, problem, device, plain_blocks_only)
        except Exception as error:  # Packages signal an unsupported card, dtype or width in many ways.
            if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
                raise  # Running out of memory says nothing about the kernel.
            return f"it failed its trial ({_first_line(error)})"
        return None

    def log_choice(self, problem: Problem, kernels: Kernels) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            logger.info("Attention on %s runs on %s.", problem, kernels)

    def _choose(self, problem: Problem, device: torch.device) -> Kernels:
        if self._backend == "auto":
            kernels = self._choose_fastest(problem, device)
        else:
            kernels = self._choose_named(problem, device)
        if _is_math_on_a_gpu(kernels.general, problem):
            return Kernels(GpuMathKernel(), kernels.long)
        return kernels

    def _choose_named(self, problem: Problem, device: torch.device) -> Kernels:
        kernel = self._named_kernel()
        reason = kernel.refusal(problem) or self.import_failure(kernel) or self.trial_failure(kernel, problem, device)
        if reason:
            raise self._named_backend_error(f"for {problem}, {reason}")
        return Kernels(general=kernel, long=kernel if isinstance(kernel, CudnnKernel) else None)

    def _choose_fastest(self, problem: Problem, device: torch.device) -> Kernels:
        long = None
        reasons: dict[str, str] = {}  # why each faster kernel was passed over
        unexpected: list[str] = []  # the names of the faster kernels that the user would expect to run
        for kernel in self._candidates(problem.capability):
            is_cudnn = isinstance(kernel, CudnnKernel)
            if refusal := kernel.refusal(problem) or self.import_failure(kernel):
                reasons[kernel.name] = refusal
                if kernel.name == self._loaded and problem.capability is not None:
                    unexpected.append(kernel.name)
            elif failure := self.trial_failure(kernel, problem, device, plain_blocks_only=is_cudnn):
                reasons[kernel.name] = failure
                unexpected.append(kernel.name)
            elif is_cudnn:
                long = kernel
            else:
                kernels = Kernels(general=kernel, long=long)
                _warn_of_fallback(problem, kernels, reasons, unexpected)
                return kernels
        raise AssertionError("The last back end, `math`, refuses nothing.")

    def _candidates(self, capability: Capability) -> list[Kernel]:
        """Returns the kernels that "auto" tries on this kind of device, fastest first."""
        major = None if capability is None else capability[0]
        candidates = []
        for kernel in self._kernels:
            only_on = _AUTO_ONLY_ON.get(type(kernel))
            if only_on is None or major in only_on or kernel.name == self._loaded:
                candidates.append(kernel)
        return candidates

    def _named_kernel(self) -> Kernel:
        for kernel in self._kernels:
            if kernel.name == self._backend:
                return kernel
        raise self._named_backend_error(
            "it is no flash attention kernel with a backward pass, or there is no CUDA device"
        )

    def _named_backend_error(self, reason: str) -> ValueError:
        return ValueError(
            f'sequence_parallel.attention_backend is "{self._backend}", which cannot serve: {reason}. '
            'Use "auto", or name another back end.'
        )


def _all_kernels(hub: dict[str, ModuleType]) -> list[Kernel]:
    """Returns a kernel for each back end, fastest first. A hub kernel precedes the package of its generation."""
    kernels: list[Kernel] = []
    for backend in BACKENDS:
        if issubclass(backend, PackageKernel):
            for name, module in hub.items():
                if backend.interface.is_provided_by(module):
                    kernels.append(backend(name, module))
        kernels.append(backend())
    return kernels


def _is_math_on_a_gpu(kernel: Kernel, problem: Problem) -> bool:
    return isinstance(kernel, MathKernel) and problem.capability is not None


def _warn_of_fallback(problem: Problem, kernels: Kernels, reasons: dict[str, str], unexpected: list[str]) -> None:
    """Warns if no fused kernel runs on a GPU, or else about each kernel that was passed over unexpectedly."""
    if _is_math_on_a_gpu(kernels.general, problem):
        listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        warnings.warn(f"No fused attention kernel fits {problem}, so it is exact but slow. {listed}.", stacklevel=2)
        return
    for name in unexpected:
        warnings.warn(
            f"{name} does not run attention on {problem}: {reasons[name]}. It runs on {kernels}. "
            "Set sequence_parallel.attention_backend to choose.",
            stacklevel=2,
        )


def _first_line(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else repr(error)
