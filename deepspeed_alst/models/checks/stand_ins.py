"""What stands in for weights, attention, recurrence and random numbers during the token-wise check."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.attention.sharded import AttentionCall
from deepspeed_alst.models.intercept.positions import global_positions
from deepspeed_alst.models.points import find_sites
from deepspeed_alst.models.structure.parts import Parts
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.torch import TorchDispatchMode, aten, state_restored, with_weights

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
            for site in find_sites(layer, parts):
                stack.enter_context(site.made_token_wise(inside_mixers))
        yield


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
