"""A function as steps that pass values to each other: what `runtime/evaluate.py` runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from hloflow.spec.wiring import Operand, StagedFunction

Callee = TypeVar("Callee")
Keys = tuple[Hashable, ...]
"""Names of values, distinct across all the blocks of a function."""


@dataclass(frozen=True)
class Call(Generic[Callee]):
    """A stage, a piece or one op. Only whoever runs it knows what its `callee` is."""

    callee: Callee = field(repr=False)
    inputs: Keys
    outputs: Keys


@dataclass(frozen=True)
class Row:
    """`inputs[0][i:i + 1]` of a weight, where `i` is `fixed` or else `inputs[1]`."""

    inputs: Keys
    outputs: Keys
    fixed: int | None


@dataclass(frozen=True)
class Loop(Generic[Callee]):
    """A `while`. Its operands come first in `inputs`, then what its regions capture."""

    probe: str
    inputs: Keys
    outputs: Keys
    condition: Dataflow[Callee]
    body: Dataflow[Callee]


@dataclass(frozen=True)
class Dataflow(Generic[Callee]):
    arguments: Keys
    steps: tuple[Call[Callee] | Row | Loop[Callee], ...]
    results: Keys
    labels: Mapping[Hashable, str] = field(default_factory=dict)
    """The watched values' probes; in a loop's body, without the loop's name and the iteration."""

    @functools.cached_property
    def releases(self) -> list[list[Hashable]]:
        """For each step, the block's own values that nothing needs after it."""
        last = {key: n for n, step in enumerate(self.steps) for key in step.inputs + step.outputs}
        own = {*self.arguments, *(key for step in self.steps for key in step.outputs)}
        found: list[list[Hashable]] = [[] for _ in self.steps]
        for key in own.intersection(last).difference(self.results):
            found[last[key]].append(key)
        return found


def one_call(callee: Callee, arguments: int, results: int) -> Dataflow[Callee]:
    taken, made = tuple(range(arguments)), tuple(range(arguments, arguments + results))
    return Dataflow(taken, (Call(callee, taken, made),), made)


def of_stages(
    function: StagedFunction, callee: Callable[[int], Callee]
) -> tuple[Dataflow[Callee], list[Operand]]:
    """A call for each stage, given by its number; and the inputs and weights that they take."""
    steps, taken, labels = [], {}, dict[Hashable, str]()
    for number, stage in enumerate(function.stages):
        reads = tuple(a.name if a.kind == "value" else a.key for a in stage.arguments)
        made = tuple(stage.makes)
        steps.append(Call(callee(number), reads, made))
        taken.update({a.key: a for a in stage.arguments if a.kind != "value"})
        labels.update(zip(made, made, strict=True))
    return Dataflow(tuple(taken), tuple(steps), function.results, labels), list(taken.values())
