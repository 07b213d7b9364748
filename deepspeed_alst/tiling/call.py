"""Runs a token-wise function tile by tile, keeps only its inputs, and reruns it in backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.stored import Stored
from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.tiling.gradients import GradientSums, in_order
from deepspeed_alst.tiling.rerun import ModuleState, RngState
from deepspeed_alst.tiling.tiles import FindTokenDim, JoinedResults, Tile, cut
from deepspeed_alst.trees import at, tensors_in, with_tensors, without_tensors
from deepspeed_alst.upstream.deepspeed import is_partitioned
from deepspeed_alst.upstream.torch import only_backward_holds
from deepspeed_alst.zero.hooks import gradients_held, parameters_of, without_zero_hooks


class TiledCall:
    """A `TiledCall` is one differentiable call of a token-wise `function`, whose weights are in `modules`.

    It equals `function(*args)`.

    An argument in which `find_token_dim` finds `length` tokens is cut into `tiles`, and any other is passed whole.
    The results are joined by `reduction`. The tiles draw their random numbers from `rng`, by default a new one.

    Autograd holds this object for as long as the loss lives, so it must hold no activations itself. Subclasses
    override `forward` and `backward`.
    """

    rng: RngState

    def __init__(
        self,
        function: Callable[..., Any],
        modules: Sequence[nn.Module],
        tiles: Sequence[Tile],
        length: int,
        find_token_dim: FindTokenDim,
        reduction: str = "cat",
        rng: RngState | None = None,
    ) -> None:
        self.function = function
        self.modules = modules
        self.tiles = tiles
        self.length = length
        self.results = JoinedResults(length, find_token_dim, reduction)
        self.stored = Stored()
        self.saves_inputs = True
        self.weights_without_gradient: set[nn.Parameter] = set()  # Any other weight gets one, if only of zeros.
        self._find_token_dim = find_token_dim
        self._given_rng = rng

    @property
    def has_one_tile(self) -> bool:
        """Tells whether one tile has all tokens, so that its gradients need no summing."""
        return len(self.tiles) == 1 and isinstance(self.tiles[0], slice)

    def __call__(self, *args: Any) -> Any:
        inputs = tensors_in(args)
        self.bind(args, [tensor.requires_grad for tensor in inputs], torch.is_grad_enabled())
        trained = [param for param in parameters_of(self.modules) if param.requires_grad]
        self.weights = [param for param in trained if param not in self.weights_without_gradient]
        self.module_state = ModuleState(self.modules)
        # Without declared modules the function may still use weights, so backward must run to find them.
        anchor = torch.empty(0, requires_grad=not self.modules)
        with self.stored.saving():
            outputs = _Checkpoint.apply(self, anchor, *inputs, *in_order(self.weights))
        return with_tensors(self.results.structure, outputs)

    def bind(self, args: Any, needs_grad: Sequence[bool], differentiable: bool) -> None:
        """Notes the form of the arguments. After this, `forward` and `backward` can be called without autograd."""
        inputs = tensors_in(args)
        self.arguments = without_tensors(args)
        self.dims = [self._find_token_dim(tensor, self.length) for tensor in inputs]
        self.needs_grad = needs_grad
        self.differentiable = differentiable
        self.rng = self._given_rng or RngState(inputs[0].device)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Fills `results`, and returns the tensors that backward needs besides the inputs."""
        for index, tile in enumerate(self.tiles):
            self.results.add(tile, self.run(index, self.leaves(inputs, tile, with_grad=False)))
        return []

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        """Adds the gradients of all tiles to `sums`. `kept` came from `forward`, and `grads` belong to the results."""
        for index, tile in enumerate(self.tiles):
            leaves = self.leaves(inputs, tile, with_grad=True)
            results = tensors_in(self.run(index, leaves))
            sums.add(tile, leaves, results, self.results.gradients(tile, grads), fresh=True)
            del results  # The next tile must not run while this one's tensors are alive.

    def leaves(self, inputs: Sequence[Tensor], tile: Tile, with_grad: bool) -> list[Tensor]:
        """Returns the tile's part of each input, as a leaf of a graph of its own."""
        return [
            tensor.detach()[at(dim, tile)].requires_grad_(with_grad and needs_grad)
            for tensor, dim, needs_grad in zip(inputs, self.dims, self.needs_grad, strict=True)
        ]

    def run(self, index: int, leaves: Sequence[Tensor], *leading_args: Any) -> Any:
        """Calls the function on the tile `index`, which draws the same random numbers in every run."""
        with self.rng.tile(index):
            # Some modules write into their input, which backward needs as it was.
            args = with_tensors(self.arguments, [leaves[0].clone(), *leaves[1:]])
            return self.function(*leading_args, *args)

    def gradients(self, saved: list[Tensor], grads: Sequence[Tensor], may_overwrite: bool) -> list[Tensor | None]:
        """Returns the gradients of the inputs and the weights. With `may_overwrite`, `grads[0]` may be written over.

        The list `saved` is emptied, so that each of its tensors is freed as soon as backward is done with it.
        """
        inputs, kept = saved[: len(self.dims)], saved[len(self.dims) :]
        saved.clear()
        sums = GradientSums(inputs, self.dims, self.weights, self.has_one_tile)
        if may_overwrite:
            self.reuse_gradient(grads[0], inputs[0], sums)
        with torch.enable_grad(), self.module_state.restored(), gradients_held(self.weights):
            self.backward(inputs, kept, grads, sums)
        input_grads, weight_grads, undeclared = sums.take()
        return [*input_grads, *self._deliver(weight_grads, undeclared)]

    def reuse_gradient(self, result_grad: Tensor, first_input: Tensor, sums: GradientSums) -> None:
        """Has the first input's gradient take the memory of the first result's, if the two are laid out alike."""
        if self.has_one_tile or not self.needs_grad[0] or not isinstance(self.tiles[0], slice):
            return
        same_layout = (result_grad.shape, result_grad.dtype) == (first_input.shape, first_input.dtype)
        same_token_dim = self.dims[0] is not None and self.results.dims[0] == self.dims[0]
        if same_layout and same_token_dim and result_grad.is_contiguous():
            sums.reuse_for_first_input(result_grad)

    def _deliver(self, grads: list[Tensor], undeclared: list[Tensor]) -> list[Tensor]:
        """Gives undeclared weights their gradients directly, and returns the others, which go through autograd."""
        if any(map(is_partitioned, undeclared)):
            raise ValueError("Under ZeRO-3, name every module that the tiled function uses: pass modules=[...].")
        if undeclared:
            torch.autograd.backward(undeclared, grads[len(self.weights) :])
        return grads[: len(self.weights)]


