"""A function as steps that pass values to each other: what `runtime/evaluate.py` runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from hloflow.spec.signature import Record
from hloflow.spec.stacking import Stacking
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


class Move(Record):
    """An op that a reference's host does itself, in place of a program."""

    kind: Literal["transpose", "reshape", "slice", "convert"]
    sizes: tuple[int, ...] = ()
    """The result's shape, or for a transpose the order of the axes."""
    dtype: str = ""
    starts: tuple[int | None, ...] = ()
    """None for each that the step takes, after the value that it slices."""
    steps: tuple[int, ...] = ()
    whole: tuple[int, ...] = ()
    """The shape of what is sliced."""


class Moved(Operand):
    """A weight that is still unread, and what is to be done to it when it is read."""

    stacking: Stacking | None = None
    """The moves start from the source's order, and this says how it is stored."""
    moves: tuple[Move, ...] = ()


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
    steps: tuple[Call[Callee] | Loop[Callee], ...]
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
