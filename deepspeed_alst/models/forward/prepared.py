"""The lasting change to a prepared model: its `forward` takes whole batches and runs on shards."""

import functools
import inspect
import logging
import re
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.batch.fingerprint import fingerprint
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.checks.gradient_hooks import check_gradient_hooks, gradient_hook_ids
from deepspeed_alst.models.checks.tokenwise import Checked, check_token_wise, hooks_that_see_tiles
from deepspeed_alst.models.forward.sharded_pass import ShardedPass
from deepspeed_alst.models.forward.wrapper import entering, is_wrapped, leaving
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.intercept.mixers import sharded_mixers
from deepspeed_alst.models.queries import QUERY, TeacherQuery
from deepspeed_alst.models.state import ModelState
from deepspeed_alst.models.structure.families import check_attachments
from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.models.vision.image_masks import read_image_masks
from deepspeed_alst.models.vision.media import PIXELS
from deepspeed_alst.parallel.collectives import gather_or_raise
from deepspeed_alst.parallel.groups import Group, Topology
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.deepspeed import has_zero_hooks, is_partitioned
from deepspeed_alst.upstream.patching import patch_attribute

_ATTRIBUTE = "_sequence_parallel"
_CACHES = ("cache", "past_key_values", "cache_params")
_ABOUT_MEDIA = re.compile("^pixel_values|grid_thw$|token_type_ids$|^image_sizes$|^target_sizes|merge_sizes$")
_SAME_ON_ALL_RANKS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels")
logger = logging.getLogger("deepspeed_alst")


class Watch(Protocol):
    """What the runtime checks around a training pass."""

    def before(self) -> None: ...

    def replicas_meet(self) -> bool: ...

    def after(self, local: Tensor | None, loss: Tensor | None, error: Exception | None, group: Group) -> None: ...


class Planner(Protocol):
    """What picks the plan of each pass."""

    def without_backward(self) -> Plan: ...

    def request(self, inputs: ShardedInputs | None, draws_random: bool = False) -> Sequence[int]: ...

    def plan(self, requests: Sequence[Sequence[int]], forward: Callable[..., Any], group: Group) -> Plan: ...

    def track(self, results: Sequence[Tensor], replan: Callable[[Plan], None]) -> None: ...


