"""Calls of a function that has several sizes: which size, and how a call is padded or divided."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hloflow.runtime.arguments import as_array
from hloflow.runtime.padding import Trims
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.wiring import Dimension, StagedFunction, sizes_of

Shapes = Mapping[str, tuple[int, ...]]

CPU_CALL_TOKENS, ACCELERATOR_CALL_TOKENS = 48, 256
"""Reading the weights once takes about as long as multiplying them by so many tokens."""


class Choice(NamedTuple):
    """One size of a function."""

    function: str
    rows: int
    tokens: int
    """The longest row that it holds."""
    cost: float


def cheapest_calls(
    lengths: Sequence[int], choices: Sequence[Choice]
) -> Iterator[tuple[str, slice]]:
    """The calls that take rows of these `lengths`, longest first, at the least cost in all."""
    count = len(lengths)
    costs, chosen = [0.0] * (count + 1), [choices[0]] * count
    for first in reversed(range(count)):
        costs[first], chosen[first] = min(
            (each.cost + costs[min(first + each.rows, count)], each)
            for each in choices
            if each.tokens >= lengths[first]
        )
    first = 0
    while first < count:
        yield chosen[first].function, slice(first, min(first + chosen[first].rows, count))
        first += chosen[first].rows


def work_of(function: StagedFunction) -> int:
    """The tokens of one call, or what stands for them."""
    return math.prod(size for name, size in function.sizes.items() if name != "slots")


def size_along(dimension: Dimension, shapes: Shapes) -> int | None:
    """None if no input has that dimension. It raises if they disagree."""
    found = {
        shapes[name][axis]: name
        for name, axes in dimension.inputs.items()
        for axis in axes
        if axis < len(shapes.get(name, ()))
    }
    if len(found) > 1:
        sizes = " and ".join(f"{size} in {name}" for size, name in found.items())
        raise InputError(f"the dimension {dimension.name} is {sizes}", "Give them the same size.")
    return next(iter(found), None)


def rows_of(arrays: Arrays, axes: Mapping[str, tuple[int, ...]], rows: slice) -> Arrays:
    """Those rows of each array that has `axes`, and the others whole."""

    def cut(name: str, array: Array) -> Array:
        return array[tuple(rows if n in axes[name] else slice(None) for n in range(array.ndim))]

    return {name: cut(name, a) if name in axes else a for name, a in arrays.items()}


def pad(
    function: StagedFunction, given: Mapping[str, Any], shapes: Shapes | None = None
) -> tuple[Arrays, Trims]:
    """Along each dimension that allows it. Spare rows are copies, so that the model takes them.

    `shapes` are those of all the call's inputs, if some aren't `given` here.
    """
    arrays, trims = {name: as_array(name, value) for name, value in given.items()}, Trims()
    shapes = shapes or _shapes(arrays)
    for dimension in (each for each in function.dimensions if each.allows):
        size, full = size_along(dimension, shapes), function.sizes[dimension.name]
        if not size or size >= full:
            continue
        for name in arrays.keys() & dimension.inputs.keys():
            more = [
                (0, (full - size) * (n in dimension.inputs[name])) for n in range(arrays[name].ndim)
            ]
            copies = dimension.allows == "splitting"
            arrays[name] = np.pad(arrays[name], more, "edge" if copies else "constant")
        for name, axes in dimension.outputs.items():
            trims.setdefault(name, {}).update(dict.fromkeys(axes, size))
    return arrays, trims


def _shapes(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


@dataclass(frozen=True)
class Sizes:
    """A function at each of its sizes, the largest first."""

    functions: Mapping[str, StagedFunction]
    call_tokens: int = CPU_CALL_TOKENS

    @classmethod
    def of(cls, functions: Mapping[str, StagedFunction], name: str, on_cpu: bool = True) -> Sizes:
        return cls(
            sizes_of(functions, name), CPU_CALL_TOKENS if on_cpu else ACCELERATOR_CALL_TOKENS
        )

    @property
    def largest(self) -> StagedFunction:
        return next(iter(self.functions.values()))

    @property
    def rows(self) -> Dimension | None:
        """The dimension along which a call may be divided."""
        return next((d for d in self.largest.dimensions if d.allows == "splitting"), None)

    def cost(self, name: str) -> int:
        return work_of(self.functions[name]) + self.call_tokens

    def holding(self, shapes: Shapes) -> str:
        """The cheapest size that takes inputs of these shapes in one call."""
        return min(self._candidates(shapes, None), key=self.cost)

    def calls(self, arrays: Arrays) -> list[tuple[str, Arrays]]:
        """Each call's function and its share of the inputs, not yet padded."""
        shapes, rows = _shapes(arrays), self.rows
        if not (rows and (count := size_along(rows, shapes))):
            return [(self.holding(shapes), arrays)]
        choices = [
            Choice(name, self.functions[name].sizes[rows.name], 0, self.cost(name))
            for name in self._candidates(shapes, rows)
        ]
        calls = cheapest_calls([0] * count, choices)
        return [(name, rows_of(arrays, rows.inputs, own)) for name, own in calls]

    def joined(self, pieces: Sequence[Arrays]) -> Arrays:
        """An output without the rows' dimension was shown to be the same for any rows."""
        axes = self.rows.outputs if self.rows and pieces[1:] else {}
        return {
            name: np.concatenate([own[name] for own in pieces], axes[name][0])
            if name in axes
            else a
            for name, a in pieces[0].items()
        }

    def _candidates(self, shapes: Shapes, divided: Dimension | None) -> list[str]:
        """Where the fault isn't a dimension's, the largest are left to explain it."""
        names = list(self.functions)
        for dimension in (each for each in self.largest.dimensions if each != divided):
            if (size := size_along(dimension, shapes)) is not None:
                own = {name: self.functions[name].sizes[dimension.name] for name in names}
                names = [
                    n for n in names if own[n] == size or (dimension.allows and 0 < size < own[n])
                ]
                if not names:
                    raise _no_size(dimension, size, sorted(set(own.values())))
        settled = self.largest.dimensions
        holding = [name for name in names if _holds(self.functions[name], shapes, settled)]
        longest = max(_others(self.functions[name], settled) for name in names)
        return holding or [n for n in names if _others(self.functions[n], settled) == longest]


