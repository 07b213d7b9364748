"""The one tiling mechanism: run a token-wise function tile by tile, keep only its inputs, and rerun it in backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.stored import Stored, StoredLayer
from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.products import skip_forward
from deepspeed_alst.tiling.rerun import ModuleState, RngState
from deepspeed_alst.tiling.tiles import Locate, Results, Tile, cut
from deepspeed_alst.trees import at, tensors_in, with_tensors, without_tensors
from deepspeed_alst.upstream.deepspeed import gathered_in_backward, is_partitioned
from deepspeed_alst.upstream.torch import only_backward_holds
from deepspeed_alst.zero.hooks import gradients_held, parameters_of, without_zero_hooks


class TiledCall:
    """Equals `function(*args)` for a token-wise function whose weights are in `modules`. It serves one call.

    Tensors that `locate` finds `length` tokens in are cut into `tiles`, and the results are joined by `reduction`.
    Backward needs no result of the modules in `ends`. Autograd holds it as long as the loss, so it must not hold
    activations.
    """

    saves_inputs = True
    rebuilt_as: Callable[..., "TiledCall"]  # for a decoder layer: makes a call like this one under the present plan

    def __init__(
        self,
        function: Callable[..., Any],
        modules: Sequence[nn.Module],
        tiles: Sequence[Tile],
        length: int,
        locate: Locate,
        reduction: str = "cat",
        ends: Sequence[nn.Linear] = (),
    ) -> None:
        self.function, self.modules, self.tiles, self.length, self.locate = function, modules, tiles, length, locate
        self.whole = len(tiles) == 1 and isinstance(tiles[0], slice)
        self.results, self.stored, self._ends = Results(length, locate, reduction, self.whole), Stored(), ends
        self.successor: TiledCall | None = None

    def __call__(self, *args: Any) -> Any:
        inputs = tensors_in(args)
        self.bind(args, [each.requires_grad for each in inputs], torch.is_grad_enabled(), RngState(inputs[0].device))
        self.weights = [param for param in parameters_of(self.modules) if param.requires_grad]
        self._module_state = ModuleState(self.modules)
        # Without declared modules, the function may still use weights, which backward finds.
        anchor = torch.empty(0, requires_grad=not self.modules)
        with self.stored.saving():
            outputs = _Checkpoint.apply(self, anchor, *inputs, *in_order(self.weights))
        return with_tensors(self.results.structure, outputs)

    @property
    def stored_layer(self) -> StoredLayer:
        """`stored`, in the code that only a decoder layer reaches."""
        assert isinstance(self.stored, StoredLayer)
        return self.stored

    def hand_over_to(self, successor: "TiledCall") -> None:
        """Lets a call of the same function in other tiles do this one's reruns and backward."""
        successor.arguments, successor.dims, successor.needs_grad = self.arguments, self.dims, self.needs_grad
        successor.differentiable, successor.rng, successor.weights = self.differentiable, self.rng, self.weights
        successor.stored, successor._module_state = self.stored, self._module_state
        successor.results.dims = self.results.dims
        self.successor = successor

    def bind(self, args: Any, needs_grad: Sequence[bool], differentiable: bool, rng: RngState) -> None:
        """After this, another tiled call can run this one's `forward` and `backward` itself."""
        self.arguments, self.dims = without_tensors(args), [self.locate(each, self.length) for each in tensors_in(args)]
        self.needs_grad, self.differentiable, self.rng = needs_grad, differentiable, rng

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Fill `results`. Returns what backward needs besides the inputs."""
        for index, tile in enumerate(self.tiles):
            self.results.add(tile, self.run(index, self.leaves(inputs, tile, False)))
        return []

    def rerun(self, target: int) -> Tensor:
        """The first result again, for the backward of the later layer `target`."""
        if self.successor:
            return self.successor.rerun(target)
        saved, self.results = self.stored_layer.read(target), self.results.emptied()
        with torch.no_grad(), gathered_in_backward(self.modules[0]), self._module_state.restored():
            self.forward_again(saved[: len(self.dims)], saved[len(self.dims) :], target)
        return self.results.take()[0]

    def forward_again(self, inputs: Sequence[Tensor], kept: list[Tensor], target: int) -> None:
        TiledCall.forward(self, inputs)

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        self.stored.fetch_earlier(everything=True)
        for index, tile in enumerate(self.tiles):
            leaves = self.leaves(inputs, tile, True)
            with skip_forward(self._ends):
                results = tensors_in(self.run(index, leaves))
            sums.add(tile, leaves, results, self.results.gradients(tile, grads), fresh=True)
            del results

    def leaves(self, inputs: Sequence[Tensor], tile: Tile, with_grad: bool) -> list[Tensor]:
        return [
            tensor.detach()[at(dim, tile)].requires_grad_(with_grad and needs_grad)
            for tensor, dim, needs_grad in zip(inputs, self.dims, self.needs_grad, strict=True)
        ]

    def run(self, index: int, leaves: Sequence[Tensor], *first: Any) -> Any:
        with self.rng.tile(index):
            # Some modules write into their input, which backward needs as it was.
            return self.function(*first, *with_tensors(self.arguments, [leaves[0].clone(), *leaves[1:]]))

    def gradients(self, saved: list[Tensor], grads: Sequence[Tensor], may_overwrite: bool) -> list[Tensor | None]:
        """Gradients of the inputs and weights. It empties `saved`, so that each part is freed when it is done with."""
        inputs, kept = saved[: len(self.dims)], saved[len(self.dims) :]
        saved.clear()
        sums = GradientSums(inputs, self.dims, self.weights, self.whole)
        if may_overwrite:
            self.write_over(grads[0], inputs[0], sums)
        with torch.enable_grad(), self._module_state.restored(), gradients_held(self.weights):
            self.backward(inputs, kept, grads, sums)
        input_grads, weight_grads, undeclared = sums.take()
        return [*input_grads, *self.hand_over(weight_grads, undeclared)]

    def write_over(self, grad: Tensor, first_input: Tensor, sums: GradientSums) -> None:
        """Have the first input's gradient take the memory of the first result's, if it can."""
        alike = grad.shape == first_input.shape and grad.dtype == first_input.dtype and grad.is_contiguous()
        in_order = isinstance(self.tiles[0], slice) and self.results.dims[0] == self.dims[0] is not None
        if alike and in_order and self.needs_grad[0] and not self.whole:
            sums.write_over(grad)

    def hand_over(self, grads: list[Tensor], undeclared: list[Tensor]) -> list[Tensor]:
        """Give undeclared weights their gradients directly. Returns the others', which go back through autograd."""
        if any(map(is_partitioned, undeclared)):
            raise ValueError("Under ZeRO-3, name every module that the tiled function uses: pass modules=[...].")
        if undeclared:
            torch.autograd.backward(undeclared, grads[len(self.weights) :])
        return grads[: len(self.weights)]


