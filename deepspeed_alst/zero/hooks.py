"""Runs a module many times under ZeRO while ZeRO sees one call.

ZeRO-3 gathers weights in module hooks. If those hooks ran for each tile, replicas with different lengths would disagree
on the number of collectives and hang.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from deepspeed.runtime.zero import register_external_parameter
from torch import Tensor, nn

from deepspeed_alst.upstream.deepspeed import (
    gradient_held,
    has_zero_hooks,
    is_zero_hook,
    raise_prefetch_bucket,
    whole_shape,
)
from deepspeed_alst.upstream.patching import UpstreamError, intercept, patch_attribute
from deepspeed_alst.upstream.torch import copy_hooks, take_backward_hooks, with_hooks


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Returns the modules' parameters. A parameter that several modules share is listed once."""
    return list({id(param): param for module in modules for param in module.parameters()}.values())


def _submodules(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yields the modules and all their descendants."""
    for module in modules:
        yield from module.modules()


def _gather_with(carrier: nn.Module, modules: Sequence[nn.Module]) -> None:
    """Makes ZeRO-3 hold all weights of `modules` during `carrier`'s forward and backward."""
    if not has_zero_hooks(carrier):
        return
    carrier_ids = {id(param) for param in carrier.parameters(recurse=False)}
    for param in parameters_of(modules):
        if id(param) not in carrier_ids:
            register_external_parameter(carrier, param)
    for submodule in _submodules(modules):
        for reduce in take_backward_hooks(submodule, is_zero_hook):
            _ReduceOnArrival(submodule, reduce).register()


def patch_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replaces the module's forward inside the block. ZeRO-3 gathers all its descendants' weights for that forward."""
    _gather_with(module, [module])
    return patch_attribute(module, "forward", forward)


def call_gathered(modules: Sequence[nn.Module], function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)`. ZeRO-3 gathers the weights of `modules` once for the call, and once for its backward.

    ZeRO-3 provides weights only around a module's `forward`. So the function runs in place of the `forward` of one
    module, the carrier.
    """
    carrier = next(filter(has_zero_hooks, _submodules(modules)), None)
    if carrier is None:
        return function(*args)
    _gather_with(carrier, modules)
    with ExitStack() as stack:

        def forward(*args: Any) -> Any:
            stack.close()  # This restores the carrier's own forward, which the function may call.
            with without_zero_hooks(modules):
                return function(*args)

        stack.enter_context(intercept(carrier, "forward", forward))
        return carrier(*args)


def prefetch_at_least(engine: Any, count: int) -> None:
    """Makes ZeRO-3 prefetch at least `count` weights, unless the config turns prefetching off.

    ZeRO-3 prefetches one bucket at each call of a module. A whole layer is one call here, so with a smaller bucket the
    GPU would wait while the rest of the layer is gathered. `stage3_max_live_parameters` still bounds what is held.
    """
    if not engine.zero_optimization_partition_weights():
        return
    if not has_zero_hooks(engine.module):
        raise UpstreamError("ZeRO-3's hooks cannot be told from others, so they would run once for each tile.")
    raise_prefetch_bucket(engine, count)


def weight_count(module: nn.Module) -> int:
    """Returns the number of entries in a module's parameters, also while ZeRO-3 has partitioned them."""
    return sum(math.prod(whole_shape(param)) for param in module.parameters())


@contextmanager
def without_zero_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Suspends ZeRO-3's hooks on `modules` and their descendants. Other hooks stay."""
    with ExitStack() as stack:
        for submodule in _submodules(modules):
            if has_zero_hooks(submodule):
                stack.enter_context(with_hooks(submodule, copy_hooks(submodule, without=is_zero_hook)))
        yield


def with_only_deepspeed_hooks(module: nn.Module) -> AbstractContextManager[None]:
    """Suspends the hooks that anyone but DeepSpeed has put on the module itself."""

    def is_foreign(hook: Any) -> bool:
        return callable(hook) and not (getattr(hook, "__module__", None) or "").startswith("deepspeed.")

    return with_hooks(module, copy_hooks(module, without=is_foreign))


@contextmanager
def gradients_held(params: Iterable[Tensor]) -> Iterator[None]:
    """Keeps ZeRO from reducing these gradients inside the block, in case a tile runs a backward pass of its own."""
    with ExitStack() as stack:
        for param in params:
            stack.enter_context(gradient_held(param))
        yield


class _ReduceOnArrival:
    """Calls a leaf module's ZeRO-3 hook once the gradients of all the leaf's weights have arrived.

    ZeRO-3 reduces the gradients of a "leaf" (by default, an MoE block) in a backward hook of the module. That hook
    would fire for each tile, when the tiles' sums have not reached the weights yet, and so would reduce zeros.
    """

    def __init__(self, leaf: nn.Module, reduce: Callable[..., None]) -> None:
        self._leaf = leaf
        self._reduce = reduce
        # An indexer of sparse attention gets no gradient, even where it is not frozen.
        named = [(name, param) for name, param in leaf.named_parameters() if "indexer" not in name.split(".")]
        self._params = [param for _, param in named if param.requires_grad]
        self._arrived: set[int] = set()

    def register(self) -> None:
        for param in self._params:
            param.register_post_accumulate_grad_hook(self._arrive)

    def _arrive(self, param: Tensor) -> None:
        self._arrived.add(id(param))
        if len(self._arrived) == len(self._params):
            self._arrived.clear()
            self._reduce(self._leaf, None, None)
