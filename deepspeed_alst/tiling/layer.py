"""Implements the runner that checkpoints a decoder layer in tiles, whatever calls it makes that need other tokens.

A decoder layer is token-wise code between a few exchange points, such as attention or a mixer. The runner takes every
tile up to the next point, lets the point work on the whole sequence, and goes on. Norms, projections, rotary
embedding, residuals and the MLP therefore never exist at full length. `layer_forward.py` and `layer_backward.py` hold
the two directions, and this file ties them to autograd and to the plan.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.plan import IN_FORWARD
from deepspeed_alst.activations.stored import StoredLayer
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.graph import graph_without_weights
from deepspeed_alst.tiling.layer_backward import LayerBackward
from deepspeed_alst.tiling.layer_forward import LayerForward, LayerProgram
from deepspeed_alst.tiling.rerun import RngState
from deepspeed_alst.trees import tensors_in, token_dim
from deepspeed_alst.upstream.deepspeed import gathered_in_backward


class LayerRunner(TiledCall):
    """A `LayerRunner` is one differentiable call of a decoder layer on this rank's shard, `[1, shard, hidden]`.

    `make_program(keeps_graph)` says how to run the layer under the present plan. `stored` holds the layer's input and
    its points' outputs until backward, or drops them. ZeRO sees one call and one gradient for each weight whatever the
    plan is, so its collectives do not depend on the plan.
    """

    stored: StoredLayer

    def __init__(
        self, layer: nn.Module, make_program: Callable[[bool], LayerProgram], stored: StoredLayer, rng: RngState
    ) -> None:
        program = make_program(stored.keep.everything)
        super().__init__(program.function, [layer], program.tiles, program.tiles[-1].stop, token_dim, rng=rng)
        self.stored = stored
        self._make_program = make_program
        self._program = program
        self._graph: tuple[list[Tensor], list[Tensor]] | None = None  # These are its leaves and its results.
        self._kept_counts: list[int] = []  # Each point has kept so many tensors.

    def drop_graph(self) -> None:
        """Frees the autograd graph, if the layer has kept one. Backward will recompute it."""
        self._graph = None

    def retile(self) -> None:
        """Has backward use the tiles of the present plan. They would draw other random numbers than forward did."""
        self._program = self._make_program(False)
        self.function = self._program.function
        self.tiles = self._program.tiles

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._program.keeps_graph:
            self._forward_with_graph(inputs)
            return []
        keep = self.differentiable and self.stored.keep.attention_from == IN_FORWARD
        return self._flatten(LayerForward(self, self._program, inputs).run(keep))

    def rerun(self, target: int) -> Tensor:
        """Computes the layer's first result again, as the input that the backward of the later layer `target` lacks."""
        saved = self.stored.read(target)
        inputs, kept = saved[: len(self.dims)], saved[len(self.dims) :]
        with torch.no_grad(), gathered_in_backward(self.modules[0]), self.module_state.restored():
            forward = LayerForward(self, self._program, inputs)
            if kept:
                forward.run_from_kept(self._by_point(kept))
            else:
                keep = target <= self.stored.keep.attention_from
                self.stored.kept_by_rerun = self._flatten(forward.run(keep))
        return self.results.take()[0]

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        if self._graph is not None:
            leaves, results = self._graph
            self._graph = None  # A second backward recomputes it.
            sums.add(self.tiles[0], leaves, results, grads, fresh=True)
            return
        forward = LayerForward(self, self._program, inputs)
        backward = LayerBackward(forward, grads, sums, prefetch=self.stored.fetch_earlier)
        if kept:
            forward.restore_outputs(self._by_point(kept), backward.order)
            kept.clear()  # Each output is freed as soon as its point has its gradient.
        else:
            forward.recompute_outputs(backward.order)
        backward.run()

    def _forward_with_graph(self, inputs: Sequence[Tensor]) -> None:
        (tile,) = self.tiles
        leaves = self.leaves(inputs, tile, with_grad=True)
        with graph_without_weights(self.modules):
            result = self.run(0, leaves, None)  # A layer that runs whole needs no `exchange`.
        self.results.add(tile, result)
        self._graph = leaves, tensors_in(result)

    def _flatten(self, kept_by_point: list[list[Tensor]]) -> list[Tensor]:
        self._kept_counts = [len(kept) for kept in kept_by_point]
        return list(itertools.chain.from_iterable(kept_by_point))

    def _by_point(self, kept: list[Tensor]) -> list[list[Tensor]]:
        tensors = iter(kept)
        return [list(itertools.islice(tensors, count)) for count in self._kept_counts]
