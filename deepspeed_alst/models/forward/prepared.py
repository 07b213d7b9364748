"""The `forward` of a prepared model, which takes a whole batch and runs the model on this rank's shard of it.

`PreparedModel.forward` decides whether a call is sharded, and `_run_sharded` lists the steps of one that is.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.batch.balance import BLOCK_COST_ON_CPU, BLOCK_COST_ON_GPU
from deepspeed_alst.batch.forest import Forest
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.checks.tokenwise import CheckResult
from deepspeed_alst.models.forward.cache import ShardedCache
from deepspeed_alst.models.forward.interfaces import PassGuard, Planner
from deepspeed_alst.models.forward.model_checks import ModelChecks
from deepspeed_alst.models.forward.model_patch import attach_patch, patch_of, replace_methods
from deepspeed_alst.models.forward.peers import Peers, RankReport
from deepspeed_alst.models.forward.sharded_pass import ShardedPass
from deepspeed_alst.models.forward.sharing import PrefixSharing
from deepspeed_alst.models.forward.wrapper import average_input_gradient, multiply_output_gradients, refresh_wrapper
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.queries import QUERY, TeacherQuery
from deepspeed_alst.models.state import ModelState
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.models.vision.media import PIXELS
from deepspeed_alst.models.whole_batch import WholeBatch
from deepspeed_alst.parallel.collectives import gather_or_raise
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.deepspeed import has_zero_hooks, is_partitioned
from deepspeed_alst.upstream.patching import patch_attribute

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class PreparedModel:
    """A `PreparedModel` attaches itself to one model, and takes over that model's `forward` and `generate`.

    It holds no closures, so `copy.deepcopy` of the model gives a second, independent prepared model. In its methods,
    `call` holds all arguments of a call of the model by name.
    """

    def __init__(
        self, model: PreTrainedModel, mpu: Mpu, guard: PassGuard, planner: Planner, kernels: KernelChoice
    ) -> None:
        self.model = model
        self.mpu = mpu
        self.guard = guard
        self.planner = planner
        self.state = ModelState(kernels)
        self.is_alone = False  # This is true while the group's other ranks wait for this one, as during a rollout.
        # While a rank is alone, `deepspeed_alst.generate` gives its arguments to this, which calls in the other ranks.
        self.generate_with_group: Callable[[dict[str, Any]], Any] | None = None
        # If set, the model's `generate` calls this with its unsharded self and its arguments.
        self.reroute_generate: Callable[..., Any] | None = None
        # During `deepspeed_alst.generate`, this answers the loop's calls of the model.
        self.answer_generation: Callable[[dict[str, Any]], Any] | None = None
        self._is_inside_call = False
        self._is_sharding = False

        self._own_forward: Callable[..., Any] = model.forward
        self.own_generate: Any = getattr(model, "generate", None)
        earlier = patch_of(model)
        if earlier is None:
            replace_methods(model, self.refuse_unsharded_backward)
        else:  # The model was prepared before, so its methods are replaced already.
            self._own_forward = earlier._own_forward
            self.own_generate = earlier.own_generate
        self._checks = ModelChecks(model, self._own_forward)
        self._sharing = PrefixSharing(logs=mpu.world.rank == 0)
        attach_patch(model, self)

    @property
    def topology(self) -> Topology:
        """Returns the ranks among which a pass would be sharded at this moment."""
        if self.is_alone or (self.mpu.settings.disable_in_eval and not self.model.training):
            return Topology()
        return self.mpu.topology

    @property
    def device(self) -> torch.device:
        return next(self.model.get_input_embeddings().parameters()).device

    def has_partitioned_weights(self) -> bool:
        """Tells whether a pass would need ZeRO-3 to gather any weight."""
        return any(is_partitioned(weight) and not weight.numel() for weight in self.model.parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's `forward`. Calls that decode run unsharded, and all others on shards."""
        if self.is_alone:
            self._refuse_partitioned_weights()
        if self._is_inside_call:  # The caller is `generate`, or the model's own code.
            return self._own_forward(*args, **kwargs)

        parameter_names = inspect.signature(self._own_forward).parameters
        call = dict(zip(parameter_names, args, strict=False)) | kwargs
        with patch_attribute(self, "_is_inside_call", True):
            if self.answer_generation is not None:
                return self.answer_generation(call)
            if self._is_decoding(call):
                output = self._own_forward(*args, **self._with_pixels_on_device(kwargs))
                self.refuse_unsharded_backward(self.model, args, output)
                return output
            output = self._run_sharded(call, set(parameter_names))

        return_dict = call.get("return_dict")
        if return_dict is None:
            return_dict = self.model.config.return_dict
        return output if return_dict else output.to_tuple()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's `generate`, which runs unsharded unless a trainer has rerouted it."""
        if self.reroute_generate is not None:
            return self.reroute_generate(self._generate_unsharded, *args, **kwargs)
        return self._generate_unsharded(*args, **kwargs)

    def _generate_unsharded(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = self._with_pixels_on_device(kwargs)
        if self.is_alone:
            kwargs["synced_gpus"] = False
        with patch_attribute(self, "_is_inside_call", True):
            return self.own_generate(*args, **kwargs)

    def prefill(self, call: dict[str, Any], cache: ShardedCache, joins_replicas: bool) -> Tensor:
        """Runs a sharded pass over the prompts that fills `cache`, and returns its logits."""
        parameter_names = set(inspect.signature(self._own_forward).parameters)
        with patch_attribute(self, "_is_inside_call", True):
            return self._run_sharded(call, parameter_names, cache, joins_replicas).logits

    def decode(self, call: Mapping[str, Any], cache: ShardedCache) -> Tensor:
        """Returns the logits of one more token for each row of `cache`."""
        with patch_attribute(self, "_is_inside_call", True):
            return cache.decode(self._own_forward, call)

    def refuse_unsharded_backward(self, module: nn.Module, args: Any, output: Any) -> None:
        """Makes backward through `output` raise if the model ran unsharded, which is harmless until then.

        This is also a forward hook on the decoder, since a program can call the decoder directly.
        """
        if self._is_sharding or self.mpu.settings.size == 1:
            return
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(_refuse_unsharded_gradient)

    def _run_sharded(
        self,
        call: dict[str, Any],
        parameter_names: set[str],
        cache: ShardedCache | None = None,
        joins_replicas: bool = False,
    ) -> Any:
        """Runs one pass on this rank's shard, and returns the whole batch's output. All ranks of a group call this."""
        query = call.get(QUERY)
        topology = query.topology if isinstance(query, TeacherQuery) else self.topology
        is_sharded = topology is self.mpu.topology
        has_backward = is_sharded and torch.is_grad_enabled()
        is_training = self.model.training and torch.is_grad_enabled() and not self.is_alone
        is_wrapped = refresh_wrapper(self.model)
        if is_wrapped and isinstance(call.get("inputs_embeds"), Tensor):
            call["inputs_embeds"] = average_input_gradient(call["inputs_embeds"], topology.sequence)
        peers = self._peers(topology, is_training, joins_replicas)

        with peers.telling_other_replicas_of_errors():
            # 1. Each rank checks the batch and the model, and takes its shard. Nothing communicates unless it fails.
            with peers.sharing_errors():
                batch = self._read_batch(call, parameter_names)
                check_result, forest = self._check_model_and_find_copies(batch)
                if cache is not None:
                    cache.check(batch, check_result.draws_random)
                inputs = self._take_shard(batch, topology, forest)
                report = self._report(inputs, check_result, has_backward)

            # 2. The ranks make sure that they have the same batch, and learn each other's reports.
            reports = peers.exchange_reports(call, report)
            if not peers.agree_on_prefixes(reports):
                self._sharing.say_once("No prefix is shared, as a hook on only some of the ranks prevents it.")
                with peers.sharing_errors():
                    inputs = self._take_shard(batch, topology, forest=None)
                    report = self._report(inputs, check_result, has_backward)
                reports = peers.exchange_reports(call, report)

            # 3. Every rank derives the same decisions from those reports.
            self.state.gathers_mixers = any(report.gathers_mixers for report in reports)
            inputs.runs_tower = self._must_run_tower(reports, peers, has_backward)
            plan = self._plan(reports, peers, has_backward)

        # 4. The model's own forward runs on the shard.
        sharded_pass = ShardedPass(self.model, inputs, self.mpu.settings, self.state, plan, check_result.draws_random)
        if cache is not None:
            cache.attach(batch, sharded_pass.context)
        with patch_attribute(self, "_is_sharding", is_sharded):
            output = sharded_pass.run(self._own_forward)
            self.refuse_unsharded_backward(self.model, (), output)

        # 5. The ranks raise together if the pass failed on any of them, or if a training loss is not finite.
        error = sharded_pass.errors[0] if sharded_pass.errors else None
        with peers.telling_other_replicas_of_errors():
            if is_training:
                self.guard.after(sharded_pass.head.local_result, output.get("loss"), error, peers.group)
            else:
                gather_or_raise(peers.group, error)

        # 6. The planner tracks the pass until its backward, as a later pass may need some of its memory.
        if has_backward:
            self.planner.track(tensors_in(output), sharded_pass.layers.replan)
        return multiply_output_gradients(output, topology.sequence) if is_wrapped else output

    def _peers(self, topology: Topology, is_training: bool, joins_replicas: bool) -> Peers:
        # Replicas train in step, so an error in one must stop all of them. They may evaluate on their own.
        replicas_meet = joins_replicas or (is_training and self.guard.replicas_meet())
        return Peers(
            group=self.mpu.world if replicas_meet else topology.sequence,
            world=self.mpu.world,
            sequence_size=topology.sequence.size,
            replicas_run_ahead=is_training and not replicas_meet,
            blank_report=RankReport(
                gathers_mixers=False, has_media=False, shares_prefixes=False, plan_request=self.planner.request(None)
            ),
        )

    def _read_batch(self, call: dict[str, Any], parameter_names: set[str]) -> WholeBatch:
        if _has_cache(call):
            raise ValueError("A key-value cache cannot be used in training. Call model.eval() first, or drop it.")
        if torch.is_grad_enabled():
            self.guard.before()
        return WholeBatch(self.model, self.state, call, parameter_names, self.mpu.settings)

    def _check_model_and_find_copies(self, batch: WholeBatch) -> tuple[CheckResult, Forest | None]:
        # The checks run backward through the unsharded decoder, which its hook would otherwise refuse.
        with patch_attribute(self, "_is_sharding", True):
            result = self._checks.run(batch, self.mpu.settings.size)
            if not self.mpu.settings.share_prefixes:
                return result, None
            return result, self._sharing.find(batch, lambda: self._checks.obstacle_to_sharing(batch, result))

    def _take_shard(self, batch: WholeBatch, topology: Topology, forest: Forest | None) -> ShardedInputs:
        block_cost = math.inf
        if self.state.balances_ring:
            block_cost = BLOCK_COST_ON_CPU if batch.device.type == "cpu" else BLOCK_COST_ON_GPU
        layout = Layout(batch.documents, topology, forest, block_cost)
        return ShardedInputs(self.model, batch, layout, self.mpu.settings.loss_reduction)

    def _report(self, inputs: ShardedInputs, check_result: CheckResult, has_backward: bool) -> RankReport:
        if has_backward:
            plan_request = self.planner.request(inputs, check_result.draws_random)
        else:
            plan_request = self.planner.request(None)
        return RankReport(
            gathers_mixers=bool(check_result.mixer_obstacle),
            has_media=bool(inputs.media),
            shares_prefixes=bool(inputs.layout.copies),
            plan_request=plan_request,
        )

    def _must_run_tower(self, reports: Sequence[RankReport], peers: Peers, has_backward: bool) -> bool:
        """Tells whether the vision tower runs. All ranks must gather and reduce its weights alike."""
        if any(report.has_media for report in reports):
            return True
        # A replica that has not reported may have images.
        some_have_not_reported = peers.group.size < self.mpu.world.size
        return some_have_not_reported and (has_backward or has_zero_hooks(self.model))

    def _plan(self, reports: Sequence[RankReport], peers: Peers, has_backward: bool) -> Plan:
        if not has_backward:
            return self.planner.without_backward()
        return self.planner.plan([report.plan_request for report in reports], self._own_forward, peers.group)

    def _is_decoding(self, call: dict[str, Any]) -> bool:
        """Tells whether the call is a step of a generation loop, which continues a KV cache or starts one."""
        if QUERY in call:
            return False
        if _has_cache(call) and not self.model.training:
            return True
        return bool(call.get("use_cache")) and call.get("labels") is None and not torch.is_grad_enabled()

    def _with_pixels_on_device(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments for an unsharded call. Loaders leave pixels in host memory, as a sharded pass wants."""
        kwargs = dict(kwargs)
        for name in PIXELS.values():
            if isinstance(kwargs.get(name), Tensor):
                kwargs[name] = kwargs[name].to(self.model.device)
        return kwargs

    def _refuse_partitioned_weights(self) -> None:
        if self.has_partitioned_weights():
            raise ValueError(
                "One rank of a replica runs rollouts and reward functions, so they cannot call a model whose weights "
                "ZeRO-3 has partitioned. Call the policy in rollout_func only: through deepspeed_alst.generate, or "
                "with ds3_gather_for_generation on."
            )


def prepared_of(model: nn.Module) -> PreparedModel:
    """Returns the `PreparedModel` of a model, or of the model inside an engine or a PEFT wrapper."""
    prepared = patch_of(language_model(model))
    if prepared is None:
        raise ValueError("This model is not prepared. Call deepspeed_alst.prepare(model, config) first.")
    return prepared


def _has_cache(call: dict[str, Any]) -> bool:
    return any(call.get(name) is not None for name in _CACHE_ARGUMENTS)


def _refuse_unsharded_gradient(grad: Tensor) -> None:
    raise ValueError(
        "The decoder of a prepared model ran unsharded (called directly, with a cache, or under disable_in_eval), so "
        "every rank would add a whole gradient. To train, call the model itself, or use token_logprobs."
    )
