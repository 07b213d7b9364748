"""Prints a table of some cases' time and memory, with speeds relative to the case that is called "plain"."""

import math
import statistics

from common import MIB, print_header, print_row
from launch import one_peak, seconds_after_warm_up, timed_steps_that_fit


def beside_plain(title, base, changes, rounds):
    """`changes` has, for each case, the keys that it adds to `base`."""
    cases = {name: base | keys for name, keys in changes.items()}
    results = timed_steps_that_fit(cases, rounds)
    medians = {name: statistics.median(seconds_after_warm_up(steps)) for name, steps in results.items()}
    print_header(title, "Median, s", "Speed", "Peak, MiB", "First loss")
    points = {}
    for name, seconds in medians.items():
        peak = one_peak(name, cases[name]) / MIB
        speed = medians.get("plain", math.nan) / seconds
        points[name] = {"seconds": seconds, "peak": peak}
        print_row(name, f"{seconds:.1f}", f"{speed:.2f}", f"{peak:,.0f}", f"{results[name][0]['loss']:.5f}")
    return points
