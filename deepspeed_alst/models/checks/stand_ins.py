"""Holds what stands in for weights, attention, recurrences and random numbers during the token-wise check."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.attention.call import AttentionCall
from deepspeed_alst.models.intercept.positions import global_positions
from deepspeed_alst.models.points import find_sites
from deepspeed_alst.models.structure.parts import Parts, is_unquantized
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.torch import TorchDispatchMode, aten, state_restored, with_weights

_PATTERN_LENGTH = 1_000_003  # A stand-in weight with more entries than this repeats its random numbers.


class WithoutRandomness(TorchDispatchMode):
    """In this mode dropout keeps everything and noise is constant, as a token would draw anew in each run.

    The mode also notes whether any operator `drew_random` numbers, and whether it `saw_half_precision` in a GEMM.
    """

    drew_random = False
    saw_half_precision = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is aten.native_dropout.default:
            self.drew_random = True
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = operator(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        if result.is_floating_point() and result.itemsize < 4 and "mm" in operator.name():
            self.saw_half_precision = True
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.drew_random = True
            result.fill_(1 if "bernoulli" in operator.name() else 0.5)
        return result


def attend_token_wise(call: AttentionCall) -> Tensor:
    """Stands in for attention. Each token gets its own value, times a factor that depends on its query and key."""
    keys = call.k.repeat_interleave(len(call.q) // len(call.k), 0)
    values = call.v.repeat_interleave(len(call.q) // len(call.v), 0)
    factor = (call.q.tanh() + keys.sin()).sum(2, keepdim=True).div(keys.shape[2] ** 0.5).cos()
    return values * factor


@contextmanager
def token_wise_stand_ins(parts: Parts, last_position: int, inside_mixers: bool) -> Iterator[None]:
    """Makes token-wise all code, other than attention, that a real pass shows whole documents or true positions.

    With `inside_mixers`, only the convolutions and scans of a mixer are replaced, so its other code is checked too.
    Otherwise, or if its kernels are unknown, the whole mixer is replaced.
    """
    with ExitStack() as stack:
        stack.enter_context(global_positions(parts, last_position))
        for layer in parts.layers:
            for site in find_sites(layer, parts):
                stack.enter_context(site.made_token_wise(inside_mixers))
        yield


@contextmanager
def stand_in_weights(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Gives the model random weights inside the block. Its modules and the random state are restored afterwards.

    To take little memory, all matrices are views of one tensor, which is as large as the model's largest matrix.
    """
    noise = _noise_for(model, dtype, device)
    accelerators = [] if device.type == "cpu" else [device]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        for module in model.modules():
            stack.enter_context(state_restored(module))
            stand_ins = {
                name: _stand_in_weight(noise, name, whole_shape(weight))
                for name, weight in module.named_parameters(recurse=False)
                if is_unquantized(weight)
            }
            stack.enter_context(with_weights(module, stand_ins))
        yield


def _noise_for(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a flat random tensor that covers the model's largest matrix, scaled as an initial weight would be."""
    largest = max(math.prod(whole_shape(weight)[-2:]) for weight in model.parameters())
    hidden_size = whole_shape(next(model.get_input_embeddings().parameters()))[-1]
    generator = torch.Generator().manual_seed(0)
    pattern = torch.randn(min(largest, _PATTERN_LENGTH), generator=generator, dtype=torch.float32)
    pattern = pattern.mul_(hidden_size**-0.5).to(device, dtype)
    return pattern.repeat(math.ceil(largest / len(pattern)))


def _stand_in_weight(noise: Tensor, name: str, shape: Any) -> Tensor:
    values = noise[: math.prod(shape[-2:])].view(shape[-2:]).expand(shape)
    if len(shape) < 2 and "bias" not in name:  # This is a scale, such as a norm's, so it lies near 1.
        return values + 1
    return values.data  # As views, all weights would share a version counter, which some adapters advance.
