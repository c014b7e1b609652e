"""Where a dimension that is split over devices goes as it passes through an op."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxlib.mlir.dialects import stablehlo

from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Op, shape_of

DOTS = op_names("dot dot_general")
_MIX_ELEMENTS = op_names(
    "sort reverse reduce_window fft cholesky triangular_solve while case if convolution gather "
    "scatter select_and_scatter"
)
_WINDOWS = op_names("slice concatenate pad dynamic_slice dynamic_update_slice")


class Stop(enum.Enum):
    """Why a split can't pass."""

    SUMMED = "a matmul contracts it"
    UNEVEN = "it becomes heads that the devices don't divide"
    CUT = "it is sliced or joined, as a fused projection is"
    MIXED = "an op needs all of it"


@dataclass(frozen=True)
class Product:
    """A matmul's dimensions, for its left and its right operand."""

    batch: tuple[Sequence[int], Sequence[int]]
    contracted: tuple[Sequence[int], Sequence[int]]
    free: tuple[Sequence[int], Sequence[int]]

    @classmethod
    def of(cls, op: Op) -> Product:
        ranks = [len(shape_of(operand)) for operand in op.operands]
        batch: tuple[Sequence[int], Sequence[int]] = ([], [])
        contracted = ([ranks[0] - 1], [0])
        if op.name == "stablehlo.dot_general":
            numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
            batch = (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions)
            contracted = (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions)
        left, right = (
            [d for d in range(ranks[side]) if d not in (*batch[side], *contracted[side])]
            for side in (0, 1)
        )
        return cls(batch, contracted, (left, right))

    def result_dimension(self, side: int, dimension: int) -> int | Stop:
        if dimension in self.contracted[side]:
            return Stop.SUMMED
        if dimension in self.batch[side]:
            return self.batch[side].index(dimension)
        return len(self.batch[0]) + side * len(self.free[0]) + self.free[side].index(dimension)


def follow(op: Op, position: int, dimension: int, parts: int) -> int | Stop:
    """The dimension of `op`'s results that is split, if this one of an operand is."""
    if op.name == "stablehlo.gather" and position == 1 and max(op.attributes["slice_sizes"]) == 1:
        # Each index becomes one number of a code book.
        return dimension if shape_of(op.operands[1]) == shape_of(op.result) else Stop.MIXED
    if position >= len(op.operands) or not len(op.results) or op.name in _MIX_ELEMENTS:
        return Stop.MIXED
    before, after = shape_of(op.operands[position]), shape_of(op.results[0])
    if op.name in DOTS:
        return Product.of(op).result_dimension(position, dimension)
    if op.name == "stablehlo.reshape":
        return _reshaped(before, after, dimension, parts)
    if op.name == "stablehlo.transpose":
        return list(op.attributes["permutation"]).index(dimension)
    if op.name == "stablehlo.broadcast_in_dim":
        return int(list(op.attributes["broadcast_dimensions"])[dimension])
    if op.name == "stablehlo.reduce":
        reduced = list(op.attributes["dimensions"])
        kept = dimension - sum(other < dimension for other in reduced)
        return Stop.MIXED if dimension in reduced else kept
    if op.name in _WINDOWS:
        return dimension if before[dimension] == after[dimension] else Stop.CUT
    return dimension if before == after else Stop.MIXED


def _reshaped(before: list[int], after: list[int], dimension: int, parts: int) -> int | Stop:
    """A split survives as the leading factor of a dimension."""
    if dimension >= 2 and after == [*before[:dimension], 1, *before[dimension:]]:
        return Stop.UNEVEN  # A single head, as in multi-query attention.
    outer = math.prod(before[:dimension])
    for index, size in enumerate(after):
        if size > 1 and math.prod(after[:index]) == outer:
            if size % parts == 0:
                return index
            # As [3, heads, width], a fused projection's leading factor isn't its heads.
            return Stop.CUT if size <= 3 and len(after) - index > 2 else Stop.UNEVEN
    return Stop.CUT


def looks_up_rows(op: Op) -> bool:
    """Whether the op is an embedding lookup: whole rows of a matrix, by index."""
    if op.name != "stablehlo.gather" or len(table := shape_of(op.operands[0])) != 2:
        return False
    return list(op.attributes["slice_sizes"]) == [1, table[1]]
