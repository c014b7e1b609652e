"""Where to cut a sequence of ops: pure arithmetic on fingerprints, costs and widths.

Position `p` lies before op `p`. `widths[p]` is the bytes that are live there, infinite where no
cut can be made, and `costs[i]` is the weight bytes that op `i` reads.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_REPEAT_STAGES = 256
"""Longer runs of a repeat are grouped: each stage costs a call, and a check."""

_PERIODS_TRIED = 48
_SMALLEST_SHARE = 0.05


@dataclass(frozen=True)
class _PeriodicRun:
    """`fingerprints[start:stop]` has this period."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:
        return (self.stop - self.start) // self.period


def _likely_periods(fingerprints: Sequence[int]) -> list[int]:
    """The commonest distances between equal windows. Wide windows skip repeats inside a layer."""
    votes: Counter[int] = Counter()
    windows, width = list(fingerprints), 1
    while len(windows) > 1:
        last: dict[int, int] = {}
        for position, window in enumerate(windows):
            if window in last:
                votes[position - last[window]] += 1
            last[window] = position
        if len(last) == len(windows):
            break
        names: dict[tuple[int, int], int] = {}
        pairs = zip(windows, windows[width:], strict=False)
        windows, width = [names.setdefault(pair, len(names)) for pair in pairs], width * 2
    return [period for period, _ in votes.most_common(_PERIODS_TRIED)]


def _best_run(
    fingerprints: Sequence[int], heavy: Sequence[bool], lo: int, hi: int
) -> _PeriodicRun | None:
    """The tandem repeat that covers most, among those whose unit does real work."""
    part = np.array(fingerprints[lo:hi])
    runs = []
    for period in _likely_periods(fingerprints[lo:hi]):
        same = np.concatenate(([False], part[period:] == part[:-period], [False]))
        edges = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
        start, stop = edges[np.argmax(edges[:, 1] - edges[:, 0])].tolist()
        run = _PeriodicRun(lo + start, lo + stop + period, period)
        if run.count > 1 and any(heavy[run.start : run.start + period]):
            runs.append(run)
    return max(runs, key=lambda run: (run.count * run.period, -run.period), default=None)


def _cuts_of(run: _PeriodicRun, widths: Sequence[float]) -> list[int]:
    """One cut a period, at the narrowest phase; of equally narrow ones, that with most repeats."""

    def cuts(phase: int) -> range:
        return range(run.start + phase, run.stop + 1, run.period)

    def merit(phase: int) -> tuple[float, int]:
        # The same repeat is measured for every phase, as live values may grow from layer to layer.
        return widths[run.start + (phase or run.period)], -len(cuts(phase))

    usable = [phase for phase in range(run.period) if len(cuts(phase)) > 2]
    best = cuts(min(usable, key=merit))
    return list(best[:: math.ceil(len(best) / MAX_REPEAT_STAGES)])


def at_repeats(
    fingerprints: Sequence[int], heavy: Sequence[bool], widths: Sequence[float]
) -> list[int]:
    """Cuts that make each repetition of a block a stage of its own."""
    size = len(fingerprints)
    found: set[int] = set()
    pending = [(0, size)]
    while pending:
        lo, hi = pending.pop()
        run = _best_run(fingerprints, heavy, lo, hi)
        if run and run.count * run.period >= _SMALLEST_SHARE * size:
            cuts = _cuts_of(run, widths)
            found.update(cuts)
            pending += [(lo, cuts[0]), (cuts[-1], hi)]
    return sorted(cut for cut in found if 0 < cut < size and widths[cut] < math.inf)


def balanced(
    candidates: Sequence[int], costs: Sequence[int], widths: Sequence[float], parts: int
) -> list[int]:
    """`parts - 1` of the candidate cuts, or all, such that the heaviest part is lightest.

    Of the cuts that achieve that, each is the narrowest near an even share.
    """
    if len(candidates) < parts:
        return list(candidates)
    positions = [0, *candidates, len(costs)]
    running = [0, *itertools.accumulate(costs)]
    before = [running[position] for position in positions]
    end = len(positions) - 1

    def earliest_starts(cap: int) -> list[int]:
        """For each k, the earliest candidate from which k parts within `cap` reach the end."""
        starts = [end]
        for _ in range(parts):
            starts.append(bisect.bisect_left(before, before[starts[-1]] - cap))
        return starts

    cap = bisect.bisect_left(range(before[end] + 1), True, key=lambda c: not earliest_starts(c)[-1])
    starts = earliest_starts(cap)
    chosen, at = [], 0
    for left in range(parts - 1, 0, -1):
        reach = bisect.bisect_right(before, before[at] + cap) - 1
        allowed = range(max(at + 1, starts[left]), min(reach, end - left) + 1)
        share = (before[end] - before[at]) / (left + 1)
        miss = {index: abs(before[index] - before[at] - share) for index in allowed}
        near = min(miss.values()) + share / 20
        at = min((widths[positions[i]], miss[i], i) for i in allowed if miss[i] <= near)[2]
        chosen.append(positions[at])
    return chosen
