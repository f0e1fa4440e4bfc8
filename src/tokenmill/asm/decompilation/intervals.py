"""How sure a rate is."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

Interval = tuple[float, float]

_Z = 1.959964


def interval(successes: Sequence[bool], groups: Sequence[Hashable]) -> Interval:
    """Wilson's 95% interval for the share of successes.

    Trials of one group, such as a function's four levels, tend to succeed together. So they count
    for as many independent trials as would have the variance seen between the groups.
    """
    trials, sizes = len(successes), Counter(groups)
    wins = Counter(group for group, success in zip(groups, successes, strict=True) if success)
    rate = wins.total() / trials
    variance = sum((wins[group] - rate * size) ** 2 for group, size in sizes.items()) / trials**2
    n = min(trials, rate * (1 - rate) / variance) if variance > 1e-18 else len(sizes)
    middle, scale = rate + _Z**2 / (2 * n), 1 + _Z**2 / n
    half = _Z * math.sqrt(rate * (1 - rate) / n + _Z**2 / (4 * n**2))
    return round((middle - half) / scale, 6) + 0.0, round((middle + half) / scale, 6)


def rate_cells(trials: int, *rates: tuple[int, Interval]) -> list[object]:
    """For a table: the number of trials, then each count's share with its interval."""
    shown = (f"{n / trials:.1%} ({low * 100:.1f}-{high * 100:.1f})" for n, (low, high) in rates)
    return [trials, *shown]
