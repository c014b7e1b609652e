"""How a packed weight is made from its parts, each of which is stored as a tensor of its own.

In f32, `weight = (code - zero) * scale + offset`, and that is rounded once to the weight's type.
With a `book`, `book[code]` takes the place of the code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import model_validator

from hloflow.spec.signature import Record, optional

Code = Literal["uint4", "uint8", "int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
Role = Literal["values", "scales", "zeros", "groups", "book", "offset"]

VALUES: Role = "values"


class Packing(Record):
    """A weight whose parts are stored as `NAME.values`, `NAME.scales` and so on."""

    dtype: str
    shape: tuple[int, ...]
    code: Code
    """`values` holds their bytes. Two 4-bit codes share one, and the first is in its low half.

    A stored row may have spare bytes at its end.
    """
    grid: tuple[int, ...]
    """How the codes lie: `weight.transpose(order).reshape(grid)`."""
    order: tuple[int, ...]
    block: tuple[int, ...]
    """Along each axis of the grid, how many codes share a scale and a zero. The last may be short.

    A scale that is a uint8 `e` stands for `2 ** (e - 127)`.
    """
    parts: tuple[Role, ...]
    """With `groups`, column `k` has the scale `groups[k]`, whatever its place."""
    zero: int = optional(0)
    """Where it is the same throughout, and so has no part."""
    scales: Packing | None = optional()
    """Set where the scales are packed in turn, as `NAME.scales.values` and so on."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        fits = math.prod(self.grid) == math.prod(self.shape) and len(self.block) == len(self.grid)
        if not fits or sorted(self.order) != list(range(len(self.shape))) or 0 in self.block:
            raise ValueError("a packed weight's grid, blocks or order don't fit its shape")
        return self

    @property
    def paths(self) -> list[str]:
        """Of the parts that are stored, after the weight's name and a dot."""
        inner = [f"scales.{path}" for path in self.scales.paths] if self.scales else ["scales"]
        return [path for role in self.parts for path in (inner if role == "scales" else [role])]

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return blocks_of(self.grid, self.block)

    @property
    def ordered_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def back(self) -> list[int]:
        """The transposition that undoes `order`."""
        return [self.order.index(axis) for axis in range(len(self.order))]

    def stacked(self, count: int) -> Packing:
        """So many weights along a new first axis, which each of the parts gets too."""
        return self.replace(
            shape=(count, *self.shape),
            grid=(count, *self.grid),
            order=(0, *(axis + 1 for axis in self.order)),
            block=(1, *self.block),
            scales=self.scales and self.scales.stacked(count),
        )

    def transposed(self) -> Packing:
        """The weight with its last two axes swapped, from the same parts."""
        swap = [*range(len(self.shape) - 2), len(self.shape) - 1, len(self.shape) - 2]
        shape, order = tuple(self.shape[a] for a in swap), tuple(swap[a] for a in self.order)
        return self.replace(shape=shape, order=order)


def blocks_of(grid: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(grid, block, strict=True))


def part_name(weight: str, path: str = VALUES) -> str:
    return f"{weight}.{path}"
