"""Routes one model's attention calls to us, through transformers' attention and mask interfaces."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

from deepspeed_alst.attention.call import Attend, AttentionCall, MaskSpec
from deepspeed_alst.batch.documents import BOUNDARY_KEYS
from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.kernels.base import SoftmaxOptions
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.intercept.masks import overlay_error, read_mask
from deepspeed_alst.trees import Opaque
from deepspeed_alst.upstream.patching import temporary_attribute
from deepspeed_alst.upstream.transformers import with_attention

_NAME = "deepspeed_alst"
_ROUTE = "deepspeed_alst_route"
# Models pass these on to attention, which has no use for them.
_UNUSED = ("position_ids", "labels", "shift_labels", "num_items_in_batch", "mm_token_type_ids", *BOUNDARY_KEYS)
_READ_BY_ATTENTION = inspect.signature(sdpa_attention_forward).parameters


@dataclass(frozen=True)
class AttentionRoute:
    """Says where a model's calls of attention and of the mask interface go.

    Attributes:
        attend: Computes attention.
        positions: The shard's position ids, against which the model's mask is checked.
        errors: If given, it collects a fault that only some ranks might see, to be raised on all of them later.
        observe: Is shown `(module, args, kwargs)` of each call of attention, as the model made it.
        make_mask: Gets the arguments of the mask interface, in place of our own mask function.
    """

    attend: Attend
    positions: Tensor | None = None
    errors: list[Exception] | None = None
    observe: Callable[[nn.Module, Any, Any], None] | None = None
    make_mask: Callable[..., Any] | None = None


@contextmanager
def intercept_attention(configs: Iterable[PreTrainedConfig], route: AttentionRoute) -> Iterator[None]:
    """Inside the block, modules with these configs take `route`.

    The route is stored on the config, because every attention module reads its config but not all pass keywords on.
    """
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(with_attention(config, _NAME))
            stack.enter_context(temporary_attribute(config, _ROUTE, route))
        yield


def is_intercepted(config: PreTrainedConfig) -> bool:
    return _ROUTE in vars(config)


def choose_kernels(backend: str, loaded: str | None) -> KernelChoice:
    """Returns the kernel choice for the config's `attention_backend` and the model's `attn_implementation`."""
    hub = {}
    for name in (backend, loaded):
        if name and "/" in name and torch.cuda.is_available():
            (_, varlen_function, *_), _ = lazy_import_flash_attention(name)
            if varlen_function:
                hub[name] = sys.modules[varlen_function.__module__]
    return KernelChoice(backend, loaded, hub)


def read_attention_call(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> AttentionCall:
    """Reads the arguments of transformers' attention interface, whose tensors are `[1, heads, tokens, dim]`."""
    unknown = [name for name, option in options.items() if _may_change_attention(name, option)]
    if isinstance(attention_mask, Tensor) and attention_mask.numel() == 0:
        attention_mask = None  # It was made from a placeholder for an indexer's picks.
    if not isinstance(attention_mask, MaskSpec | None):
        unknown.append("a mask of its own")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if not is_causal:
        unknown.append("is_causal=False")
    if unknown:
        raise ValueError(f"{type(module).__name__} calls attention with {', '.join(unknown)}, which cannot be sharded.")
    dtype = autocast_dtype(query.device) or value.dtype
    q, k, v = (tensor.squeeze(0).to(dtype) for tensor in (query, key, value))
    if scaling is None:
        scaling = q.shape[2] ** -0.5
    sinks = None if s_aux is None else s_aux[:]
    return AttentionCall(q, k, v, sinks, SoftmaxOptions(scaling, softcap, dropout), attention_mask or MaskSpec())


def _may_change_attention(name: str, option: Any) -> bool:
    if not isinstance(option, Tensor) or name in _UNUSED:
        return False
    # An opaque tensor is a column of the user's batch, which the model only passes along.
    return not isinstance(option, Opaque) or name in _READ_BY_ATTENTION


def _attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    route = getattr(module.config, _ROUTE)
    call = read_attention_call(module, *args, **kwargs)
    if route.observe:
        route.observe(module, args, kwargs)
    return route.attend(call).transpose(0, 1).contiguous()[None], None


def _mask(**options: Any) -> MaskSpec | None:
    route = getattr(options["config"], _ROUTE)
    if route.make_mask:
        return route.make_mask(**options)
    mask = read_mask(**options)
    error = overlay_error(mask, options, route.positions)
    if error is not None:
        if route.errors is None:
            raise error
        route.errors.append(error)
    return mask


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