class TiledSum(TiledCall):
    """A `TiledSum` is a tiled call whose result is one scalar, such as a loss.

    Its gradients are known up to a factor as soon as a tile has run. So forward computes them, and backward only
    scales them and recomputes nothing.
    """

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # In fp16, a gradient computed without the loss scale could overflow at every step.
        uses_fp16 = torch.float16 in (inputs[0].dtype, autocast_dtype(inputs[0].device))
        if uses_fp16 or not self.differentiable:
            return super().forward(inputs)
        sums = GradientSums(inputs, self.dims, self.weights, self.has_one_tile)
        with torch.enable_grad(), gradients_held(self.weights):
            for index, tile in enumerate(self.tiles):
                leaves = self.leaves(inputs, tile, with_grad=True)
                total = self.run(index, leaves)
                self.results.add(tile, total)
                sums.add(tile, leaves, [total], [torch.ones_like(total)], fresh=True)
        input_grads, weight_grads, self._undeclared = sums.take()
        self.saves_inputs = False
        return [*input_grads, *weight_grads]  # type: ignore[list-item]

    def gradients(self, saved: list[Tensor], grads: Sequence[Tensor], may_overwrite: bool) -> list[Tensor | None]:
        if self.saves_inputs:
            return super().gradients(saved, grads, may_overwrite)
        factor, input_count = grads[0], len(self.dims)
        input_grads = [None if grad is None else _scaled(grad, factor, grad.dtype) for grad in saved[:input_count]]
        weights = [*self.weights, *self._undeclared]
        weight_grads = [
            _scaled(grad, factor, weight.dtype) for grad, weight in zip(saved[input_count:], weights, strict=True)
        ]
        return [*input_grads, *self._deliver(weight_grads, self._undeclared)]


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `grad * factor` as `dtype`, without rounding the factor first and without a whole fp32 copy."""
    flat = grad.flatten()
    result = torch.empty_like(flat, dtype=dtype)
    # A CPU casts through temporary tensors, and a GPU inside the kernel.
    for part in cut(flat.numel(), 1 << 20 if grad.is_cpu else 1 << 30):
        torch.mul(flat[part], factor.reshape(1), out=result[part])
    return result.view(grad.shape)


class _Checkpoint(torch.autograd.Function):
    """A `_Checkpoint` is the one autograd node of a tiled call.

    Its tensors are the call's inputs, and then its weights.
    """

    @staticmethod
    def forward(ctx: Any, tiled: TiledCall, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(tiled.dims)]
        with without_zero_hooks(tiled.modules):
            kept = tiled.forward(inputs)
        ctx.tiled = tiled
        if tiled.differentiable:
            tiled.stored.save(ctx, inputs if tiled.saves_inputs else (), kept)
        return tuple(tiled.results.take())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        may_overwrite = only_backward_holds(grads)
        if torch.is_grad_enabled():
            raise RuntimeError("Tiled functions have no second derivative. Call backward without create_graph.")
        return None, None, *ctx.tiled.gradients(ctx.tiled.stored.take(), grads, may_overwrite)
