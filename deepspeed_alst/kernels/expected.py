"""The choice of back ends on a card that need not be at hand."""

import importlib.util

import torch

from deepspeed_alst.kernels.base import Capability, Kernel, Problem
from deepspeed_alst.kernels.flash import PackageKernel
from deepspeed_alst.kernels.table import KernelChoice, Kernels


class ExpectedKernels(KernelChoice):
    """Picks kernels as a card of this `capability` would, if every kernel passed its trial.

    A flash-attention package counts as present if it is installed here, or is the named back end.
    """

    def __init__(self, backend: str, capability: Capability) -> None:
        if "/" in backend:  # A hub kernel is one of the flash-attention generations.
            generation = next((number for number in "34" if backend.partition("@")[0].endswith(number)), "2")
            backend = f"flash_attention_{generation}"
        super().__init__(backend)
        self._capability = capability

    def capability(self, device: torch.device) -> Capability:
        return self._capability

    def load(self, kernel: Kernel) -> str | None:
        if isinstance(kernel, PackageKernel) and kernel.name != self._backend and not _installed(kernel.module_name):
            return "it is not installed"
        return None

    def trial(self, kernel: Kernel, problem: Problem, device: torch.device, plain_blocks_only: bool) -> None:
        return None

    def announce(self, problem: Problem, kernels: Kernels) -> None:
        return None


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of a parent package
        return False
