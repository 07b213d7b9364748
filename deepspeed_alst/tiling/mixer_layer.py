"""Checkpointing a decoder layer that has a mixer, in tiles.

The layer's tiles run up to the mixer, the mixer runs on the shard, and the tiles run again with its output as one more
input. That output is kept, dropped and offloaded as attention's is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.activations.plan import FORWARD
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.layer import TiledLayer
from deepspeed_alst.tiling.mixer import TiledMixer
from deepspeed_alst.tiling.tiles import Results, Tile
from deepspeed_alst.trees import at, tensors_in, with_tensors
from deepspeed_alst.upstream.patching import patch_attribute


class _ReachedMixer(Exception):
    pass


class MixerLayer(TiledCall):
    """Takes the arguments of the class after it among its bases. The layer calls `mixer` once, before any attention.

    `trains` says which of the mixer's inputs need a gradient.
    """

    def __init__(self, mixer: TiledMixer, trains: Sequence[bool], *args: Any) -> None:
        super().__init__(*args)
        self._mixer, self._trains, self._stores = mixer, trains, 0

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        keeps = self.differentiable and self.stored.keep.attention_from == FORWARD
        mixed = self._mixed(inputs)
        kept = super().forward([*inputs, mixed[0]])
        return [*mixed, *kept] if keeps else []

    def forward_again(self, inputs: Sequence[Tensor], kept: list[Tensor], target: int) -> None:
        mixed = kept[: self._stores] or self._mixed(inputs)
        super().forward_again([*inputs, mixed[0]], kept[self._stores :], target)
        if not kept and target <= self.stored.keep.attention_from:
            self.stored_layer.attention = [*mixed, *self.stored_layer.attention]

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        out, *states = kept[: self._stores] or self._mixed(inputs)
        del kept[: self._stores]
        with sums.one_more(out, self._mixer.results.dims[0]) as found:
            super().backward([*inputs, out], kept, grads, sums)
        del out
        mixer, mixer_inputs = self._mixer, self._mixer_inputs(inputs)
        inner = sums.nested(mixer_inputs, mixer.dims, mixer.whole)
        if not self.whole:  # A single tile's gradient is autograd's own, which the residual's may share.
            mixer.write_over(found[0], mixer_inputs[0], inner)
        mixer.backward(mixer_inputs, states, found, inner)
        del mixer_inputs, found, states
        input_grads = inner.take_inputs()
        for index, tile in enumerate(self.tiles):
            leaves = self.leaves(inputs, tile, True)
            parts = zip(tensors_in(self._up_to_mixer(index, leaves)), input_grads, mixer.dims, strict=True)
            live = [(part, grad[at(dim, tile)]) for part, grad, dim in parts if grad is not None]
            sums.add(tile, leaves, [part for part, _ in live], [grad for _, grad in live], fresh=False)

    def leaves(self, inputs: Sequence[Tensor], tile: Tile, with_grad: bool) -> list[Tensor]:
        own, dims = super().leaves(inputs[: len(self.dims)], tile, with_grad), self._mixer.results.dims
        return own + [out.detach()[at(dims[0], tile)].requires_grad_(with_grad) for out in inputs[len(own) :]]

    def run(self, index: int, leaves: Sequence[Tensor], *first: Any) -> Any:
        *own, out = leaves
        outs = [out]

        def known(*args: Any, **kwargs: Any) -> Any:
            if not outs:
                raise self._irregular_mixer()
            return with_tensors(self._mixer.results.structure, [outs.pop().clone()])

        return self._with_mixer(known, index, own, *first)

    @torch.no_grad()
    def _mixed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The mixer's output, and what its backward needs."""
        mixer, mixer_inputs = self._mixer, self._mixer_inputs(inputs)
        mixer.results = mixer.results.emptied()
        kept = mixer.forward(mixer_inputs)
        self._stores = 1 + len(kept)
        return [*mixer.results.take(), *kept]

    @torch.no_grad()
    def _mixer_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        joined = Results(self.length, self.locate, "cat", self.whole)
        for index, tile in enumerate(self.tiles):
            joined.add(tile, self._up_to_mixer(index, self.leaves(inputs, tile, False)))
        wholes = joined.take()
        if not self._stores:
            self._mixer.bind(with_tensors(joined.structure, wholes), self._trains, self.differentiable, self.rng.fork())
        return wholes

    def _up_to_mixer(self, index: int, leaves: Sequence[Tensor]) -> Any:
        def stop(*args: Any, **kwargs: Any) -> Any:
            raise _ReachedMixer(args, kwargs)

        try:
            self._with_mixer(stop, index, leaves, *self._before_attention())
        except _ReachedMixer as reached:
            return reached.args
        raise self._irregular_mixer()

    def _before_attention(self) -> list[Any]:
        return []

    def _with_mixer(self, forward: Callable[..., Any], index: int, leaves: Sequence[Tensor], *first: Any) -> Any:
        with patch_attribute(self._mixer.modules[0], "forward", forward):
            return super().run(index, leaves, *first)

    def _irregular_mixer(self) -> ValueError:
        names = (type(module).__name__ for module in (self.modules[0], self._mixer.modules[0]))
        return ValueError("{} does not call {} alike for all tokens, so it cannot run in tiles.".format(*names))


class MixerAndAttentionLayer(MixerLayer, TiledLayer):
    """Both side by side, as in Falcon-H1."""

    def _before_attention(self) -> list[Any]:
        def refuse(call: Any) -> Tensor:
            raise self._irregular_mixer()

        return [refuse]
