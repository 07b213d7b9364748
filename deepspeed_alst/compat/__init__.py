"""Provides the API of `deepspeed.runtime.sequence_parallel.ulysses_sp` on this package. See docs/migration.md."""

from deepspeed_alst.compat.attention import UlyssesSPAttentionHF
from deepspeed_alst.compat.batches import UlyssesSPDataLoaderAdapter, UlyssesSPFwdLossBwdWithLogits
from deepspeed_alst.compat.tiling import (
    AutogradComputeMLP,
    SequenceTiledCompute,
    TiledFusedLogitsLoss,
    TiledLoss,
    TiledMLP,
    sequence_tiled_compute,
)

__all__ = [
    "AutogradComputeMLP",
    "SequenceTiledCompute",
    "TiledFusedLogitsLoss",
    "TiledLoss",
    "TiledMLP",
    "UlyssesSPAttentionHF",
    "UlyssesSPDataLoaderAdapter",
    "UlyssesSPFwdLossBwdWithLogits",
    "sequence_tiled_compute",
]
