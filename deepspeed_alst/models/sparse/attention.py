"""Intercepts an attention module that reads only picked keys, and turns its code into three calls of a route.

The module's own forward still runs. Its indexer hands it a placeholder without queries, from which it builds an empty
mask, and the real selection stays with the route.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from deepspeed_alst.attention.call import AttentionCall
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.sparse.indexers import Arguments, KeyMaker, indexer_of
from deepspeed_alst.models.state import hooks_except_zero3
from deepspeed_alst.sparse.torch_kernel import Options
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import patch_forward, without_zero_hooks


class KeysCall(NamedTuple):
    """Holds some tokens' keys and values as `rows`, `[1, tokens, KV heads, row]`, and any compressor's arguments."""

    rows: Tensor
    compressor_arguments: Arguments | None


class QueriesCall(NamedTuple):
    """Holds the queries, `[tokens, heads, key dim]`. Beside compressed keys they read a `window` of plain ones."""

    q: Tensor
    sinks: Tensor | None
    options: Options
    window: int | None


class SparseRoute(Protocol):
    """A `SparseRoute` does the work of one call of a sparse attention module, in this order."""

    def select(self, arguments: Arguments) -> None:
        """Is given the indexer's arguments, if the module has an indexer of its own."""

    def gather(self, call: KeysCall) -> Any:
        """Returns the keys of the whole sequence, in the form that `attend` takes."""

    def attend(self, call: QueriesCall, keys: Any) -> Tensor:
        """Returns attention's output, `[tokens, heads, value dim]`."""


