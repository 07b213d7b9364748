"""Deals the documents of one optimizer step to the replicas' micro-batches, so that no replica waits long.

This is pure arithmetic. A bundle is named by its index, and a deal lists the bundles of each replica's micro-batches.
"""

import itertools
from collections.abc import Sequence

import numpy as np

Deal = list[list[list[int]]]  # The indices are the replica, the micro-batch and the bundle's number in it.
_GOOD_ENOUGH = 1.01


def deal(
    costs: Sequence[float],
    tokens: Sequence[int],
    rows: Sequence[Sequence[int]],
    replicas: int,
    micro_batches: int,
    max_length: int,
) -> Deal:
    """Returns a deal of all bundles in which the busiest replica has a low cost.

    `rows` lists the bundles of each of the step's rows. No micro-batch is empty, or has more `tokens` than its number
    of rows can hold.
    """

    def cost_of(bundles: list[int]) -> float:
        return sum(costs[bundle] for bundle in bundles)

    def busiest(candidate: Deal) -> float:
        return max(sum(map(cost_of, own)) for own in candidate)

    rows_in_micro_batch = len(rows) // (replicas * micro_batches)
    row_costs = [cost_of(list(row)) for row in rows]
    of_rows = _costliest_first(row_costs, [1] * len(rows), replicas, micro_batches, rows_in_micro_batch, False)
    assert of_rows is not None  # Whole rows always fit.
    best = [[[bundle for row in part for bundle in rows[row]] for part in own] for own in of_rows]

    # If the rows are full, all replicas get equally many tokens, and only what a bundle costs beyond those matters.
    cheapest_token = min(cost / count for cost, count in zip(costs, tokens, strict=True))
    beyond_tokens = [cost - cheapest_token * count for cost, count in zip(costs, tokens, strict=True)]
    good_enough = _GOOD_ENOUGH * max(sum(costs) / replicas, max(costs))
    capacity = rows_in_micro_batch * max_length
    for packs_tightly, weights in itertools.product((False, True), (costs, beyond_tokens)):
        if busiest(best) <= good_enough:
            break
        candidate = _costliest_first(weights, tokens, replicas, micro_batches, capacity, packs_tightly)
        if candidate is not None:
            best = min(best, candidate, key=busiest)
    # Under ZeRO-2 and ZeRO-3 the replicas meet in every micro-batch, so their costly ones should coincide.
    return [sorted(own, key=cost_of, reverse=True) for own in best]


def _costliest_first(
    costs: Sequence[float], sizes: Sequence[int], replicas: int, micro_batches: int, capacity: int, packs_tightly: bool
) -> Deal | None:
    """Gives each item, by falling cost, to the least busy replica that has room. Returns None if one finds no room.

    There it joins the cheapest micro-batch, or if it `packs_tightly` the fullest, which leaves room for long items.
    """
    parts: list[list[int]] = [[] for _ in range(replicas * micro_batches)]
    free = np.full(len(parts), capacity)
    part_costs = np.zeros((replicas, micro_batches))
    for item in sorted(range(len(costs)), key=lambda item: (-costs[item], -sizes[item])):
        if free.max() < sizes[item]:
            if not _gather_room(parts, free, sizes, sizes[item]):
                return None
            part_costs.flat[:] = [sum(costs[other] for other in part) for part in parts]
        has_room = (free >= sizes[item]).reshape(replicas, micro_batches)
        replica = np.where(has_room.any(1), part_costs.sum(1), np.inf).argmin()
        preference = free.reshape(replicas, micro_batches) if packs_tightly else part_costs
        index = replica * micro_batches + np.where(has_room[replica], preference[replica], np.inf).argmin()
        parts[index].append(item)
        free[index] -= sizes[item]
        part_costs.flat[index] += costs[item]

    for part in parts:
        if not part:  # Every micro-batch must run. The last item of the fullest one is among the cheapest.
            part.append(max(parts, key=len).pop())
    return [parts[first : first + micro_batches] for first in range(0, len(parts), micro_batches)]


def _gather_room(parts: list[list[int]], free: np.ndarray, sizes: Sequence[int], needed: int) -> bool:
    """Trades items between parts until the emptiest part has `needed` free. Tells whether that has worked.

    Packed rows are nearly full, so the last items of a step fit only if the scraps of room come together.
    """
    target = int(free.argmax())
    for other in np.argsort(-free, kind="stable"):
        while other != target and free[target] < needed and parts[target] and parts[other]:
            gains = np.subtract.outer([sizes[item] for item in parts[target]], [sizes[item] for item in parts[other]])
            gains[gains > free[other]] = 0
            given, taken = np.unravel_index(gains.argmax(), gains.shape)
            if gains[given, taken] <= 0:
                break
            parts[target][given], parts[other][taken] = parts[other][taken], parts[target][given]
            free[target] += gains[given, taken]
            free[other] -= gains[given, taken]
    return bool(free[target] >= needed)
