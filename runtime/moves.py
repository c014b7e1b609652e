"""Reading a part of a weight that a reference has transposed, reshaped, sliced or cast.

NumPy makes the moves, so a reference shares no arithmetic with the code that cuts a bundle's
stages. It makes them first on an outline of the weight, which shows the rows that are needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hloflow.spec import dtypes
from hloflow.spec.dataflow import Move, Moved
from hloflow.spec.dtypes import Array, Shape
from hloflow.storage.tensors.lazy import as_bytes


def moved(array: Array, move: Move, copy: bool | None = None) -> Array:
    if move.kind == "transpose":
        return array.transpose(move.sizes)
    if move.kind == "reshape":
        return np.reshape(array, move.sizes, copy=copy)
    if move.kind == "slice":
        spans = zip(move.starts, move.sizes, move.steps, strict=True)
        return array[(*(slice(at, (at or 0) + size * step, step) for at, size, step in spans), ...)]
    return array.astype(dtypes.named(move.dtype).numpy, copy=False)


def read_moved(weight: Moved, shape: Shape, rows: Callable[[int, int], Array]) -> Array:
    """`shape` is the weight's as it is stored, and `rows` reads from one of its rows to another."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    view = outline = as_strided(np.zeros(1, np.uint8), shape, strides, writeable=False)
    moves = [move for move in weight.moves if move.kind != "convert"]
    if weight.stacking:
        view = weight.stacking.as_grid(outline)
        moves.insert(0, Move(kind="reshape", sizes=weight.stacking.shape))
    while moves:
        if not all(move.kind == "reshape" for move in moves[:2]) or len(moves) == 1:
            try:
                view = moved(view, moves[0], copy=False)
            except ValueError:  # This reshape needs a copy.
                break
        del moves[0]
    start = view.ctypes.data - outline.ctypes.data
    last = start + sum((n - 1) * step for n, step in zip(view.shape, view.strides, strict=True))
    held = rows(start // strides[0], last // strides[0] + 1)
    steps = [step * held.itemsize for step in view.strides]
    array = np.ndarray(
        view.shape, held.dtype, as_bytes(held), start % strides[0] * held.itemsize, steps
    )
    for move in (*moves, *(move for move in weight.moves if move.kind == "convert")):
        array = moved(array, move)
    return array