class SparseModule:
    """A `SparseModule` describes an attention module with an indexer or a compressor, or with an earlier one's picks.

    If it `absorbs` its latent, it attends to the latent itself, and the matrices that would expand that into every
    head's key and value are applied to the queries and to the output. That is the same function with far fewer bytes.
    """

    def __init__(self, module: Any, configs: Sequence[PreTrainedConfig]) -> None:
        self.module = module
        self._configs = configs
        self._forward = module.forward
        compressor = getattr(module, "compressor", None)
        self.compressor = None if compressor is None else KeyMaker(compressor)
        indexer = getattr(module if compressor is None else compressor, "indexer", None)
        self.indexer = None if indexer is None else indexer_of(indexer, is_in_compressor=compressor is not None)
        self.reuses_selection = self.indexer is None and self.compressor is None
        self.has_latent = hasattr(module, "expand_kv")
        # Dropout would give each token another expansion.
        self.absorbs = self.has_latent and not any(map(_drops_out, module.kv_b_proj.modules()))
        if self.has_latent and not self.absorbs:
            warnings.warn(
                f"The kv_b_proj of {type(module).__name__} has dropout, so every head's keys are gathered and read "
                "in place of one latent. That is exact, but many times slower and larger. Set lora_dropout to 0, or "
                "put no adapter on kv_b_proj.",
                stacklevel=1,
            )

    @property
    def compressor_weights(self) -> list[nn.Parameter]:
        """Returns the weights of any compressor, without those of its indexer."""
        if self.compressor is None:
            return []
        return [weight for name, weight in self.compressor.module.named_parameters() if "indexer." not in name]

    @contextmanager
    def intercept(self, route: SparseRoute) -> Iterator[None]:
        """Inside the block, the module's calls go to `route`."""
        with patch_forward(self.module, functools.partial(self._run, route)):
            yield

    @contextmanager
    def made_token_wise(self) -> Iterator[None]:
        """Inside the block, the module picks and compresses nothing, and calls attention as a dense one would."""
        for maker in (self.indexer, self.compressor):
            if maker is not None and hooks_except_zero3(maker.module):
                raise ValueError(
                    f"{type(maker.module).__name__} has a hook, which would see a placeholder and not its result. "
                    "Remove the hook, or put it on one of that module's children."
                )

        def forward(*args: Any, **kwargs: Any) -> Any:
            with self._without_picking(on_call=lambda arguments: None):
                return self._forward(*args, **self._with_empty_mask(kwargs))

        with ExitStack() as stack:
            stack.enter_context(patch_attribute(self.module, "forward", forward))
            if self.absorbs:
                checked = functools.partial(_expand_if_linear, self.module, self.module.expand_kv)
                stack.enter_context(patch_attribute(self.module, "expand_kv", checked))
            yield

    def _run(self, route: SparseRoute, /, *args: Any, **kwargs: Any) -> Any:
        call = _ModuleCall(self, route)
        if self.compressor is not None:
            call.window = kwargs["attention_mask"]["sliding_attention"].window
        with ExitStack() as stack:
            # Indexers and compressors run a number of times that depends on the data.
            stack.enter_context(without_zero_hooks([self.module]))
            stack.enter_context(intercept_attention(self._configs, AttentionRoute(call.attend)))
            stack.enter_context(self._without_picking(call.take_arguments))
            if self.absorbs:
                expand_basis = functools.partial(call.expand_basis, self.module.expand_kv)
                stack.enter_context(patch_attribute(self.module, "expand_kv", expand_basis))
            return self._forward(*args, **self._with_empty_mask(kwargs))

    @contextmanager
    def _without_picking(self, on_call: Callable[[Arguments], None]) -> Iterator[None]:
        """Inside the block, the compressor or else the indexer only shows its arguments to `on_call`."""
        maker = self.compressor or self.indexer
        if maker is None:
            yield
            return

        def forward(*args: Any, **kwargs: Any) -> Any:
            arguments = maker.read(args, kwargs)
            on_call(arguments)
            if self.compressor is None:
                assert self.indexer is not None
                return self.indexer.as_result(tensors_in(arguments)[0].device)
            hidden = arguments["hidden_states"]
            return hidden.new_empty(1, 1, 0, self.module.head_dim), hidden.new_empty(1, 0, 0, dtype=torch.bool)

        with patch_attribute(maker.module, "forward", forward):
            yield

    def _with_empty_mask(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A module with a compressor appends columns to its window's mask, which must be a tensor for that."""
        if self.compressor is None:
            return kwargs
        empty = torch.empty(1, 1, 0, 0, device=kwargs["hidden_states"].device)
        return kwargs | {"attention_mask": kwargs["attention_mask"] | {"sliding_attention": empty}}


class _ModuleCall:
    """Collects what one call of the module's forward hands over, until it calls attention."""

    def __init__(self, sparse: SparseModule, route: SparseRoute) -> None:
        self._sparse = sparse
        self._route = route
        self._latent: tuple[Tensor, Tensor] | None = None
        self._compressor_arguments: Arguments | None = None
        self.window: int | None = None

    def take_arguments(self, arguments: Arguments) -> None:
        if self._sparse.indexer is not None:
            self._route.select(arguments)
        if self._sparse.compressor is not None:  # Its other arguments are for its indexer.
            self._compressor_arguments = dict.fromkeys(arguments) | {"hidden_states": arguments["hidden_states"]}

    def expand_basis(self, expand: Callable[..., Any], latent: Tensor, rotary: Tensor) -> Any:
        """Keeps the latent, and expands the identity in its place. That gives the matrices, adapters included."""
        self._latent = latent, rotary
        widths = [latent.shape[3], rotary.shape[3]]
        identity = torch.eye(sum(widths), dtype=latent.dtype, device=latent.device)
        return expand(*identity[None, None].split(widths, 3))

    def attend(self, call: AttentionCall) -> Tensor:
        if call.softmax.dropout or call.softmax.softcap:
            raise ValueError(
                f"{type(self._sparse.module).__name__} has dropout or a soft cap on its attention weights, which "
                "sparse attention does not support. Set attention_dropout to 0 in the model's config."
            )
        if self._latent is not None:
            return self._attend_to_latent(call, *self._latent)
        if self._sparse.compressor is not None:  # Its keys are its values.
            rows, value_start = call.k.transpose(0, 1), 0
        else:
            rows, value_start = torch.cat([call.k.transpose(0, 1), call.v.transpose(0, 1)], 2), call.k.shape[2]
        keys = self._route.gather(KeysCall(rows[None], self._compressor_arguments))
        options = Options(call.softmax.scale, value_start, value_dim=call.v.shape[2])
        out = self._route.attend(QueriesCall(call.q.transpose(0, 1), call.sinks, options, self.window), keys)
        return out.transpose(0, 1)

    def _attend_to_latent(self, call: AttentionCall, latent: Tensor, rotary: Tensor) -> Tensor:
        """Attends with one KV head. `call.k` and `call.v` are the expansion's matrices, `[heads, latent, dim]`."""
        rows = torch.cat([latent, rotary], 3).transpose(1, 2).to(call.q.dtype)
        keys = self._route.gather(KeysCall(rows, None))
        options = Options(call.softmax.scale, value_start=0, value_dim=latent.shape[3])
        q = (call.q @ call.k.mT).transpose(0, 1).contiguous()
        out = self._route.attend(QueriesCall(q, call.sinks, options, window=None), keys)
        return out.transpose(0, 1) @ call.v[:, : options.value_dim]


def _drops_out(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0


def _expand_if_linear(module: nn.Module, expand: Callable[..., Any], latent: Tensor, rotary: Tensor) -> Any:
    """Returns the expansion, and raises `ValueError` unless that of a sum is the sum of the expansions."""
    result = expand(latent, rotary)
    for scale in (1, 1024):  # Only large values show a clamp.
        with torch.no_grad():
            others = scale * latent.cos(), scale * rotary.cos()
            of_others, of_sum = expand(*others), expand(latent + others[0], rotary + others[1])
        for first, second, expected in zip(result, of_others, of_sum, strict=True):
            tolerance = 0.05 if expected.itemsize == 2 else 1e-4
            if (first.detach() + second - expected).float().norm() > tolerance * expected.float().norm():
                raise ValueError(
                    f"The kv_b_proj of {type(module).__name__} is not linear, so attention cannot read its latent. "
                    "Remove the bias, hook or adapter that makes it so."
                )
    return result
