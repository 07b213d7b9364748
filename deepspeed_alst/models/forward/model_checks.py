"""Runs the checks that a pass needs, each once for a state of the model, and warns of what they find."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.devices import seeded
from deepspeed_alst.models.checks.gradient_hooks import check_gradient_hooks, gradient_hook_ids
from deepspeed_alst.models.checks.stand_ins import stand_in_weights
from deepspeed_alst.models.checks.tokenwise import CheckResult, check_token_wise, has_linear_backward
from deepspeed_alst.models.intercept.mixers import sharded_mixers
from deepspeed_alst.models.state import Findings, hooks_except_zero3
from deepspeed_alst.models.structure.families import check_attachments
from deepspeed_alst.models.structure.parts import find_parts, is_from_packages
from deepspeed_alst.models.vision.image_masks import read_image_masks
from deepspeed_alst.models.vision.media import Media
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.models.whole_batch import WholeBatch
from deepspeed_alst.zero.hooks import without_zero_hooks

# The hooks that these packages put on modules are not the user's.
_LIBRARIES = ("transformers", "peft", "accelerate", "deepspeed", "deepspeed_alst")


class ModelChecks:
    """`ModelChecks` verify before each pass that a model can be sharded exactly. `forward` is the model's own."""

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any]) -> None:
        self._model = model
        self._forward = forward
        self._has_warned_of_hooks = False
        self._has_warned_of_gathered_mixers = False

    def run(self, batch: WholeBatch, group_size: int) -> CheckResult:
        """Raises `ValueError` unless the model trains exactly on a call like this one. It runs no collective.

        If the model lets an image's tokens see each other in both directions, `batch` is changed to say so.
        """
        check_attachments(self._model)
        if batch.tower:
            self._apply_image_masks(batch)
        question = ("token-wise", batch.has_labels, *sorted(batch.options))
        result = batch.findings.get(question, lambda: self._check_token_wise(batch))
        if group_size > 1 and torch.is_grad_enabled():
            self._check_gradient_hooks(batch.findings)
        return result

    def obstacle_to_sharing(self, batch: WholeBatch, result: CheckResult) -> str | None:
        """Returns why two copies of a token would not be computed alike, given the `result` of `run`, or None."""
        if result.draws_random:
            return "the model draws random numbers, as for dropout"
        is_linear = functools.partial(
            has_linear_backward, self._model, self._forward, batch.trial_arguments, result.mixer_obstacle is None
        )
        if torch.is_grad_enabled() and not batch.findings.get("linear backward", is_linear):
            return "a hook or a module changes gradients in a way that is not linear"
        if batch.tower and batch.media:
            if torch.is_grad_enabled() and any(map(_has_users_hooks, batch.tower.submodules)):
                return "the vision tower has a hook, which may change its gradients"
            is_random = functools.partial(_tower_draws_random, self._model, batch.tower, batch.media, batch.device)
            if batch.findings.get(("random tower", *batch.media), is_random):
                return "the vision tower draws random numbers, as for dropout"
        return None

    def _apply_image_masks(self, batch: WholeBatch) -> None:
        for argument in list(batch.token_types):
            read = functools.partial(read_image_masks, self._model, self._forward, argument)
            masks = batch.findings.get(("image masks", argument), read)
            if masks.layers:
                batch.attend_two_ways(argument, masks)

    def _check_token_wise(self, batch: WholeBatch) -> CheckResult:
        result = check_token_wise(self._model, self._forward, batch.trial_arguments)
        if not self._has_warned_of_gathered_mixers:
            self._warn_of_gathered_mixers(result.mixer_obstacle)
        if not self._has_warned_of_hooks:
            self._warn_of_hooks_inside_layers()
        return result

    def _check_gradient_hooks(self, findings: Findings) -> None:
        hook_ids = gradient_hook_ids(findings.parameters)
        if hook_ids:
            findings.get(("gradient hooks", hook_ids), lambda: check_gradient_hooks(self._model))

    def _warn_of_gathered_mixers(self, obstacle: str | None) -> None:
        is_sharded = sharded_mixers(find_parts(self._model).layers, bool(obstacle))
        names = sorted({type(mixer).__name__ for mixer in is_sharded if not is_sharded[mixer]})
        if names:
            self._has_warned_of_gathered_mixers = True
            warnings.warn(
                f"{' and '.join(names)} cannot be sharded: {obstacle or 'it passes its state on in code of its own'}. "
                "It runs on the gathered sequence. That is exact, but more ranks give it neither length nor speed.",
                stacklevel=1,
            )

    def _warn_of_hooks_inside_layers(self) -> None:
        layers = find_parts(self._model).layers
        inside_layers = {module for layer in layers for module in layer.modules() if module is not layer}
        for name, module in self._model.named_modules():
            if module not in inside_layers:
                continue
            if _has_users_hooks(module):
                self._has_warned_of_hooks = True
                warnings.warn(
                    f"The hook on {name} lies inside a decoder layer, so it sees tiles of tokens, and more than "
                    "once. Hooks on a layer itself see the rank's whole shard, once a pass.",
                    stacklevel=1,
                )
                return


def _has_users_hooks(module: nn.Module) -> bool:
    return not all(is_from_packages(hook, _LIBRARIES) for hook in hooks_except_zero3(module).values())


def _tower_draws_random(
    model: PreTrainedModel, tower: Tower, all_media: Mapping[str, Media], device: torch.device
) -> bool:
    """Encodes the smallest item of each modality on stand-in weights, and tells whether a random generator moved."""

    def generator_states() -> list[Tensor]:
        if device.type == "cpu":
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]

    dtype = next(model.get_input_embeddings().parameters()).dtype
    with torch.no_grad(), stand_in_weights(model, dtype, device), without_zero_hooks([model]), seeded(device, 0):
        before = generator_states()
        for modality, media in all_media.items():
            smallest = media.patches.index(min(media.patches))
            pixels, arguments = media.tower_inputs(range(smallest, smallest + 1), device)
            encoder: Any = tower.encoder(modality)
            encoder(pixels, **arguments, return_dict=True)
        return not all(map(torch.equal, before, generator_states()))
