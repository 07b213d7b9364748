"""Compares the dynamic program with trying every schedule."""

import itertools
import math
import random

import pytest

from deepspeed_alst.activations.plan import IN_FORWARD, NOT_STORED, LayerPlan, Plan, Tiling
from deepspeed_alst.planner.search.schedule import ChainLayer, schedule


def keeping_attention(rerun_seconds, free_units):
    """Returns a layer whose attention output the forward pass keeps."""
    return ChainLayer(rerun_seconds, 0, 0, free_units, free_units)


def seconds_of(keeps, layers, input_units, free_at_end):
    """Returns the time of a schedule by following what backward does, or infinity if the schedule does not fit."""
    pairs = zip(keeps, layers, strict=True)
    keeps = [keep if layer.attention_units else LayerPlan(input_from=keep.input_from) for keep, layer in pairs]
    inputs = {index for index, keep in enumerate(keeps) if keep.input_from == IN_FORWARD}
    attentions = set()
    if input_units * len(inputs) > free_at_end:
        return math.inf
    seconds = 0
    for step in Plan(tuple(keeps), Tiling(True, True, None)).backward_steps():
        layer = layers[step.layer]
        inputs = inputs.union(step.new_inputs) - {step.layer}
        attentions = attentions.union(step.new_attentions) - {step.layer}
        taken = input_units * len(inputs) + sum(layers[index].attention_units for index in attentions)
        if taken > (layer.free_units if step.attends else layer.free_units_with_attention):
            return math.inf
        seconds += sum(layers[index].rerun_seconds for index, _ in step.reruns)
        if step.attends:
            seconds += layer.attend_seconds
    return seconds


@pytest.mark.parametrize("seed", range(12))
def test_no_way_to_store_inputs_is_faster(seed):
    generator, count, input_units = random.Random(seed), 5, 2
    free = generator.randint(2, 9)
    free_at_end = free + input_units
    layers = []
    for _ in range(count):
        attend, rest = generator.randint(1, 9), generator.randint(1, 9)
        if generator.random() < 0.6:
            layers.append(ChainLayer(rest + attend, attend, 3, free, free - 1))
        else:
            layers.append(keeping_attention(rest, free))

    ours = seconds_of(schedule(layers, input_units, 0, free_at_end), layers, input_units, free_at_end)
    assert ours < math.inf
    choices = [[IN_FORWARD]] + [[IN_FORWARD, *range(index, count)] for index in range(1, count)]
    for stores in itertools.product(*choices):
        keeps = [LayerPlan(input_from=store, attention_from=NOT_STORED) for store in stores]
        assert ours <= seconds_of(keeps, layers, input_units, free_at_end)


def test_stretches_between_stored_inputs_grow_toward_the_front():
    """With 35 vectors beside those of the layer in backward, 32 layers keep each attention output and 5 inputs."""
    layers = [keeping_attention(1, 35 - index) for index in range(32)]
    starts = [index for index, keep in enumerate(schedule(layers, 1, 0, 99)) if keep.input_from == IN_FORWARD]
    lengths = [stop - start for start, stop in itertools.pairwise([*starts, 32])]
    assert len(lengths) == 5 and lengths[-3:] == [7, 3, 1]


def test_a_rerun_stores_attention_s_output_where_that_fits():
    layer = ChainLayer(rerun_seconds=10, attend_seconds=9, attention_units=1, free_units=6, free_units_with_attention=6)
    assert schedule([layer] * 4, 1, 0, 1) == [
        LayerPlan(input_from=IN_FORWARD, attention_from=3),
        LayerPlan(input_from=3, attention_from=3),
        LayerPlan(input_from=3, attention_from=3),
        LayerPlan(input_from=3, attention_from=NOT_STORED),
    ]


def test_offloaded_inputs_take_no_device_memory():
    layers = [keeping_attention(1, free_units=0)] * 6
    assert schedule(layers, 1, offloaded=0, free_at_end=9) is None
    assert [keep.input_from for keep in schedule(layers, 1, offloaded=6, free_at_end=9)] == [IN_FORWARD] * 6
