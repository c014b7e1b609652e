"""What a scan leaves: the module with a marker in place of each large constant."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError
from hloflow.spec.sizes import KIB
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.storage.tensors.encodings import BitTensor, HexTensor, NarrowTensor
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor

SMALL_BYTES = KIB
"""Smaller constants are left to the stock parser."""

MARKER = re.compile(r"dense_resource<hloflow_(\d+)(?:_\d+)?>")
"""An attribute with no data that stands for a payload. MLIR adds a suffix to a name it has seen."""

_LARGEST_OP_ATTRIBUTE = 256 * KIB


@dataclass(frozen=True)
class Payload:
    """A constant's data, still in the file."""

    tensor: LazyTensor
    encoding: Literal["hex", "list", "bytes"]
    written: ByteRange
    """The data for the stock parser, found from where it ends; `tensor` goes by where it starts."""
    name: str | None = None
    """The key of its resource, if it is one."""


@dataclass(frozen=True)
class Skeleton:
    kind: str
    data: bytes = field(repr=False)
    """Text with the source's own line numbers, or bytecode."""
    payloads: tuple[Payload, ...]


def type_text(dtype: str, shape: Shape) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{dtypes.named(dtype).mlir}>"


def literal(tensor: LazyTensor) -> str:
    """The tensor as an attribute's text, without its type."""
    digits = "".join(chunk.hex() for chunk in tensor.chunks())
    return f'dense<"0x{digits}">' if digits else "dense<>"


def stand_in(payload: Payload, payloads: list[Payload]) -> str:
    """Record a payload, and give what takes its place: a marker, or else the data itself."""
    payloads.append(payload)
    tensor = payload.tensor
    # Verifiers read paddings and replica groups, which are such tables, and crash on a marker.
    table = tensor.dtype == "int64" and len(tensor.shape) <= 2
    if tensor.nbytes < (_LARGEST_OP_ATTRIBUTE if table else SMALL_BYTES) and (
        table or not payload.name or not tensor.nbytes
    ):
        return literal(tensor)
    return f"dense_resource<hloflow_{len(payloads) - 1}>"


def stored_tensor(dtype: str, shape: Shape, data: RawTensor | HexTensor, where: str) -> LazyTensor:
    """The tensor that a payload's bytes hold."""
    needed = dtypes.byte_size(dtype, shape)
    if data.nbytes == needed:
        tensor = replace(data, dtype=dtype, shape=shape)
        return NarrowTensor(dtype, shape, tensor) if dtypes.named(dtype).bits < 8 else tensor
    if dtype == "bool" and data.nbytes == (math.prod(shape) + 7) // 8:
        return BitTensor(dtype, shape, data)
    raise wrong_length(where, f"{data.nbytes} bytes", type_text(dtype, shape), needed)


def wrong_length(where: str, has: str, type_name: str, needs: int) -> InputError:
    return InputError(
        f"{where}: a constant holds {has}, but its type {type_name} needs {needs}",
        "The file is damaged or was edited. Export it again.",
    )


def elided(where: str) -> InputError:
    return InputError(
        f"{where}: a constant was elided when the module was saved, so its values aren't there",
        "Save it again in full: without --mlir-elide-elementsattrs-if-larger, "
        "--mlir-elide-resource-strings-if-larger or large_elements_limit.",
    )


def truncated(where: str, inside: str) -> InputError:
    return InputError(
        f"{where}: the file is truncated: it ends inside {inside}",
        "Finish the download or the copy, or export it again.",
    )
