"""Computes the gradient of a stack of experts once for all tiles, and not once for each.

Each expert sees few of a shard's tokens. So the two factors of its gradient, which are its inputs and its outputs'
gradients, are far smaller than the gradient itself. Keeping them saves the fp32 sum and each tile's own gradient. The
one GEMM at the end adds in fp32 too, so it rounds only once.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.upstream.torch import grouped_mm, grouped_mm_operands

_WORTHWHILE_BYTES = 3  # The factors may take this much for each entry of the weight. Its fp32 sum would take 4.


class ExpertProduct(NamedTuple):
    """An `ExpertProduct` is the autograd `node` of a grouped GEMM of `inputs` with the experts in `weight`."""

    node: Any
    weight: Tensor
    is_transposed: bool  # The weight is `[experts, outputs, inputs]`, and not the other way round.
    inputs: Tensor  # These are sorted by expert.
    offsets: Tensor  # where each expert's inputs end

    @property
    def factor_bytes(self) -> int:
        return len(self.inputs) * sum(self.weight.shape[1:]) * self.inputs.itemsize


def keeps_factors(factor_bytes: float, weight_entries: int) -> bool:
    """Tells whether factors that take so many bytes for the whole shard are kept in place of an fp32 sum."""
    return factor_bytes <= _WORTHWHILE_BYTES * weight_entries


def expert_products(nodes: Sequence[Any]) -> list[ExpertProduct]:
    """Returns the grouped GEMMs among a graph's `nodes` whose weight is a leaf that nothing else in the graph uses."""
    uses = Counter(following for node in nodes for following, _ in node.next_functions)
    products = []
    for node in nodes:
        operands = grouped_mm_operands(node)
        if operands is None:
            continue
        inputs, offsets, weight_nodes = operands
        if hasattr(weight_nodes[-1], "variable") and all(uses[weight_node] == 1 for weight_node in weight_nodes):
            is_transposed = len(weight_nodes) > 1
            products.append(ExpertProduct(node, weight_nodes[-1].variable, is_transposed, inputs, offsets))
    return products


class Factors:
    """`Factors` collect what the gradient of one stack of experts is made from."""

    def __init__(self, is_transposed: bool) -> None:
        self._is_transposed = is_transposed
        self._inputs: list[Tensor] = []
        self._output_grads: list[Tensor] = []
        self._offsets: list[Tensor] = []

    def collect(self, product: ExpertProduct) -> Any:
        """Has backward leave this product's factors here, until the returned handle is removed."""
        inputs, offsets = product.inputs.detach(), product.offsets

        def keep(grads: Sequence[Tensor | None]) -> None:
            if grads[0] is not None:
                self._inputs.append(inputs)
                self._output_grads.append(grads[0])
                self._offsets.append(offsets)

        return product.node.register_prehook(keep)

    def take(self) -> Tensor | None:
        """Returns the weight's gradient, if any tile has added to it, and frees the factors."""
        if not self._inputs:
            return None
        experts = torch.cat(list(_expert_of_each_row(self._inputs, self._offsets)))
        order = experts.argsort(stable=True)
        inputs, output_grads = _take_sorted(self._inputs, order), _take_sorted(self._output_grads, order)
        offsets = torch.stack(self._offsets).sum(0, dtype=torch.int32)
        if self._is_transposed:
            return grouped_mm(output_grads.T, inputs, offsets)
        return grouped_mm(inputs.T, output_grads, offsets)


def _expert_of_each_row(all_inputs: Sequence[Tensor], all_offsets: Sequence[Tensor]) -> Iterable[Tensor]:
    for inputs, offsets in zip(all_inputs, all_offsets, strict=True):
        rows = torch.arange(len(inputs), dtype=offsets.dtype, device=offsets.device)
        yield torch.searchsorted(offsets, rows, right=True)


def _take_sorted(parts: list[Tensor], order: Tensor) -> Tensor:
    joined = torch.cat(parts)
    parts.clear()
    return joined[order]
