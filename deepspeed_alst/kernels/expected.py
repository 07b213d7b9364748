"""Predicts which back ends a GPU would run, so that the planner needs no such GPU."""

import importlib.util

import torch

from deepspeed_alst.kernels.base import Capability, Kernel, Problem
from deepspeed_alst.kernels.flash_packages import Flash2Kernel, Flash3Kernel, Flash4Kernel, PackageKernel
from deepspeed_alst.kernels.table import KernelChoice, Kernels


class ExpectedKernels(KernelChoice):
    """Picks kernels as a card of this `capability` would, if every kernel passed its trial.

    A FlashAttention package counts as present if it is installed here, or if it is the named back end.
    """

    def __init__(self, backend: str, capability: Capability) -> None:
        is_hub_kernel = "/" in backend
        super().__init__(_generation_of(backend) if is_hub_kernel else backend)
        self._capability = capability

    def capability(self, device: torch.device) -> Capability:
        return self._capability

    def import_failure(self, kernel: Kernel) -> str | None:
        if not isinstance(kernel, PackageKernel) or kernel.name == self._backend:
            return None
        return None if _is_installed(kernel.interface.module_name) else "it is not installed"

    def trial_failure(
        self, kernel: Kernel, problem: Problem, device: torch.device, plain_blocks_only: bool = False
    ) -> None:
        return None

    def log_choice(self, problem: Problem, kernels: Kernels) -> None:
        return None


def _generation_of(hub_kernel: str) -> str:
    """Returns the back end that a hub kernel's name suggests, as in "kernels-community/flash-attn3@main"."""
    repository = hub_kernel.partition("@")[0]
    if repository.endswith("3"):
        return Flash3Kernel.name
    if repository.endswith("4"):
        return Flash4Kernel.name
    return Flash2Kernel.name


def _is_installed(module_name: str) -> bool:
    try:
        return importlib.util.find_spec(module_name) is not None
    except ImportError:  # `find_spec` imports the parent packages, and one of them is missing.
        return False
