"""Lets the CPU pass for a GPU, by putting the stand-ins in tests/kernels/ in place of the CUDA attention kernels."""

import contextlib
import sys
from unittest import mock

import torch

from deepspeed_alst.kernels import cudnn, flex, table
from tests.kernels.flash_stand_ins import PACKAGES
from tests.kernels.reference import band as band
from tests.kernels.torch_stand_ins import TorchOperators, dense_flex

H100 = (9, 0)
A100 = (8, 0)
B200 = (10, 0)


@contextlib.contextmanager
def card(capability=H100, packages=(), any_dtype=False, side=None):
    """Makes the CPU pass for a card of this `capability` inside the block, and yields its `TorchOperators`.

    `packages` names the FlashAttention back ends that are installed. With `any_dtype`, every kernel takes fp32 and fp64
    too. `side` shrinks the blocks, so that short sequences have several: their sides run from `side` to `4 * side`.
    """
    operators = TorchOperators()
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in dir(operators):
            if "attention" in name:
                library.impl(name, getattr(operators, name), "CPU")
        for patch in _patches(capability, any_dtype, side):
            stack.enter_context(patch)
        for name, (module_name, make_module) in PACKAGES.items():
            stack.enter_context(_imported_as(module_name, make_module() if name in packages else None))
        yield operators


def _patches(capability, any_dtype, side):
    yield mock.patch.object(table.KernelChoice, "capability", lambda *_: capability)
    yield mock.patch.object(flex.FlexKernel, "load", lambda self: setattr(self, "_attend", dense_flex))
    yield mock.patch.object(flex.FlexKernel, "limit", 256)
    if any_dtype:
        for backend in table.BACKENDS:
            yield mock.patch.object(backend, "dtypes", None)
    if side:
        yield mock.patch.multiple(table, _SHORTEST_SIDE=side, _ROWS_TO_FILL_A_CARD=0)
        yield mock.patch.object(cudnn, "_SHORTEST_SIDE", side)
        for backend in {*table.BACKENDS, table.GpuMathKernel} - {flex.FlexKernel}:
            yield mock.patch.object(backend, "limit", 4 * side)


@contextlib.contextmanager
def _imported_as(module_name, module):
    """Inside the block, importing `module_name` gives `module`, or fails if that is None.

    `mock.patch.dict` would also forget every module that the block imports.
    """
    was_imported = module_name in sys.modules
    previous = sys.modules.get(module_name)
    sys.modules[module_name] = module
    try:
        yield
    finally:
        if was_imported:
            sys.modules[module_name] = previous
        else:
            del sys.modules[module_name]
