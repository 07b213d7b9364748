"""Backpropagates one tile at a time, and adds up the tiles' gradients."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.tiling.experts import ExpertProduct, Factors, expert_products, keeps_factors
from deepspeed_alst.tiling.tiles import Tile, size_of
from deepspeed_alst.trees import at
from deepspeed_alst.upstream.torch import without_gradient_hooks


class GradientSums:
    """Collects the gradients of a tiled function's inputs, and sums those of its weights in fp32.

    Nothing touches `.grad` until the last tile is done, so ZeRO's hook runs once for each weight and sees the whole
    sum. `dims` holds the token dimension of each input, or None for an input that every tile gets whole. With
    `has_one_tile`, that tile's gradients are used as they are, with no copy.

    A weight that a tile reaches and that is not among `weights` is called undeclared, and is summed too. Large
    stacks of experts have no sum, as `experts.py` computes their gradient at the end.
    """

    def __init__(
        self, inputs: Sequence[Tensor], dims: Sequence[int | None], weights: Sequence[Tensor], has_one_tile: bool
    ) -> None:
        self._inputs = inputs
        self._dims = dims
        self._has_one_tile = has_one_tile
        self._weights = {id(weight): weight for weight in weights}
        self._declared_count = len(weights)
        self._input_sums: dict[int, Tensor] = {}  # The key is the input's index.
        self._weight_sums: dict[int, Tensor] = {}  # The key is the weight's id.
        self._expert_factors: dict[int, Factors] = {}  # So is this one.

    def reuse_for_first_input(self, result_grad: Tensor) -> None:
        """Has the first input's gradient overwrite `result_grad`, tile by tile, as each tile is done with its part."""
        self._input_sums[0] = result_grad

    def nested(self, inputs: Sequence[Tensor], dims: Sequence[int | None], has_one_tile: bool) -> "GradientSums":
        """Returns the sums for a tiled call inside this one, which has its own inputs but adds to the same weights."""
        inner = copy.copy(self)
        inner._inputs = inputs
        inner._dims = dims
        inner._has_one_tile = has_one_tile
        inner._input_sums = {}
        return inner

    @torch.no_grad()
    def add(
        self,
        tile: Tile,
        leaves: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        fresh: bool,
        also: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Backpropagates `grads` from a tile's `outputs` to its `leaves`, which are its parts of the inputs.

        `fresh` says that this is the tile's first backward, which sets its input gradients where a later one adds to
        them. `also` are further leaves, whose gradients are returned and not summed.
        """
        grad_by_id = self._backpropagate(tile, outputs, grads, known_leaves=(*leaves, *also))
        returned = [self._own_copy(grad_by_id.pop(id(leaf), None), leaf) for leaf in also]
        for index, leaf in enumerate(leaves):
            self._add_input_gradient(index, tile, grad_by_id.pop(id(leaf), None), fresh and leaf.requires_grad)
        for weight_id, grad in grad_by_id.items():
            self._add_weight_gradient(weight_id, grad)
        return returned

    def take(self) -> tuple[list[Tensor | None], list[Tensor], list[Tensor]]:
        """Returns the inputs' gradients, the weights' gradients, and the undeclared weights, whose gradients are last.

        An unused weight gets zeros, so that ZeRO's collectives do not depend on the data.
        """
        while self._expert_factors:
            weight_id, factors = self._expert_factors.popitem()
            grad = factors.take()
            if grad is not None:
                earlier = self._weight_sums.get(weight_id)
                self._weight_sums[weight_id] = grad if earlier is None else earlier + grad
        weights = list(self._weights.values())
        grads = []
        for weight in weights:
            grad = self._weight_sums.pop(id(weight), None)
            grads.append(torch.zeros_like(weight) if grad is None else grad)
        return self.take_inputs(), grads, weights[self._declared_count :]

    def take_inputs(self) -> list[Tensor | None]:
        """Returns the inputs' gradients, and lets go of the inputs."""
        grads = [self._input_sums.pop(index, None) for index in range(len(self._inputs))]
        self._inputs = ()
        return grads

    def _backpropagate(
        self, tile: Tile, outputs: Sequence[Tensor], grads: Sequence[Tensor | None], known_leaves: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """Returns the gradient of every leaf behind `outputs`, by the leaf's id."""
        roots, seeds = [], []
        for output, grad in zip(outputs, grads, strict=True):
            if output.requires_grad and grad is not None:
                roots.append(output)
                seeds.append(grad)
        nodes = nodes_behind(roots)
        leaves = [root for root in roots if root.is_leaf] + [
            node.variable for node in nodes if hasattr(node, "variable")
        ]
        reached = list({id(leaf): leaf for leaf in leaves}.values())
        if not reached:
            return {}
        known_ids = {id(leaf) for leaf in known_leaves}
        self._weights.update({id(leaf): leaf for leaf in reached if id(leaf) not in known_ids})
        # An undeclared weight may be reached through a graph built outside the tile, which later tiles need too.
        has_undeclared = len(self._weights) > self._declared_count
        with ExitStack() as stack:
            for product in self._products_with_kept_factors(tile, nodes):
                factors = self._expert_factors.setdefault(id(product.weight), Factors(product.is_transposed))
                stack.enter_context(factors.collect(product))
                reached = [leaf for leaf in reached if leaf is not product.weight]
            stack.enter_context(without_gradient_hooks(self._weights.values()))  # A weight's hooks see the sum, once.
            leaf_grads = torch.autograd.grad(roots, reached, seeds, allow_unused=True, retain_graph=has_undeclared)
        return {id(leaf): grad for leaf, grad in zip(reached, leaf_grads, strict=True) if grad is not None}

    def _products_with_kept_factors(self, tile: Tile, nodes: Sequence[Any]) -> list[ExpertProduct]:
        if self._has_one_tile or not self._dims or self._dims[0] is None:
            return []
        tiles = self._inputs[0].shape[self._dims[0]] / max(size_of(tile), 1)
        return [
            product
            for product in expert_products(nodes)
            if id(product.weight) in self._weights
            and keeps_factors(product.factor_bytes * tiles, product.weight.numel())
        ]

    def _own_copy(self, grad: Tensor | None, leaf: Tensor) -> Tensor:
        """Returns a gradient that stays valid after the tile's input gradients are written."""
        if grad is None:
            return torch.zeros_like(leaf)
        # A residual connection passes on the result's gradient itself, whose memory may be about to be reused.
        reused = self._input_sums.get(0)
        if reused is not None and not self._has_one_tile and grad.untyped_storage() is reused.untyped_storage():
            return grad.clone()
        return grad

    def _add_input_gradient(self, index: int, tile: Tile, grad: Tensor | None, overwrites: bool) -> None:
        dim = self._dims[index]
        if self._has_one_tile and grad is not None:
            earlier = self._input_sums.get(index)
            self._input_sums[index] = grad if earlier is None else earlier + grad
        elif overwrites and dim is not None:
            self._input_sum(index)[at(dim, tile)] = 0 if grad is None else grad
        elif grad is not None:
            self._input_sum(index)[at(dim, tile)].add_(grad)

    def _input_sum(self, index: int) -> Tensor:
        if index not in self._input_sums:
            dtype = self._inputs[index].dtype
            if self._dims[index] is None:  # Every tile adds to all of it.
                dtype = accumulation_dtype(dtype)
            self._input_sums[index] = torch.zeros_like(self._inputs[index], dtype=dtype)
        return self._input_sums[index]

    def _add_weight_gradient(self, weight_id: int, grad: Tensor) -> None:
        if weight_id not in self._weight_sums:
            if not self._has_one_tile:
                grad = grad.to(accumulation_dtype(grad.dtype), copy=True)
            self._weight_sums[weight_id] = grad
        elif self._has_one_tile:  # The first gradient is autograd's own tensor, which something else may share.
            self._weight_sums[weight_id] = self._weight_sums[weight_id] + grad
        else:
            self._weight_sums[weight_id] += grad


def in_order(weights: Sequence[Tensor]) -> list[Tensor]:
    """Returns views of the weights, through which one autograd node's gradients arrive from last to first.

    Without the views, autograd would order them by what else is in its queue. That may differ between replicas, and
    the order in which ZeRO reduces gradients must not.
    """
    return [weight.view_as(weight) if weight.numel() else weight for weight in weights]


def nodes_behind(outputs: Sequence[Tensor]) -> list[Any]:
    """Returns the nodes of the autograd graph that backward from `outputs` would pass."""
    stack: list[Any] = [output.grad_fn for output in outputs]
    seen: dict[Any, None] = {}  # This is an ordered set.
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen[node] = None
            stack += [following for following, _ in node.next_functions]
    return list(seen)