class PreparedModel:
    """The state of one prepared model. It holds no closures, so `copy.deepcopy` gives a second prepared model."""

    def __init__(self, model: PreTrainedModel, mpu: Mpu, watch: Watch, planner: Planner, kernels: KernelChoice) -> None:
        earlier = vars(model).get(_ATTRIBUTE)
        self.model, self.mpu, self.watch, self.planner = model, mpu, watch, planner
        self.state = ModelState(kernels)
        self.is_alone = False  # while the group's other ranks wait for this one
        self._inside = self._sharding = self._warned = self._said_gathered = False
        self._forward: Callable[..., Any] = earlier._forward if earlier else model.forward
        self._generate: Callable[..., Any] | None = earlier._generate if earlier else getattr(model, "generate", None)
        vars(model)[_ATTRIBUTE] = self
        if earlier is None:
            model.forward = _method(model, self._forward, "forward")
            if self._generate is not None:
                model.generate = _method(model, self._generate, "generate")
            if (decoder := find_parts(model).decoder) is not model:
                decoder.register_forward_hook(_method(model, self.refuse_bypass, "refuse_bypass"))

    @property
    def topology(self) -> Topology:
        """The one that a pass would run on now."""
        unsharded = self.is_alone or (self.mpu.settings.disable_in_eval and not self.model.training)
        return Topology() if unsharded else self.mpu.topology

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        assert self._generate is not None
        with patch_attribute(self, "_inside", True):
            return self._generate(
                *args, **self._with_pixels_here(kwargs) | ({"synced_gpus": False} if self.is_alone else {})
            )

    def refuse_bypass(self, decoder: nn.Module, args: Any, output: Any) -> None:
        """A hook on the decoder. Running it unsharded is harmless until backward."""
        if not self._sharding and self.mpu.settings.size > 1:
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(_refuse_unsharded_gradient)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_alone and any(is_partitioned(each) and not each.numel() for each in self.model.parameters()):
            raise ValueError(
                "One rank of a replica runs rollouts and reward functions, so they cannot call a model whose weights "
                "ZeRO-3 has partitioned. Call the policy in rollout_func only, with ds3_gather_for_generation on."
            )
        if self._inside:
            return self._forward(*args, **kwargs)
        names = inspect.signature(self._forward).parameters
        call = dict(zip(names, args, strict=False)) | kwargs
        has_cache = any(call.get(key) is not None for key in _CACHES)
        decoding = call.get("use_cache") and call.get("labels") is None and not torch.is_grad_enabled()
        with patch_attribute(self, "_inside", True):
            if ((has_cache and not self.model.training) or decoding) and QUERY not in call:
                output = self._forward(*args, **self._with_pixels_here(kwargs))
                self.refuse_bypass(self.model, args, output)
                return output
            output = self._sharded(call, set(names), has_cache)
        as_dict = call.get("return_dict")
        return output if (self.model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    def _with_pixels_here(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """For the model's own code, as loaders leave them in host memory for a sharded pass."""
        pixels = {key: kwargs[key] for key in PIXELS.values() if isinstance(kwargs.get(key), Tensor)}
        return kwargs | {key: value.to(self.model.device) for key, value in pixels.items()}

    def _sharded(self, call: dict[str, Any], named: set[str], has_cache: bool) -> Any:
        model, settings = self.model, self.mpu.settings
        topology = call[QUERY].topology if isinstance(call.get(QUERY), TeacherQuery) else self.topology
        wrapped = is_wrapped(model)
        if wrapped and isinstance(call.get("inputs_embeds"), Tensor):
            call["inputs_embeds"] = entering(call["inputs_embeds"], topology.sequence)
        # Replicas train in step, so all of them must stop. They may evaluate on their own.
        training = model.training and torch.is_grad_enabled() and not self.is_alone
        runs_ahead = training and not self.watch.replicas_meet()
        group = self.mpu.world if training and not runs_ahead else topology.sequence
        error, request, checked, has_media = None, self.planner.request(None), Checked(), False
        with_backward = torch.is_grad_enabled() and topology is self.mpu.topology
        try:
            if has_cache:
                raise ValueError("A key-value cache cannot be used in training. Call model.eval() first, or drop it.")
            if torch.is_grad_enabled():
                self.watch.before()
            inputs = ShardedInputs(model, self.state.findings.current(model), call, named, topology, settings)
            checked, has_media = self._verify(inputs), bool(inputs.media)
            if with_backward:
                request = self.planner.request(inputs, checked.draws_random)
        except Exception as caught:
            error = caught
        mine = [bool(checked.obstacle), has_media, *request]
        with self._telling_other_replicas(runs_ahead, len(mine)):
            reports = _check_same_batch(call, group, topology.sequence.size, error, mine)
            self.state.gathers_mixers = any(report[0] for report in reports)
            # Replicas that did not compare their batches must still gather and reduce the tower's weights alike.
            unsure = group.size < self.mpu.world.size and (with_backward or has_zero_hooks(model))
            inputs.runs_tower = unsure or any(report[1] for report in reports)
            if with_backward:
                plan = self.planner.plan([report[2:] for report in reports], self._forward, group)
            else:
                plan = self.planner.without_backward()

        sharded = ShardedPass(model, inputs, settings, self.state, plan, checked.draws_random)
        with patch_attribute(self, "_sharding", topology is self.mpu.topology):
            output = sharded.run(self._forward)
            self.refuse_bypass(model, (), output)
        error = next(iter(sharded.errors), None)
        with self._telling_other_replicas(runs_ahead, len(mine)):
            if training:
                self.watch.after(sharded.head.local_result, output.get("loss"), error, group)
            else:
                gather_or_raise(group, error)
        if with_backward:
            self.planner.track(tensors_in(output), sharded.layers.replan)
        return leaving(output, topology.sequence) if wrapped else output

    @contextmanager
    def _telling_other_replicas(self, runs_ahead: bool, count: int) -> Iterator[None]:
        """If the block raises, replicas that run ahead learn of it where they next compare `count` numbers."""
        try:
            yield
        except Exception as error:
            if runs_ahead:
                logger.error("%s The other replicas will stop at this step's last micro-batch.", error)
                _check_same_batch({}, self.mpu.world, 1, error, [0] * count)
            raise

    def _verify(self, inputs: ShardedInputs) -> Checked:
        def check() -> Checked:
            with patch_attribute(self, "_sharding", True):
                checked = check_token_wise(self.model, self._forward, inputs.text_call)
            self._say_if_gathered(checked.obstacle)
            if not self._warned and (hooked := hooks_that_see_tiles(self.model)):
                self._warned = True
                warnings.warn(
                    f"The hook on {hooked[0]} lies inside a decoder layer, so it sees tiles of tokens, and more than "
                    "once. Hooks on a layer itself see the rank's whole shard, once a pass.",
                    stacklevel=2,
                )
            return checked

        findings = inputs.findings
        check_attachments(self.model)
        for name in inputs.token_types if inputs.tower else ():
            find = functools.partial(read_image_masks, self.model, self._forward, name)
            if (masks := findings.get(("image masks", name), find)).layers:
                inputs.attend_two_ways(name, masks)
        checked = findings.get(("token-wise", inputs.has_labels, *sorted(inputs.options)), check)
        if self.mpu.settings.size > 1 and torch.is_grad_enabled() and (hooks := gradient_hook_ids(findings.parameters)):
            findings.get(("gradient hooks", hooks), lambda: check_gradient_hooks(self.model))
        return checked

    def _say_if_gathered(self, obstacle: str | None) -> None:
        sharded = sharded_mixers(find_parts(self.model).layers, bool(obstacle))
        names = sorted({type(mixer).__name__ for mixer in sharded if not sharded[mixer]})
        if names and not self._said_gathered:
            self._said_gathered = True
            warnings.warn(
                f"{' and '.join(names)} cannot be sharded: {obstacle or 'it passes its state on in code of its own'}. "
                "It runs on the gathered sequence. That is exact, but more ranks give it neither length nor speed.",
                stacklevel=1,
            )


def prepared_of(model: nn.Module) -> PreparedModel:
    """The patch of a prepared model, or of the one inside an engine or a PEFT wrapper."""
    patch = vars(language_model(model)).get(_ATTRIBUTE)
    if patch is None:
        raise ValueError("This model is not prepared. Call deepspeed_alst.prepare(model, config) first.")
    return patch


def _refuse_unsharded_gradient(grad: Tensor) -> None:
    raise ValueError(
        "The decoder of a prepared model ran unsharded (called directly, with a cache, or under disable_in_eval), so "
        "every rank would add a whole gradient. To train, call the model itself, or use token_logprobs."
    )


def _check_same_batch(
    call: dict[str, Any], group: Group, size: int, error: Exception | None, more: Sequence[int]
) -> list[list[int]]:
    """Collective. Returns every rank's `more`, which rides along."""
    tokens = call.get("input_ids") if call.get("input_ids") is not None else call.get("inputs_embeds")
    rows, length = (*getattr(tokens, "shape", ()), 0, 0)[:2]
    keys = (
        *_SAME_ON_ALL_RANKS,
        "ignore_index",
        "logits_to_keep",
        "cu_seq_lens_q",
        "seq_idx",
        *sorted(filter(_ABOUT_MEDIA.search, call)),
    )
    checksum = fingerprint([call.get(key) for key in keys]) if size > 1 and error is None else 0
    reports = gather_or_raise(group, error, [rows, length, checksum, *more])
    for rank, report in enumerate(reports):
        first = rank - rank % size
        if report[:3] != reports[first][:3]:
            raise ValueError(
                f"Ranks {group.ranks[first]} and {group.ranks[rank]} share a sequence but were given different "
                f"batches (shapes {reports[first][:2]} and {report[:2]}). Every rank of a sequence-parallel group "
                "passes the same whole batch: draw batches through deepspeed_alst.wrap_loader."
            )
    return [report[3:] for report in reports]


def _method(model: nn.Module, original: Callable[..., Any], name: str) -> Any:
    """A method of `model` that calls its patch. It shows the original's signature, which trainers inspect."""

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return getattr(vars(self)[_ATTRIBUTE], name)(*args, **kwargs)

    signature = inspect.signature(original)
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    functools.update_wrapper(method, original, updated=())
    del method.__wrapped__  # type: ignore[attr-defined]  # Unwrapping must not lead past the patch.
    method.__signature__ = signature.replace(parameters=[own, *signature.parameters.values()])  # type: ignore[attr-defined]
    return types.MethodType(method, model)
