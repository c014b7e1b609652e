"""Which stages go on which group of devices, and what each device then holds. Pure arithmetic."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field, computed_field

from hloflow.spec.layout import Layout
from hloflow.spec.manifest import Memory
from hloflow.spec.signature import Record

Sizes = Mapping[Hashable, int]
"""Bytes on one device, by what they hold. What two stages share is held once."""


@dataclass(frozen=True)
class Cost:
    """What one stage puts on each device of its group."""

    name: str
    program: str
    weights: Sizes
    state: Sizes
    """Values that outlive the next stage: the function's inputs and outputs, so any KV cache."""
    argument_bytes: int
    passing_bytes: int
    """Its other inputs and outputs."""


class DeviceLoad(Record):
    """What each device of one group holds at its fullest."""

    devices: tuple[int, ...]
    stages: tuple[str, ...]
    weight_bytes: int
    state_bytes: int
    temporary_bytes: int
    """The largest stage's scratch space and activations, and every stage's code."""
    headroom_bytes: int | None
    """Negative for a shortfall, and None on a CPU."""

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.temporary_bytes


class Fit(Record):
    """A layout on one target."""

    target: str
    memory_bytes: int | None
    hosts: int
    measured: bool
    """Whether the figures are the compiler's; otherwise temporaries are estimated."""
    loads: tuple[DeviceLoad, ...]
    overfull: bool = Field(default=False, exclude=True)
    """Whether the compiler refused a stage, whatever the estimates say."""

    @property
    def fullest(self) -> DeviceLoad:
        return max(self.loads, key=lambda load: load.total_bytes)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fits(self) -> bool:
        return not self.overfull and (self.fullest.headroom_bytes or 0) >= 0


def _union(parts: Iterable[Sizes]) -> Sizes:
    """Two functions' values of one name are never held together, so the larger counts."""
    largest: dict[Hashable, int] = {}
    for key, size in (item for sizes in parts for item in sizes.items()):
        largest[key] = max(size, largest.get(key, 0))
    return largest


def union_bytes(parts: Iterable[Sizes]) -> int:
    return sum(_union(parts).values())


def balance(stages: Sequence[Sizes], groups: int) -> tuple[int, ...]:
    """The group of each stage, in runs, none empty: the fullest is as light as it can be.

    Among such placements it takes the most even one.
    """
    count = len(stages)
    loads: list[list[int]] = []  # loads[i][n] is what stages i to i + n hold.
    for start in range(count):
        seen: set[Hashable] = set()
        added = []
        for sizes in stages[start:]:
            added.append(sum(size for key, size in sizes.items() if key not in seen))
            seen.update(sizes)
        loads.append(list(itertools.accumulate(added)))

    def suffices(limit: int) -> bool:
        start = 0
        for _ in range(groups):
            start += bisect.bisect_right(loads[start], limit) if start < count else 0
        return start == count

    limits = sorted({load for row in loads for load in row})
    limit = limits[bisect.bisect_left(limits, True, key=suffices)]

    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for _ in range(groups):
        reached: dict[int, tuple[int, tuple[int, ...]]] = {}
        for start, (squares, lengths) in best.items():
            row = loads[start] if start < count else []
            for length, load in enumerate(row[: bisect.bisect_right(row, limit)], 1):
                found = (squares + load * load + length * length, (*lengths, length))
                reached[start + length] = min(found, reached.get(start + length, found))
        best = reached
    return tuple(group for group, length in enumerate(best[count][1]) for _ in range(length))


def place(costs: Mapping[str, Sequence[Cost]], devices: int, tensor_parallel: int) -> Layout:
    """It depends on no compiler, so that one placement serves all of a bundle's targets."""
    groups = devices // tensor_parallel
    if groups == 1:
        return Layout(devices=devices, tensor_parallel=tensor_parallel)
    # Functions that are cut alike are placed alike, so a weight or a cache is on one group.
    longest = max(costs.values(), key=len)
    alike = [name for name, stages in costs.items() if _cut_alike(stages, longest)]
    twins = zip(*(costs[name] for name in alike), strict=True)
    sizes = [_union({**c.weights, **c.state} for c in own) for own in twins]
    placement = dict.fromkeys(alike, balance(sizes, min(groups, len(longest))))
    for name in (name for name in costs if name not in alike):
        placed = (each for n in placement for each in zip(costs[n], placement[n], strict=True))
        homes = {key: group for cost, group in placed for key in cost.weights}
        placement[name] = _following(costs[name], homes, groups)
    placement = {name: placement[name] for name in costs}
    return Layout(devices=devices, tensor_parallel=tensor_parallel, placement=placement)


def _cut_alike(stages: Sequence[Cost], others: Sequence[Cost]) -> bool:
    pairs = zip(stages, others, strict=False)
    return len(stages) == len(others) and all(
        a.name == b.name or a.weights.keys() & b.weights.keys() for a, b in pairs
    )


def _following(
    stages: Sequence[Cost], homes: Mapping[Hashable, int], groups: int
) -> tuple[int, ...]:
    """Each stage goes where most of its weights are already, or else with the stage before."""
    found: list[int | None] = []
    for cost in stages:
        there = [
            sum(n for k, n in cost.weights.items() if homes.get(k) == g) for g in range(groups)
        ]
        found.append(there.index(max(there)) if any(there) else None)
    if not (known := [group for group in found if group is not None]):
        return balance([{**c.weights, **c.state} for c in stages], min(groups, len(stages)))
    placed = [known[0]]
    for group in found:
        placed.append(placed[-1] if group is None else group)
    return tuple(placed[1:])


def device_loads(
    costs: Mapping[str, Sequence[Cost]],
    layout: Layout,
    capacity: int | None,
    figures: Mapping[str, Memory] | int,
) -> tuple[DeviceLoad, ...]:
    """`figures` are the compiler's by program, or one estimate of a stage's temporaries."""
    members: list[list[Cost]] = [[] for _ in range(layout.groups)]
    for name, stages in costs.items():
        for position, cost in enumerate(stages):
            members[layout.group_of(name, position)].append(cost)
    loads = []
    for group, held in enumerate(members):
        weights = union_bytes(cost.weights for cost in held)
        state = union_bytes(cost.state for cost in held)
        if isinstance(figures, int):
            temporary = figures + max(cost.passing_bytes for cost in held)
        else:
            # A TPU pads arrays to whole tiles, which only the compiler's figure shows.
            weights += union_bytes(
                {c.name: max(figures[c.program].argument_bytes - c.argument_bytes, 0)} for c in held
            )
            code = sum(figures[program].code_bytes for program in {c.program for c in held})
            temporary = code + max(
                figures[c.program].temporary_bytes + c.passing_bytes for c in held
            )
        first = group * layout.tensor_parallel
        loads.append(
            DeviceLoad(
                devices=tuple(range(first, first + layout.tensor_parallel)),
                stages=tuple(dict.fromkeys(cost.name for cost in held)),
                weight_bytes=weights,
                state_bytes=state,
                temporary_bytes=temporary,
                headroom_bytes=capacity and capacity - weights - state - temporary,
            )
        )
    return tuple(loads)


def hosts_for(devices: int, per_host: int | None) -> int:
    return math.ceil(devices / (per_host or devices))
