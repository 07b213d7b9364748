"""Running a model's own decoder layers on a shard: tiled, checkpointed and offloaded as the settings ask."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from deepspeed_alst.attention.sharded import Reach, Request, ShardedSequence
from deepspeed_alst.config import Settings
from deepspeed_alst.data.layout import Layout
from deepspeed_alst.hf.parts import mixers_of, mlps_of
from deepspeed_alst.hf.recorded import unrecorded, with_recordings
from deepspeed_alst.hf.route import routed
from deepspeed_alst.hf.whole import indexes_tokens, run_mixer, token_dim, true_indices
from deepspeed_alst.memory.job import Job
from deepspeed_alst.memory.offload import Offload
from deepspeed_alst.memory.probe import Anatomy, probe
from deepspeed_alst.memory.split import Attend, SplitJob
from deepspeed_alst.memory.swap import swapped
from deepspeed_alst.memory.tiles import Nest, at, cut, tensors_in, tile_tokens
from deepspeed_alst.memory.tiling import widest
from deepspeed_alst.memory.zero import standing_in, without_zero_hooks
from deepspeed_alst.parallel.groups import Topology

Forward = Callable[..., Any]


@dataclass
class LayerRunner:
    """The layers' view of one batch."""

    settings: Settings
    layout: Layout
    sequence: ShardedSequence
    configs: Sequence[PreTrainedConfig]
    offload: Offload | None
    anatomies: dict[Any, Anatomy]  # lasts from batch to batch

    def layer_forward(self, layer: nn.Module, skip_attention: bool) -> Forward:
        """What stands in for `layer.forward`."""
        forward, tuned = layer.forward, indexes_tokens(layer)

        def run(attend: Attend, args: Any, kwargs: Any, indices: Tensor | None) -> Any:
            if skip_attention:
                attend = functools.partial(_attend_to_self, attend)
            with (
                true_indices(tuned, indices, attend) as attend,
                routed(self.configs, attend),
                swapped(layer, "gradient_checkpointing", False),
            ):
                return forward(*args, **kwargs)

        def sharded(*args: Any, **kwargs: Any) -> Any:
            hidden = tensors_in((args, kwargs))[0]
            inputs = args, kwargs, self.layout.indices_in_documents().to(hidden.device) if tuned else None
            if not self.settings.activation_checkpointing:
                return self._run_whole(layer, run, *inputs)
            anatomy = None if mixers_of(layer) else self._anatomy(layer, run, inputs)
            tiles = self._tiles(layer, hidden)
            return with_recordings(
                run, lambda run: self._job(layer, run, anatomy, tiles)(*inputs, offload=self.offload)
            )

        return sharded

    def tiled_forward(self, module: nn.Module) -> Forward:
        """What stands in for the forward of a token-wise module."""
        forward = module.forward

        def tiled(*args: Any, **kwargs: Any) -> Any:
            tiles = self._tiles(module, tensors_in((args, kwargs))[0])

            def run(function: Forward) -> Any:
                return Job(function, [module], tiles, self.layout.shard_length, token_dim)(args, kwargs)

            return with_recordings(lambda args, kwargs: forward(*args, **kwargs), run)

        return tiled

    def _job(self, layer: nn.Module, run: Forward, anatomy: Anatomy | None, tiles: list[slice]) -> Job:
        length = self.layout.shard_length
        if anatomy and anatomy.attention_calls == 1:
            return SplitJob(run, layer, anatomy, tiles, token_dim, self.sequence, self.settings.keep_attention_output)
        if anatomy and anatomy.attention_calls == 0:
            return Job(functools.partial(run, self.sequence.attend), [layer], tiles, length, token_dim)
        return Job(functools.partial(self._run_whole, layer, run), [layer], [slice(0, length)], length, token_dim)

    def _run_whole(self, layer: nn.Module, run: Forward, *inputs: Any) -> Any:
        """The layer on the whole shard, with only its MLP tiled."""
        with ExitStack() as stack:
            for mlp in mlps_of(layer) if self.settings.tiled_mlp else ():
                stack.enter_context(standing_in(mlp, self.tiled_forward(mlp)))
            for mixer in mixers_of(layer):
                stack.enter_context(standing_in(mixer, functools.partial(self._mix, mixer, mixer.forward)))
            return run(self.sequence.attend, *inputs)

    def _mix(self, mixer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        def attend(request: Request) -> Tensor:  # A mixer may attend too, and then has one whole document.
            return ShardedSequence(Topology(), [0, request.q.shape[1]], self.sequence.kernels).attend(request)

        with without_zero_hooks([mixer]), routed(self.configs, attend):
            return run_mixer(forward, self.layout, args, kwargs)

    def _tiles(self, module: nn.Module, hidden: Tensor) -> list[slice]:
        length = self.layout.shard_length
        return cut(
            length, tile_tokens(self.settings.tiled_mlp, length, widest(module) * hidden.itemsize, hidden.device)
        )

    def _anatomy(self, layer: nn.Module, run: Forward, inputs: Any) -> Anatomy:
        trained = tuple(param.requires_grad for param in layer.parameters())
        key = layer, layer.training, torch.is_grad_enabled(), trained
        if key not in self.anatomies:
            length, tensors = self.layout.shard_length, tensors_in(inputs)
            token = [
                part.detach()[at(token_dim(part, length), slice(1))].requires_grad_(part.requires_grad)
                for part in tensors
            ]

            def run_token(attend: Attend) -> Any:
                return run(attend, *Nest(inputs).fill([part.clone() for part in token]))

            with without_zero_hooks([layer]), unrecorded():
                self.anatomies[key] = probe(layer, run_token, token[0].device)
        return self.anatomies[key]


def _attend_to_self(attend: Attend, request: Request) -> Tensor:
    """Uses the memory of attention, in linear time."""
    return attend(request._replace(reach=Reach(window=1)))