def _others(function: StagedFunction, settled: Sequence[Dimension]) -> list[int]:
    named = {dimension.name for dimension in settled}
    return [size for name, size in function.sizes.items() if name not in named]


def _holds(function: StagedFunction, shapes: Shapes, settled: Sequence[Dimension]) -> bool:
    """Along the axes that aren't `settled`. A checkpoint's tokens are padded by its `lengths`."""
    short = {name for length in function.lengths for name in length.inputs}
    for spec in (spec for spec in function.inputs if spec.name in shapes):
        skipped = {axis for each in settled for axis in each.inputs.get(spec.name, ())}
        for axis, (size, full) in enumerate(zip(shapes[spec.name], spec.shape, strict=False)):
            pads = spec.name in short and axis == len(spec.shape) - 1 and size < (full or 0)
            if size != full and axis not in skipped and not pads:
                return False
    return True


def _no_size(dimension: Dimension, size: int, sizes: Sequence[int]) -> InputError:
    first, listed = next(iter(dimension.inputs)), ", ".join(map(str, sizes))
    cause = f"{first} has {dimension.name}={size}, and the bundle was compiled for {listed}"
    if not size:
        return InputError(cause, "Give at least one.")
    if not dimension.allows:
        cause += f": validation didn't show that padding along {dimension.name} changes no answer"
    elif dimension.allows == "padding":
        cause += (
            f": a call can't be divided along {dimension.name}, since its parts affect each other"
        )
    flag = "--batch " if dimension.name == "batch" else f"--size {dimension.name}="
    wanted = ",".join(map(str, sorted({*sizes, size})))
    return InputError(cause, f"Give one of those sizes, or convert the source with {flag}{wanted}.")
