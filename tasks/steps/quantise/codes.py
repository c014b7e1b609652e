"""One weight, read a band at a time, and written as a file of codes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import xxhash

from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError
from hloflow.spec.packing import VALUES, Packing
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes
from hloflow.storage.tensors.repacking import viewed
from hloflow.tasks.steps.quantise.quantising import CHECKSUM_BYTES, Quantising
from hloflow.tasks.steps.quantise.rounding import ErrorFeedback, quantise

_BAND_ELEMENTS = 1 << 17
"""A band of this size fits in the CPU's cache."""

_FEEDBACK_ELEMENTS = 1 << 23
"""Each column of a band takes a few calls, which many rows must share."""


def is_written(quantising: Quantising, name: str) -> bool:
    found = files.stat((file := quantising.file(name)).url)
    return bool(found and found.size == file.size)


def original_checksum(quantising: Quantising, name: str) -> str:
    file = quantising.file(name)
    return files.read_bytes(file.url, file.size - CHECKSUM_BYTES, CHECKSUM_BYTES).decode()


def write_codes(quantising: Quantising, name: str, feedback: ErrorFeedback | None) -> None:
    tensor, packing, state = quantising.weights[name], quantising.packings[name], xxhash.xxh3_128()
    height = max((_FEEDBACK_ELEMENTS if feedback else _BAND_ELEMENTS) // packing.grid[-1], 1)
    later: dict[str, list[Array]] = {role: [] for role in packing.parts if role != VALUES}
    with files.create(quantising.file(name).url) as writer:
        for band in _bands(tensor, packing, height, state.update):
            if not np.isfinite(rows := band.astype(np.float32)).all():
                raise InputError(
                    f"the weight {name} holds NaN or infinity, which --quantize can't store",
                    f"If that is meant, pass --unquantized '{name}'.",
                    weight=name,
                )
            parts = quantise(rows, packing, feedback)
            writer.write(as_bytes(parts[VALUES]))
            for role, kept in later.items():
                kept.append(parts[role])
        for kept in later.values():
            writer.write(as_bytes(np.concatenate(kept)))
        writer.write(state.hexdigest().encode())


def _bands(
    tensor: LazyTensor, packing: Packing, height: int, see: Callable[[memoryview], None]
) -> Iterator[Array]:
    """The rows of the grid. `see` is called with the tensor's own bytes, in order."""
    order, width = list(packing.order), packing.grid[-1]
    if order == sorted(order):
        flat = viewed(tensor, (math.prod(packing.grid[:-1]), width))
        slabs, order = flat.bands(height), [0, 1]
    else:
        slabs = iter([(0, tensor.read())]) if order[0] else tensor.bands(1)
    for _, slab in slabs:
        see(as_bytes(slab))
        rows = slab.transpose(order).reshape(-1, width)
        yield from (
            np.ascontiguousarray(rows[at : at + height]) for at in range(0, len(rows), height)
        )
