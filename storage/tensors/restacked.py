"""A weight whose layers are scattered through it, with each layer's bytes brought together."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.stacking import Stacking
from hloflow.storage.tensors.lazy import (
    Box,
    Elementwise,
    HeldTensor,
    LazyTensor,
    as_bytes,
    spilled,
)
from hloflow.storage.tensors.tiles import Tile, TiledTensor


@dataclass(frozen=True)
class Layers(LazyTensor):
    """A tensor for each row."""

    layers: Sequence[LazyTensor] = field(repr=False)

    def chunks(self) -> Iterator[memoryview]:
        return (chunk for layer in self.layers for chunk in layer.chunks())

    def rows(self, start: int, stop: int) -> Layers:
        return Layers(self.dtype, (stop - start, *self.shape[1:]), self.layers[start:stop])


def unpack(source: LazyTensor, stacking: Stacking) -> Layers:
    """Read a tensor once into a temporary file, from which any layer can then be read alone."""
    count, *rest = stacking.stored_shape
    # A reference turns the stored order back with `as_grid`, so the rows are numbered by it too.
    numbers = stacking.as_grid(np.arange(count).reshape(count, *[1] * len(rest)))
    pieces: list[tuple[int, tuple[int, ...], tuple[int, ...]]] = []

    def of_box(box: Box) -> Iterator[memoryview]:
        corner, values = box
        inner = tuple(at for axis, at in enumerate(corner) if axis not in stacking.axes)
        for place in np.ndindex(*(values.shape[axis] for axis in stacking.axes)):
            index = dict(zip(stacking.axes, place, strict=True))
            piece = values[(*(index.get(axis, slice(None)) for axis in range(values.ndim)), ...)]
            own = (
                corner[axis] + index[axis] if axis in index else 0 for axis in range(values.ndim)
            )
            pieces.append((int(numbers[tuple(own)]), inner, piece.shape))
            yield as_bytes(piece)

    data = spilled(itertools.chain.from_iterable(map(of_box, source.boxes(stacking.grid))))
    elements, tiles = data.view(dtypes.named(source.dtype).numpy), defaultdict(list)
    for row, corner, shape in pieces:
        piece, elements = elements[: math.prod(shape)], elements[math.prod(shape) :]
        tiles[row].append(Tile(corner, HeldTensor.of(piece.reshape(shape))))
    ordered = (sorted(tiles[row], key=lambda tile: tile.corner) for row in range(count))
    layers = [TiledTensor(source.dtype, tuple(rest), tuple(own)) for own in ordered]
    return Layers(source.dtype, stacking.stored_shape, layers)


def in_order(source: LazyTensor) -> LazyTensor:
    """The same tensor, for a source whose own parts lie side by side and are too large to hold."""
    return unpack(source, Stacking(shape=source.shape, grid=source.shape, axes=())).layers[0]


@dataclass(frozen=True)
class Restacked(LazyTensor):
    source: LazyTensor
    stacking: Stacking

    def chunks(self) -> Iterator[memoryview]:
        return unpack(self.source, self.stacking).chunks()


def by_layers(tensor: LazyTensor) -> Layers:
    """A stack as it is stored, read once so that its rows can be read in any order."""
    if isinstance(tensor, Restacked):
        return unpack(tensor.source, tensor.stacking)
    return unpack(tensor, Stacking(shape=tensor.shape, grid=tensor.shape, axes=(0,)))


def restacked(tensor: LazyTensor, stacking: Stacking | None) -> LazyTensor:
    """A source's tensor as it is stored, in place of any order that it was given before."""
    if isinstance(tensor, Elementwise):
        source = restacked(tensor.source, stacking)
        return replace(tensor, shape=source.shape, source=source)
    tensor = tensor.source if isinstance(tensor, Restacked) else tensor
    return Restacked(tensor.dtype, stacking.stored_shape, tensor, stacking) if stacking else tensor


@dataclass(frozen=True)
class Unstacked(LazyTensor):
    """A stored tensor as its source had it. Any part of it reads the whole."""

    stored: LazyTensor
    stacking: Stacking

    def read(self) -> Array:
        return self.stacking.as_source(self.stored.read())

    def chunks(self) -> Iterator[memoryview]:
        return map(as_bytes, self.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Array:
        return np.asarray(self.read()[key])
