"""Chooses which layer inputs to store and which tensors to offload, once the tiles and the dropped outputs are set."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from deepspeed_alst.activations.plan import IN_FORWARD, NOT_STORED, LayerPlan, Place, Plan, Tiling
from deepspeed_alst.planner.costs.pass_costs import PassCosts, RerunSeconds
from deepspeed_alst.planner.search.limits import MemoryLimits
from deepspeed_alst.planner.search.schedule import ChainLayer, schedule

_MOST_RERUNS = 2  # A plan may rerun each layer this often on average. Beyond that a step soon takes far longer.
_FREE_UNITS = 96  # The dynamic program counts the free memory in about this many units.
_MOST_UNITS_PER_INPUT = 16


def with_all_inputs(layer_count: int, tiling: Tiling, dropped: set[int]) -> Plan:
    """Returns the plan that keeps each layer's input, and attention's output in all but the `dropped` layers."""
    keeps = (LayerPlan(attention_from=NOT_STORED if index in dropped else IN_FORWARD) for index in range(layer_count))
    return Plan(tuple(keeps), tiling)


def with_best_inputs(
    costs: PassCosts,
    tiling: Tiling,
    dropped: set[int],
    limits: MemoryLimits,
    times: Sequence[RerunSeconds],
    offload_bytes: float,
    coarse: bool,
) -> Plan | None:
    """Returns the fastest plan that stores only some inputs, or None if none fits without too many reruns.

    The forward pass keeps attention's output in all but the `dropped` layers. The plan counts on `offload_bytes`
    leaving the device, but leaves it to `with_offload` to say which. A `coarse` search counts memory in whole inputs,
    which is quicker.
    """
    layers = costs.layers
    plan = with_all_inputs(len(layers), tiling, dropped)
    # Backward does not reach the layers before the first trained one, so the chain starts there.
    chain_start = next((index for index, layer in enumerate(layers) if layer.trains), len(layers))
    if chain_start >= len(layers) - 1:
        return plan

    input_bytes = max(layer.input for layer in layers)
    input_units = 1 if coarse else _units_per_input(costs, tiling, limits, input_bytes)
    unit_bytes = input_bytes / input_units
    outside = costs.outside_layers(tiling)
    kept_outputs = 0.0  # the bytes of the attention outputs that the layers so far keep. These are offloaded first.

    def free_units(free_bytes: float) -> int:
        return math.floor((free_bytes - max(kept_outputs - offload_bytes, 0)) / unit_bytes)

    def free_in_backward(index: int, has_attention: bool) -> int:
        fetches_ahead = offload_bytes > 0 and index > 0
        working = costs.working_bytes(index, tiling, False, has_attention, fetches_ahead, limits.gradients)
        return free_units(limits.device - outside.in_layers - working - limits.gradients.at_layer[index])

    chain = []
    for index in range(chain_start, len(layers)):
        seconds = times[index]
        output_bytes = layers[index].attention_output(tiling)
        free_with_attention = free_in_backward(index, has_attention=True)
        if index in dropped:
            link = ChainLayer(
                rerun_seconds=seconds.rest + seconds.attention,
                attend_seconds=seconds.attention,
                attention_units=math.ceil(output_bytes / unit_bytes),
                free_units=free_in_backward(index, has_attention=False),
                free_units_with_attention=free_with_attention,
            )
        else:
            link = ChainLayer(
                rerun_seconds=seconds.rest,
                attend_seconds=0,
                attention_units=0,
                free_units=free_with_attention,
                free_units_with_attention=free_with_attention,
            )
            kept_outputs += output_bytes
        chain.append(link)

    free_at_head = limits.device - outside.head_peak - limits.gradients.at_head
    free_at_end = free_units(min(free_at_head, limits.held - outside.held))
    offloaded_inputs = int(min(max(offload_bytes - kept_outputs, 0) / input_bytes, len(layers)))
    scheduled = schedule(chain, input_units, offloaded_inputs, free_at_end)
    if scheduled is None:
        return None
    plan = _with_schedule(plan, scheduled, chain_start, dropped)
    return plan if plan.rerun_count() <= _MOST_RERUNS * len(layers) else None


def _units_per_input(costs: PassCosts, tiling: Tiling, limits: MemoryLimits, input_bytes: float) -> int:
    """Returns how many units of memory one input takes, so that the free memory is about `_FREE_UNITS`."""
    free_bytes = limits.device - min(layer.peak(tiling, False, False) for layer in costs.layers)
    units = int(_FREE_UNITS * input_bytes / max(free_bytes, input_bytes))
    return min(max(units, 1), _MOST_UNITS_PER_INPUT)


def _with_schedule(plan: Plan, scheduled: Sequence[LayerPlan], chain_start: int, dropped: set[int]) -> Plan:
    """Returns `plan` with the stores of `scheduled`, which numbers the layers from `chain_start`."""

    def renumbered(stored_from: int) -> int:
        return stored_from if stored_from in (NOT_STORED, IN_FORWARD) else stored_from + chain_start

    keeps = list(plan.layers[:chain_start])
    for index, keep in enumerate(scheduled, chain_start):
        attention_from = renumbered(keep.attention_from) if index in dropped else IN_FORWARD
        keeps.append(LayerPlan(input_from=renumbered(keep.input_from), attention_from=attention_from))
    return Plan(tuple(keeps), plan.tiling)


class _StoredTensor(NamedTuple):
    """A `_StoredTensor` is a layer's input, or its attention's output, that the forward pass stores."""

    layer: int
    is_input: bool
    size: float


def with_offload(costs: PassCosts, plan: Plan, limits: MemoryLimits) -> Plan | None:
    """Returns `plan` with as few of the first layers' tensors offloaded as will make it fit on the device, if any will.

    The very first ones go to disk if the host is full, as backward needs them last.
    """
    sizes = costs.stored_sizes(plan)
    candidates = []
    for index, keep in enumerate(plan.layers):
        if keep.input_from == IN_FORWARD and sizes.inputs[index]:
            candidates.append(_StoredTensor(index, is_input=True, size=sizes.inputs[index]))
        if keep.attention_from == IN_FORWARD and sizes.attention_outputs[index]:
            candidates.append(_StoredTensor(index, is_input=False, size=sizes.attention_outputs[index]))
    while sum(tensor.size for tensor in candidates) > limits.host + limits.disk:
        candidates.pop()

    def offloading(count: int) -> Plan:
        keeps = list(plan.layers)
        free_on_host = limits.host
        for tensor in reversed(candidates[:count]):
            free_on_host -= tensor.size
            place = Place.HOST if free_on_host >= 0 else Place.DISK
            if tensor.is_input:
                keeps[tensor.layer] = replace(keeps[tensor.layer], input_place=place)
            else:
                keeps[tensor.layer] = replace(keeps[tensor.layer], attention_place=place)
        return replace(plan, layers=tuple(keeps))

    def fits_on_device(count: int) -> bool:
        use = costs.memory(offloading(count), limits.gradients)
        return use.peak <= limits.device and use.held <= limits.held

    if not fits_on_device(len(candidates)):
        return None
    return offloading(bisect.bisect_left(range(len(candidates)), True, key=fits_on_device))
