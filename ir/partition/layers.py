"""Finding layers by the weights that they read: pure arithmetic, as in `boundaries`.

Repeats alone can't tell where a layer ends if layers of several kinds take turns, or if a kind
occurs only once. The rows of stacked weights can, and so can names such as `layers_3`.
"""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from hloflow.spec.wiring import Operand

_LAYER = r"(?:^|[./])(?:\w+_)?(?:layers?|blocks?)"
_NUMBERED, _UNNUMBERED = re.compile(rf"{_LAYER}[_./]\d+(?=[./])"), re.compile(rf"{_LAYER}(?=[./])")
_FEWEST_WEIGHTS = 4


@dataclass(frozen=True)
class Read:
    """The op at a position reads a weight."""

    position: int
    weight: Operand
    size: float
    trip: str
    """Which trip of which unrolled loop the op is from, if any."""


@dataclass
class Group:
    """The ops from the first that reads one of a layer's weights to the last."""

    reads: list[Read]
    is_layer: bool

    @property
    def first(self) -> int:
        return self.reads[0].position

    @property
    def last(self) -> int:
        return self.reads[-1].position

    @property
    def rows(self) -> set[int]:
        return {read.weight.index for read in self.reads if read.weight.index is not None}


def _layer_name(weight: str) -> str:
    found = _NUMBERED.search(weight) or _UNNUMBERED.search(weight)
    return weight[: found.end()] if found else ""


def groups_of(reads: Sequence[Read], heavy: Sequence[bool]) -> list[Group]:
    """In order. The weights of no layer, such as an embedding, are grouped between the layers."""
    trips: dict[Operand, set[str]] = defaultdict(set)
    for read in reads:
        trips[read.weight].add(read.trip)
    # In a layer that has whole weights of its own, rows are its experts or its fused projections.
    own = {_layer_name(w.name) for w in trips if w.index is None and _NUMBERED.search(w.name)}
    found: dict[object, Group] = {}
    for read in reads:
        name, row = _layer_name(read.weight.name), read.weight.index
        if not name and row is None and len(trips[read.weight]) > 1:
            continue
        key = name, None if name in own else row, read.trip
        is_layer = key != ("", None, "")
        found.setdefault(key if is_layer else read.position, Group([], is_layer)).reads.append(read)
    groups = _joined(list(found.values()))
    for group in groups:
        group.is_layer &= any(heavy[group.first : group.last + 1])
    return [part for group in _joined(groups, others=True) for part in _divided(group)]


def _joined(groups: list[Group], *, others: bool = False) -> list[Group]:
    """Those that overlap are one, and with `others` so are neighbours that aren't layers."""
    joined = groups[:1]
    for group in groups[1:]:
        before = joined[-1]
        is_layer = before.is_layer or group.is_layer
        if group.first <= before.last or (others and not is_layer):
            reads = sorted(before.reads + group.reads, key=lambda read: read.position)
            joined[-1] = Group(reads, is_layer)
        else:
            joined.append(group)
    return joined


def _divided(group: Group) -> list[Group]:
    """One row may hold several layers, as in Gemma 2. Their weights then repeat in size."""
    reads, sizes = group.reads, [read.size for read in group.reads]
    for period in range(_FEWEST_WEIGHTS, len(reads) // 2 + 1) if group.rows else ():
        if sizes[:period] * (len(reads) // period) == sizes and len(set(sizes)) > 1:
            parts = [Group(reads[at : at + period], True) for at in range(0, len(reads), period)]
            return _joined(parts) if group.is_layer else [group]
    return [group]


def are_apart(groups: Sequence[Group], cuts: Sequence[int]) -> bool:
    """Whether these cuts give each layer one stage, which it shares with no other group."""
    ends = [(bisect.bisect_right(cuts, g.first), bisect.bisect_right(cuts, g.last)) for g in groups]
    whole = all(
        first == last for group, (first, last) in zip(groups, ends, strict=True) if group.is_layer
    )
    return whole and all(before[1] < after[0] for before, after in itertools.pairwise(ends))


def between(
    groups: Sequence[Group],
    fingerprints: Sequence[int],
    widths: Sequence[float],
    borders: Collection[int],
) -> list[int]:
    """Cuts around each layer: at the `borders` of a loop's trips, or where least is live."""
    end = len(fingerprints)
    ends = [Group([replace(groups[0].reads[0], position=at)], False) for at in (-1, end)]
    edges = [ends[0], *groups, ends[1]]
    cuts, tails = [], list[Sequence[int]]()
    for before, after in itertools.pairwise(edges):
        if not (before.is_layer or after.is_layer):
            continue
        gap: Sequence[int] = range(before.last + 1, after.first + 1)
        gap = (known := [position for position in gap if position in borders]) or gap
        least = min(widths[position] for position in gap)
        narrowest = [position for position in gap if widths[position] == least]
        if after.is_layer:
            cut = narrowest[-1]
            tails += [fingerprints[before.last : cut]] * before.is_layer
        else:  # It ends as an earlier layer does, so that the two are one program.
            ahead = fingerprints[before.last : after.first]
            alike = (before.last + len(tail) for tail in tails if ahead[: len(tail)] == tail)
            cut = narrowest[0] if known else max(alike, default=narrowest[0])
        cuts.append(cut)
    return [cut for cut in cuts if 0 < cut < end and widths[cut] < math.inf]


def titles(groups: Sequence[Group]) -> dict[int, str]:
    """For a model with stacked weights, each layer's name by the position of its first read."""
    layers = [group for group in groups if group.is_layer]
    if not any(group.rows for group in layers):
        return {}
    rows = [min(group.rows, default=-1) for group in layers]
    numbers = rows if sorted(rows) == list(range(len(rows))) else range(len(rows))
    return {group.first: f"layer {n}" for group, n in zip(layers, numbers, strict=True)}
