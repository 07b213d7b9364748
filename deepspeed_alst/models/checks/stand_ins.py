"""What stands in for weights, attention, recurrence and random numbers during the token-wise check."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.attention.sharded import AttentionCall
from deepspeed_alst.devices import autocast
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.mixers import has_known_kernels, intercept_recurrences
from deepspeed_alst.models.intercept.positions import global_positions
from deepspeed_alst.models.structure.parts import Parts, indexes_tokens, mixers_of
from deepspeed_alst.recurrence.base import Recurrence
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import TorchDispatchMode, aten, state_restored, with_weights
from deepspeed_alst.upstream.triton import skip_triton_launches

_PATTERN = 1_000_003  # random numbers, which larger weights repeat


class WithoutRandomness(TorchDispatchMode):
    """Dropout keeps everything and noise is constant, as a token would draw other numbers in another run."""

    saw_half_precision = drew_random = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is aten.native_dropout.default:
            self.drew_random = True
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.saw_half_precision |= result.is_floating_point() and result.itemsize < 4 and "mm" in operator.name()
            if torch.Tag.nondeterministic_seeded in operator.tags:
                self.drew_random = True
                result.fill_(1 if "bernoulli" in operator.name() else 0.5)
        return result


def attend_token_wise(call: AttentionCall) -> Tensor:
    """Each token's own value, scaled so that its query and key count too."""
    k, v = (part.repeat_interleave(len(call.q) // len(part), 0) for part in (call.k, call.v))
    return v * (call.q.tanh() + k.sin()).sum(2, keepdim=True).div(k.shape[2] ** 0.5).cos()


@contextmanager
def token_wise_stand_ins(parts: Parts, last_position: int, inside_mixers: bool) -> Iterator[None]:
    """For the code that a real pass shows whole documents or true positions: mixers, or only their recurrences."""
    with ExitStack() as stack:
        stack.enter_context(global_positions(parts, last_position))
        for layer in parts.layers:
            for module in indexes_tokens(layer):
                stack.enter_context(patch_attribute(module, "attn_temperature_tuning", False))
            for mixer in mixers_of(layer):
                is_open = inside_mixers and has_known_kernels(mixer)
                forward = _with_token_wise_recurrences(parts, mixer) if is_open else _token_by_token(mixer.forward)
                stack.enter_context(patch_attribute(mixer, "forward", forward))
        yield


def _with_token_wise_recurrences(parts: Parts, mixer: nn.Module) -> Callable[..., Any]:
    forward, name, seen = mixer.forward, type(mixer).__name__, list[None]()

    def advance(recurrence: Recurrence) -> Tensor:
        seen.append(None)
        values = recurrence.tokens[recurrence.values]
        scale = sum(part.tanh().reshape(*part.shape[:2], -1).mean(2) for part in recurrence.tokens)
        return values * torch.as_tensor(scale).cos().to(values.dtype).view(1, -1, *[1] * (values.ndim - 2))

    def attend(call: AttentionCall) -> Tensor:
        raise ValueError(f"{name} calls attention too")

    def run(*args: Any, **kwargs: Any) -> Any:
        with intercept_recurrences(mixer, advance), intercept_attention(parts.configs, AttentionRoute(attend)):
            result = forward(*args, **kwargs)
        if not seen:
            raise ValueError(f"{name} calls none of transformers' convolutions and scans")
        return result

    return run


def _token_by_token(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Passes a mixer's input through, shaped like its result. What is inside it sees whole documents."""
    shapes: list[int] = []

    def passed_through(*args: Any, **kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        if not shapes:
            precision = autocast(hidden.device, torch.bfloat16 if hidden.is_cuda else None)  # for kernels
            # Only the form of the result matters, and a launch would tune the scans for these few tokens.
            with torch.no_grad(), precision, skip_triton_launches(lambda tensors: None):
                result = forward(*args, **kwargs)
            shapes.append(len(result) if isinstance(result, tuple) else 0)
        out = hidden.tanh()
        return (out, *[None] * (shapes[0] - 1)) if shapes[0] else out

    return passed_through


@contextmanager
def stand_in_weights(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """All are views of one tensor, as large as the largest matrix. Modules and random state are restored after."""
    largest = max(math.prod(whole_shape(param)[-2:]) for param in model.parameters())
    pattern = torch.randn(min(largest, _PATTERN), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    noise = pattern.mul_(whole_shape(next(model.get_input_embeddings().parameters()))[-1] ** -0.5).to(device, dtype)
    noise = noise.repeat(-(-largest // len(noise)))

    def stand_in(name: str, shape: Any) -> Tensor:
        values = noise[: math.prod(shape[-2:])].view(shape[-2:]).expand(shape)
        # As views they would share a version counter, which some adapters advance.
        return values + 1 if len(shape) < 2 and "bias" not in name else values.data

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        for module in model.modules():
            stack.enter_context(state_restored(module))
            plain = (item for item in module.named_parameters(recurse=False) if is_plain(item[1]))
            stack.enter_context(with_weights(module, {n: stand_in(n, whole_shape(param)) for n, param in plain}))
        yield


def is_plain(param: Tensor) -> bool:
    """Quantized weights stay as they are."""
    return type(param) is nn.Parameter and param.is_floating_point() and param.itemsize > 1
