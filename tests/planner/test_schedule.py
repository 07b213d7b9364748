"""The dynamic program, against trying every schedule."""

import itertools
import random

import pytest

from deepspeed_alst.activations.plan import FORWARD, NEVER, Keep, Plan, Tiling
from deepspeed_alst.planner.schedule import Link, schedule

TILING = Tiling(True, True, None)


def seconds_and_fit(keeps, links, size, free_at_end):
    """By following what backward does."""
    keeps = [keep if link.attention else Keep(False, keep.input_from) for keep, link in zip(keeps, links, strict=True)]
    total, fits = 0, size * (sum(keep.input_from == FORWARD for keep in keeps)) <= free_at_end
    inputs, attentions = {at for at, keep in enumerate(keeps) if keep.input_from == FORWARD}, set()
    for layer, reruns, attends, new_inputs, new_attentions in Plan(tuple(keeps), TILING).visits():
        link, inputs, attentions = (
            links[layer],
            {*inputs, *new_inputs} - {layer},
            {*attentions, *new_attentions} - {layer},
        )
        total += sum(links[index].rerun for index, _ in reruns) + link.attend * attends
        taken = size * len(inputs) + sum(links[index].attention for index in attentions)
        fits &= taken <= (link.free if attends else link.free_with_attention)
    return total, fits


@pytest.mark.parametrize("seed", range(12))
def test_no_way_to_store_inputs_is_faster(seed):
    generator, count, size = random.Random(seed), 5, 2
    free, links = generator.randint(2, 9), []
    for _ in range(count):
        attend, rest, is_dropped = generator.randint(1, 9), generator.randint(1, 9), generator.random() < 0.6
        links.append(Link(rest + attend, attend, 3, free, free - 1) if is_dropped else Link(rest, 0, 0, free, free))
    ours, fits = seconds_and_fit(schedule(links, size, 0, free + size), links, size, free + size)
    inputs = [[FORWARD], *([FORWARD, *range(at, count)] for at in range(1, count))]
    others = (
        seconds_and_fit([Keep(False, at, NEVER) for at in stores], links, size, free + size)
        for stores in itertools.product(*inputs)
    )
    assert fits and ours <= min(seconds for seconds, it_fits in others if it_fits)


def test_segments_grow_toward_the_front():
    """With 35 vectors beside those of the layer in backward, 32 layers keep each attention output and 5 inputs."""
    links = [Link(1, 0, 0, 35 - at, 35 - at) for at in range(32)]
    starts = [at for at, keep in enumerate(schedule(links, 1, 0, 99)) if keep.input_from == FORWARD]
    lengths = [stop - start for start, stop in itertools.pairwise([*starts, 32])]
    assert len(lengths) == 5 and lengths[-3:] == [7, 3, 1]


def test_a_rerun_stores_attention_s_output_where_there_is_room():
    links = [Link(10, 9, 1, 6, 6)] * 4
    assert schedule(links, 1, 0, 1) == [
        Keep(False, FORWARD, 3),
        Keep(False, 3, 3),
        Keep(False, 3, 3),
        Keep(False, 3, NEVER),
    ]


def test_inputs_that_leave_the_device_take_no_room():
    links = [Link(1, 0, 0, 0, 0)] * 6
    assert schedule(links, 1, 0, 9) is None
    assert [keep.input_from for keep in schedule(links, 1, 6, 9)] == [FORWARD] * 6
