"""Running a model's own mixers on a shard: in tiles where we know their kernels, and else on the gathered sequence."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from deepspeed_alst.activations.plan import Tiling
from deepspeed_alst.attention.sharded import AttentionCall, ShardedSequence
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.mixers import intercept_recurrences, sharded_mixers
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.state import Findings, ModelState
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.recurrence.base import Advance, Recurrence
from deepspeed_alst.recurrence.gathered import run_gathered
from deepspeed_alst.recurrence.spans import Spans
from deepspeed_alst.recurrence.tuning import tune_kernels
from deepspeed_alst.tiling.mixer import TiledMixer
from deepspeed_alst.tiling.trace import MixerTrace, few_tokens, trace_mixer
from deepspeed_alst.trees import tensors_in, token_dim
from deepspeed_alst.zero.hooks import without_zero_hooks

Forward = Callable[..., Any]


class MixerRunner:
    """What all mixers share for one batch."""

    def __init__(self, layout: Layout, findings: Findings, state: ModelState, tiling: Tiling) -> None:
        self._layout, self._findings, self._state, self.keeps_products = layout, findings, state, tiling.keeps_products
        self.sharded = findings.get(
            ("sharded mixers", state.gathers_mixers),
            lambda: sharded_mixers(findings.parts.layers, state.gathers_mixers),
        )

    @functools.cached_property
    def _spans(self) -> Spans:
        return Spans(self._layout.topology, self._layout.boundaries)

    def run(
        self, mixer: nn.Module, forward: Forward, tile: int, keeps_graphs: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        """This rank's part of `forward` on each whole document alone. Differentiable and collective."""
        if self.sharded[mixer]:
            few = few_tokens((args, kwargs), self._layout.shard_length)
            return self.tiled(mixer, forward, few, tile, keeps_graphs)(args, kwargs)

        def attend(call: AttentionCall) -> Tensor:  # It may attend too, and then has one whole document.
            return ShardedSequence(Topology(), [0, call.q.shape[1]], self._state.kernels).attend(call)

        with without_zero_hooks([mixer]), intercept_attention(self._findings.parts.configs, AttentionRoute(attend)):
            return run_gathered(forward, self._layout, args, kwargs)

    def tiled(self, mixer: nn.Module, forward: Forward, few: Any, tile: int, keeps_graphs: bool = False) -> TiledMixer:
        """For a call like `few`, which has the arguments and keyword arguments of a few tokens."""
        run, tensors = functools.partial(self._on_tile, mixer, forward), tensors_in(few)

        def trace() -> MixerTrace:
            with without_zero_hooks([mixer]):
                return trace_mixer(mixer, lambda advance: run(self._tuning(advance), *few), tensors[0].device)

        circumstances = autocast_dtype(tensors[0].device), *((part.requires_grad, part.dtype) for part in tensors)
        found = self._findings.get((mixer, *circumstances), trace)
        return TiledMixer(run, mixer, found, self._spans, tile, token_dim, self.keeps_products, keeps_graphs)

    def on_few_tokens(self, mixer: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Runs the mixer on this rank alone, for a trace of its layer."""

        def advance(recurrence: Recurrence) -> Tensor:
            return recurrence.over_documents([recurrence.tokens[0].shape[1]], None)[0]

        return self._on_tile(mixer, forward, self._tuning(advance), args, kwargs)

    def _tuning(self, advance: Advance) -> Advance:
        """A trace is the first call of a model's scans, and must not be the one that they are tuned for."""

        def tuned_first(recurrence: Recurrence) -> Tensor:
            tune_kernels(recurrence, self._state.tuned_scans)
            return advance(recurrence)

        return tuned_first

    def _on_tile(self, mixer: nn.Module, forward: Forward, advance: Advance, args: Any, kwargs: Any) -> Any:
        with intercept_recurrences(mixer, advance), unrecorded():
            return forward(*args, **kwargs)
