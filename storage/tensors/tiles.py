"""A tensor that was saved as tiles, and is put together as it is read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError
from hloflow.spec.sizes import MIB
from hloflow.storage.tensors.lazy import LazyTensor, aligned_empty, as_bytes

_BAND_BYTES = 32 * MIB
_MOST_CELLS = 1 << 24
_HOLE = "leave a hole"


class Tile(NamedTuple):
    corner: Shape
    tensor: LazyTensor

    @property
    def box(self) -> list[range]:
        return [range(at, at + n) for at, n in zip(self.corner, self.tensor.shape, strict=True)]


@dataclass(frozen=True)
class TiledTensor(LazyTensor):
    tiles: tuple[Tile, ...]

    @classmethod
    def of(
        cls, name: str, url: str, dtype: str, shape: Shape, tiles: Iterable[Tile]
    ) -> TiledTensor:
        """Only if every element is in exactly one tile."""
        own = sorted((t for t in tiles if 0 not in t.tensor.shape), key=lambda tile: tile.corner)
        if fault := _fault(dtype, shape, own):
            raise InputError(
                f"the tiles of {name} in {url} {fault}",
                "A rank's file is missing, or the files are of different saves. Save it again.",
                incomplete=fault.startswith(_HOLE),
            )
        return cls(dtype, shape, tuple(own))

    def rows(self, start: int, stop: int) -> TiledTensor:
        kept = []
        for corner, tensor in self.tiles:
            first, last = max(start - corner[0], 0), min(stop - corner[0], tensor.shape[0])
            if first < last:
                part = tensor if last - first == tensor.shape[0] else tensor.rows(first, last)
                kept.append(Tile((corner[0] + first - start, *corner[1:]), part))
        return replace(self, shape=(stop - start, *self.shape[1:]), tiles=tuple(kept))

    def chunks(self) -> Iterator[memoryview]:
        if all(tile.tensor.shape[1:] == self.shape[1:] for tile in self.tiles):
            for tile in self.tiles:
                yield from tile.tensor.chunks()
            return
        height = max(_BAND_BYTES // dtypes.byte_size(self.dtype, self.shape[1:]), 1)
        for start in range(0, self.shape[0], height):
            part = self.rows(start, min(start + height, self.shape[0]))
            band = aligned_empty(part.shape, self.dtype)
            for tile in part.tiles:
                band[tuple(slice(side.start, side.stop) for side in tile.box)] = tile.tensor.read()
            yield as_bytes(band)


def _fault(dtype: str, shape: Shape, tiles: list[Tile]) -> str | None:
    """Every edge of a tile cuts the tensor, and each cell that this leaves is counted."""
    for corner, tensor in tiles:
        if (tensor.dtype, len(tensor.shape), len(corner)) != (dtype, len(shape), len(shape)):
            return "differ in their types or their numbers of axes"
    boxes = [tile.box for tile in tiles]
    if any(s.start < 0 or s.stop > n for box in boxes for s, n in zip(box, shape, strict=True)):
        return f"reach outside its shape, {list(shape)}"
    edges = [
        sorted({0, size, *itertools.chain(*((box[axis].start, box[axis].stop) for box in boxes))})
        for axis, size in enumerate(shape)
    ]
    if math.prod(map(len, edges)) > _MOST_CELLS:
        return "lie on no grid that ranks would make"
    places = [{edge: number for number, edge in enumerate(own)} for own in edges]
    counts = np.zeros([len(own) - 1 for own in edges], np.int32)
    for box in boxes:
        counts[
            tuple(slice(at[s.start], at[s.stop]) for at, s in zip(places, box, strict=True))
        ] += 1
    for cause, wrong in (("overlap", counts > 1), (_HOLE, counts == 0)):
        if wrong.any():
            cell = zip(edges, np.argwhere(wrong)[0], strict=True)
            return f"{cause} at {[own[number] for own, number in cell]}"
    return None
