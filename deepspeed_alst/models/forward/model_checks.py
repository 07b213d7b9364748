"""Runs the checks that a pass needs, each once for a state of the model, and warns of what they find."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from deepspeed_alst.models.checks.gradient_hooks import check_gradient_hooks, gradient_hook_ids
from deepspeed_alst.models.checks.tokenwise import CheckResult, check_token_wise
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.intercept.mixers import sharded_mixers
from deepspeed_alst.models.state import Findings, hooks_except_zero3
from deepspeed_alst.models.structure.families import check_attachments
from deepspeed_alst.models.structure.parts import find_parts, is_from_packages
from deepspeed_alst.models.vision.image_masks import read_image_masks

# The hooks that these packages put on modules are not the user's.
_LIBRARIES = ("transformers", "peft", "accelerate", "deepspeed", "deepspeed_alst")


class ModelChecks:
    """`ModelChecks` verify before each pass that a model can be sharded exactly. `forward` is the model's own."""

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any]) -> None:
        self._model = model
        self._forward = forward
        self._has_warned_of_hooks = False
        self._has_warned_of_gathered_mixers = False

    def run(self, inputs: ShardedInputs, group_size: int) -> CheckResult:
        """Raises `ValueError` unless the model trains exactly on a call like this one. It runs no collective.

        If the model lets an image's tokens see each other in both directions, `inputs` are changed to say so.
        """
        check_attachments(self._model)
        if inputs.tower:
            self._apply_image_masks(inputs)
        question = ("token-wise", inputs.has_labels, *sorted(inputs.options))
        result = inputs.findings.get(question, lambda: self._check_token_wise(inputs))
        if group_size > 1 and torch.is_grad_enabled():
            self._check_gradient_hooks(inputs.findings)
        return result

    def _apply_image_masks(self, inputs: ShardedInputs) -> None:
        for argument in inputs.token_types:
            read = functools.partial(read_image_masks, self._model, self._forward, argument)
            masks = inputs.findings.get(("image masks", argument), read)
            if masks.layers:
                inputs.attend_two_ways(argument, masks)

    def _check_token_wise(self, inputs: ShardedInputs) -> CheckResult:
        result = check_token_wise(self._model, self._forward, inputs.trial_arguments)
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
            if not all(is_from_packages(hook, _LIBRARIES) for hook in hooks_except_zero3(module).values()):
                self._has_warned_of_hooks = True
                warnings.warn(
                    f"The hook on {name} lies inside a decoder layer, so it sees tiles of tokens, and more than "
                    "once. Hooks on a layer itself see the rank's whole shard, once a pass.",
                    stacklevel=1,
                )
                return
