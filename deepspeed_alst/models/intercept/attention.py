"""Routing one model's attention calls to us, through transformers' attention and mask interfaces."""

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

from deepspeed_alst.attention.sharded import Attend, AttentionCall, MaskSpec
from deepspeed_alst.batch.documents import BOUNDARY_KEYS
from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.kernels.base import SoftmaxOptions
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.intercept.masks import overlay_error, read_mask
from deepspeed_alst.trees import Opaque
from deepspeed_alst.upstream.patching import temporary_attribute
from deepspeed_alst.upstream.transformers import with_attention

_NAME, _ROUTE = "deepspeed_alst", "deepspeed_alst_route"
# Models pass these on to attention, which has no use for them.
_UNUSED = ("position_ids", "labels", "shift_labels", "num_items_in_batch", "mm_token_type_ids", *BOUNDARY_KEYS)
_READ_BY_ATTENTION = inspect.signature(sdpa_attention_forward).parameters


@dataclass(frozen=True)
class AttentionRoute:
    """Where a model's attention goes. A mask is checked against `positions`.

    A fault that only some ranks might see is added to `errors` if that is given, to be raised together later.
    `observe(module, args, kwargs)` is shown each call as the model made it. `make_mask` gets the arguments of
    the mask interface in place of our own.
    """

    attend: Attend
    positions: Tensor | None = None
    errors: list[Exception] | None = None
    observe: Callable[[nn.Module, Any, Any], None] | None = None
    make_mask: Callable[..., Any] | None = None


@contextmanager
def intercept_attention(configs: Iterable[PreTrainedConfig], route: AttentionRoute) -> Iterator[None]:
    """Inside the block, modules with these configs take `route`. All read their config; not all pass keywords on."""
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(with_attention(config, _NAME))
            stack.enter_context(temporary_attribute(config, _ROUTE, route))
        yield


def is_intercepted(config: PreTrainedConfig) -> bool:
    return _ROUTE in vars(config)


def choose_kernels(backend: str, loaded: str | None) -> KernelChoice:
    """For the config's `attention_backend`, and the attention implementation that the model was loaded with."""
    hub = {}
    for name in (backend, loaded) if torch.cuda.is_available() else ():
        if name and "/" in name and (function := lazy_import_flash_attention(name)[0][1]):
            hub[name] = sys.modules[function.__module__]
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
    """The arguments of transformers' attention interface, for `[1, heads, tokens, dim]` tensors."""
    tensors = {name: option for name, option in options.items() if isinstance(option, Tensor) and name not in _UNUSED}
    unknown = [name for name, option in tensors.items() if not isinstance(option, Opaque) or name in _READ_BY_ATTENTION]
    if not isinstance(attention_mask, MaskSpec | None):
        unknown.append("a mask of its own")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        unknown.append("is_causal=False")
    if unknown:
        raise ValueError(f"{type(module).__name__} calls attention with {', '.join(unknown)}, which cannot be sharded.")
    dtype = autocast_dtype(query.device) or value.dtype
    q, k, v = (part.squeeze(0).to(dtype) for part in (query, key, value))
    softmax = SoftmaxOptions(q.shape[2] ** -0.5 if scaling is None else scaling, softcap, dropout)
    return AttentionCall(q, k, v, None if s_aux is None else s_aux[:], softmax, attention_mask or MaskSpec())


def _attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    route, call = getattr(module.config, _ROUTE), read_attention_call(module, *args, **kwargs)
    if route.observe:
        route.observe(module, args, kwargs)
    return route.attend(call).transpose(0, 1).contiguous()[None], None


def _mask(**options: Any) -> MaskSpec | None:
    route = getattr(options["config"], _ROUTE)
    if route.make_mask:
        return route.make_mask(**options)
    mask = read_mask(**options)
    if error := overlay_error(mask, options, route.positions):
        if route.errors is None:
            raise error
        route.errors.append(error)
    return mask


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
