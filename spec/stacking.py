"""How a weight that is stacked by layer is stored, when its layers aren't along its first axis."""

from __future__ import annotations

import math

from hloflow.spec.dtypes import Array
from hloflow.spec.signature import Record


class Stacking(Record):
    """The stored tensor has a row for each layer, so that a layer's bytes lie together.

    It is the source's tensor reshaped to `grid`, with `axes` moved to the front and made one.
    """

    shape: tuple[int, ...]
    """The source's."""
    grid: tuple[int, ...]
    """The same, unless the program splits an axis to find the layers."""
    axes: tuple[int, ...]
    """Those of `grid` that count the layers."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        rest = (size for axis, size in enumerate(self.grid) if axis not in self.axes)
        return (math.prod(self.grid[axis] for axis in self.axes), *rest)

    @property
    def reorders(self) -> bool:
        """Whether the stored tensor differs from the source's at all."""
        return self.axes != (0,) or self.grid != self.shape

    def as_grid(self, stored: Array) -> Array:
        """A view of the stored array, with its elements in the source's order."""
        apart = stored.reshape(*(self.grid[axis] for axis in self.axes), *stored.shape[1:])
        rest = (axis for axis in range(len(self.grid)) if axis not in self.axes)
        order = [*self.axes, *rest]
        return apart.transpose([order.index(axis) for axis in range(len(order))])

    def as_source(self, stored: Array) -> Array:
        return self.as_grid(stored).reshape(self.shape)
