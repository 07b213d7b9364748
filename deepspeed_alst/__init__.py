"""This package trains Hugging Face models on long sequences exactly, set up by a section of a DeepSpeed config."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deepspeed_alst import compat, zigzag
    from deepspeed_alst.batch.loader import wrap_loader
    from deepspeed_alst.integrations.accelerator import prepare_accelerator
    from deepspeed_alst.integrations.trainer import SequenceParallelMixin, Trainer
    from deepspeed_alst.loss.reduce import reduce_loss
    from deepspeed_alst.runtime.generate import generate
    from deepspeed_alst.runtime.guard import guard_steps
    from deepspeed_alst.runtime.logprobs import token_logprobs, token_losses
    from deepspeed_alst.runtime.prepare import initialize, prepare
    from deepspeed_alst.tiling.functions import tiled_compute, tiled_loss, tiled_mlp

__version__ = "0.1.0"
__all__ = [
    "SequenceParallelMixin",
    "Trainer",
    "compat",
    "generate",
    "guard_steps",
    "initialize",
    "prepare",
    "prepare_accelerator",
    "reduce_loss",
    "tiled_compute",
    "tiled_loss",
    "tiled_mlp",
    "token_logprobs",
    "token_losses",
    "wrap_loader",
    "zigzag",
]

# A name is imported on first use, since DeepSpeed takes seconds to import and the Trainer needs an optional package.
_MODULE_OF = {
    "SequenceParallelMixin": "integrations.trainer",
    "Trainer": "integrations.trainer",
    "generate": "runtime.generate",
    "guard_steps": "runtime.guard",
    "initialize": "runtime.prepare",
    "prepare": "runtime.prepare",
    "prepare_accelerator": "integrations.accelerator",
    "reduce_loss": "loss.reduce",
    "tiled_compute": "tiling.functions",
    "tiled_loss": "tiling.functions",
    "tiled_mlp": "tiling.functions",
    "token_logprobs": "runtime.logprobs",
    "token_losses": "runtime.logprobs",
    "wrap_loader": "batch.loader",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name in __all__:  # The other exported names are submodules.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
