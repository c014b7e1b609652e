"""Which elements of a weight are left after transposes, reshapes and slices. Pure arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hloflow.spec.dtypes import Shape
from hloflow.spec.stacking import Stacking


class Factor(NamedTuple):
    """So many steps of `stride` elements through the C-ordered weight."""

    size: int
    stride: int


@dataclass(frozen=True)
class View:
    """Each axis is a product of factors, outermost first. An axis of size 1 has none."""

    axes: tuple[tuple[Factor, ...], ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Shape) -> View:
        factors = (Factor(size, math.prod(shape[n + 1 :])) for n, size in enumerate(shape))
        return cls(tuple((factor,) if factor.size > 1 else () for factor in factors))

    @property
    def factors(self) -> list[Factor]:
        return _merged(itertools.chain(*self.axes))

    def transposed(self, order: Sequence[int]) -> View:
        return View(tuple(self.axes[axis] for axis in order), self.offset)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if the new axes cut across the old ones unevenly."""
        left, axes = self.factors[::-1], []
        for wanted in shape:
            own = []
            while wanted > 1:
                size, stride = left.pop()
                if max(size, wanted) % (taken := min(size, wanted)):
                    return None
                own.append(Factor(taken, stride * (size // taken)))
                left += [Factor(size // taken, stride)] * (size > taken)
                wanted //= taken
            axes.append(tuple(own))
        return View(tuple(axes), self.offset)

    def sliced(self, starts: Shape, sizes: Shape, steps: Shape) -> View | None:
        """None if what is taken of an axis isn't evenly spaced."""
        axes, offset = [], self.offset
        for factors, start, size, step in zip(self.axes, starts, sizes, steps, strict=True):
            merged = _merged(factors)
            inner, rest = math.prod(factor.size for factor in merged[1:]), start
            for factor in reversed(merged):
                rest, digit = divmod(rest, factor.size)
                offset += digit * factor.stride
            if size == 1:
                axes.append(tuple[Factor, ...]())
            elif inner == 1 or (step == 1 and not start % inner and not size % inner):
                outer = [Factor(size // inner, merged[0].stride * step)] * (size > inner)
                axes.append((*outer, *merged[1:]))
            else:
                return None
        return View(tuple(axes), offset)


def _merged(factors: Iterable[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for size, stride in factors:
        if merged and merged[-1].stride == size * stride:
            size *= merged.pop().size
        merged.append(Factor(size, stride))
    return merged


def in_stored_order(factors: Iterable[Factor]) -> list[Factor]:
    return sorted(factors, key=lambda factor: -factor.stride)


def as_rows(shape: Shape, views: Sequence[View]) -> tuple[Stacking, list[int]] | None:
    """A way to store a weight in which each view has just the elements of one row, and those rows.

    There is none unless the views are equal parts of one regular division of the weight.
    """
    kinds = {tuple(_merged(in_stored_order(view.factors))) for view in views}
    if len(kinds) != 1:
        return None
    kept = [(stride, stride * size) for size, stride in kinds.pop()]
    grid, strides = list[int](), list[int]()
    for axis, size in enumerate(shape):
        low = math.prod(shape[axis + 1 :])
        inside = {end for ends in kept for end in ends if low < end < low * size}
        for above, below in itertools.pairwise([low * size, *sorted(inside, reverse=True), low]):
            if above % below:
                return None
            grid.append(above // below)
            strides.append(below)
    axes = [
        axis
        for axis, stride in enumerate(strides)
        if grid[axis] > 1 and not any(low <= stride < high for low, high in kept)
    ]
    rows = []
    for view in views:
        row, rest = 0, view.offset
        for axis in axes:
            digit = view.offset // strides[axis] % grid[axis]
            row, rest = row * grid[axis] + digit, rest - digit * strides[axis]
        if rest:
            return None
        rows.append(row)
    return (Stacking(shape=shape, grid=tuple(grid), axes=tuple(axes)), rows) if axes else None