class TiledSum(TiledCall):
    """A sum to one scalar. Its gradient is known up to a factor in forward, so backward recomputes nothing."""

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # In fp16 a gradient computed without the loss scale could overflow at every step.
        self._early = self.differentiable and torch.float16 not in (inputs[0].dtype, autocast_dtype(inputs[0].device))
        if not self._early:
            return super().forward(inputs)
        sums = GradientSums(inputs, self.dims, self.weights, self.whole)
        with torch.enable_grad(), gradients_held(self.weights):
            for index, tile in enumerate(self.tiles):
                leaves = self.leaves(inputs, tile, True)
                total = self.run(index, leaves)
                self.results.add(tile, total)
                sums.add(tile, leaves, [total], [torch.ones_like(total)], fresh=True)
        input_grads, weight_grads, self._undeclared = sums.take()
        self.saves_inputs = False
        return [*input_grads, *weight_grads]  # type: ignore[list-item]

    def gradients(self, saved: list[Tensor], grads: Sequence[Tensor], may_overwrite: bool) -> list[Tensor | None]:
        if not self._early:
            return super().gradients(saved, grads, may_overwrite)
        count = len(self.dims)
        input_grads = [None if grad is None else _scaled(grad, grads[0], grad.dtype) for grad in saved[:count]]
        pairs = zip(saved[count:], [*self.weights, *self._undeclared], strict=True)
        weight_grads = [_scaled(grad, grads[0], weight.dtype) for grad, weight in pairs]
        return [*input_grads, *self.hand_over(weight_grads, self._undeclared)]


def in_order(weights: Sequence[Tensor]) -> list[Tensor]:
    """Views, through which gradients that one node returns reach the weights from the last to the first.

    Autograd would break their tie by what else is in its queue. That may differ between replicas, and ZeRO's order
    must not.
    """
    return [weight.view_as(weight) if weight.numel() else weight for weight in weights]


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad * factor` without rounding the factor to a narrow dtype, and without a whole fp32 copy."""
    flat = grad.flatten()
    result = torch.empty_like(flat, dtype=dtype)
    # A CPU casts through temporary tensors, and a GPU inside the kernel.
    for part in cut(flat.numel(), 1 << 20 if grad.is_cpu else 1 << 30):
        torch.mul(flat[part], factor.reshape(1), out=result[part])
    return result.view(grad.shape)


class _Checkpoint(torch.autograd.Function):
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
        tiled = ctx.tiled.successor or ctx.tiled
        return None, None, *tiled.gradients(tiled.stored.take(), grads, may_overwrite)
