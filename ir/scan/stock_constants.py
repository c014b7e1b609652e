"""One constant as MLIR's own parser decodes it, a block at a time.

Nothing here uses our decoders, so a reference can check them against it. A context never frees an
attribute, so each block gets one of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from jaxlib.mlir import ir

from hloflow.ir.scan import bytecode
from hloflow.ir.scan.bytecode_format import MAGIC, section, varint
from hloflow.ir.scan.skeleton import Payload
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, DType
from hloflow.spec.errors import InputError
from hloflow.spec.sizes import MIB
from hloflow.storage.fs.byte_ranges import ByteRange

BLOCK_BYTES = MIB
"""How much of the file the parser is given at once. A multiple of 32, the widest element in hex."""

# MLIR prints a constant's bytes, in hex, only if it has over 100 elements and they differ.
_FILLERS = {"bool": "true,false", "float": "1.0,2.0", "complex": "(1.0,1.0),(2.0,2.0)"}
_FILLER_PAIRS = 51


def blocks(payload: Payload) -> Iterator[Array]:
    """The constant's elements in order, as flat arrays."""
    dtype, left = dtypes.named(payload.tensor.dtype), math.prod(payload.tensor.shape)
    try:
        for block in _decoded(payload, dtype):
            yield block[:left]  # Packed booleans fill their last byte.
            left -= min(len(block), left)
    except ir.MLIRError as error:
        cause = next((d.message for d in error.error_diagnostics), "it is malformed")
        raise InputError(
            f"MLIR's parser refuses the constant at byte {payload.written.offset} of "
            f"{payload.written.file.url}: {cause}",
            "Export or fetch it again.",
        ) from None


def _decoded(payload: Payload, dtype: DType) -> Iterator[Array]:
    if payload.encoding == "list":
        for text in _whole_elements(payload.written, dtype):
            yield from_numbers(text, dtype)
        return
    digits = 2 if payload.encoding == "hex" else 1
    packed = payload.written.size < digits * payload.tensor.nbytes
    for data in _parts(payload.written):
        if payload.encoding == "bytes" and not packed:
            yield _as_elements(_from_bytecode(data, f"{len(data)}xui8"), dtype)
        elif not packed:
            yield from_hex(data, dtype)
        else:
            bits = data if digits == 1 else from_hex(data, dtypes.named("uint8")).tobytes()
            yield _from_bytecode(bits, f"{8 * len(bits)}xi1")


def _parts(span: ByteRange) -> Iterator[bytes]:
    with span.open() as reader:
        for start in range(0, span.size, BLOCK_BYTES):
            yield reader.read(start, BLOCK_BYTES)


def _whole_elements(span: ByteRange, dtype: DType) -> Iterator[bytes]:
    rest = b""
    for part in _parts(span):
        text = rest + part
        last = text.rfind(b"(") if dtype.kind == "complex" else len(text)
        whole, _, _ = text[: max(last, 0)].rpartition(b",")
        rest = text[len(whole) + 1 :] if whole else text
        yield whole
    yield rest


def from_numbers(text: bytes, dtype: DType) -> Array:
    """Elements that are separated by commas. Brackets are ignored."""
    numbers = text.translate(None, b"[]").strip().decode(errors="replace")
    if not numbers:
        return np.zeros(0, dtype.numpy)
    count = numbers.count("(") if dtype.kind == "complex" else numbers.count(",") + 1
    filler = f",{_FILLERS.get(dtype.kind, '0,1')}" * _FILLER_PAIRS
    typed = f"tensor<{count + 2 * _FILLER_PAIRS}x{dtype.mlir}>"
    with ir.Context():
        # It is in a list because the bindings can't return a complex constant by itself.
        printed = str(ir.Attribute.parse(f"[dense<[{numbers}{filler}]> : {typed}]"))
    return from_hex(printed.split('"')[1][2:].encode(), dtype)[:count]


def from_hex(digits: bytes, dtype: DType) -> Array:
    with ir.Context():
        text = f'dense<"0x{digits.decode(errors="replace")}"> : tensor<{len(digits) // 2}xui8>'
        return _as_elements(np.array(ir.Attribute.parse(text)), dtype)


def _as_elements(data: Array, dtype: DType) -> Array:
    if dtype.kind == "bool":
        return data.astype(bool)
    return (data % 2**dtype.bits if dtype.bits < 8 else data).view(dtype.numpy)


def _from_bytecode(data: bytes, typed: str) -> Array:
    """`data` as the one attribute of an empty module, in version 0 of the bytecode format."""

    def numbers(*values: int) -> bytes:
        return b"".join(map(varint, values))

    # A location, the dictionary {2: 3}, its key, its value, and the value's type.
    entries = [
        (b"loc(unknown)\0", False),
        (numbers(1, 1, 2, 3), True),
        (b'"a.value"\0', False),
        (numbers(bytecode.DENSE_CODES["builtin"], 0, len(data)) + data, True),
        (f"tensor<{typed}>\0".encode(), False),
    ]
    *attributes, tensor_type = (len(entry) << 1 | encoded for entry, encoded in entries)
    sections = {
        bytecode.STRINGS: numbers(2, 7, 8) + b"builtin\0module\0",
        bytecode.DIALECTS: numbers(1, 0, 0, 1, 1),
        bytecode.ENTRY_SIZES: numbers(4, 1, 0, 4, *attributes, 0, 1, tensor_type),
        bytecode.ENTRIES: b"".join(entry for entry, _ in entries),
        # One op, which has attributes and a region, and that region's one empty block.
        bytecode.OPS: numbers(2, 0) + b"\x11" + numbers(0, 1, 3, 1, 0, 0),
    }
    whole = b"".join([MAGIC, varint(0), b"\0", *(section(*s) for s in sections.items())])
    with ir.Context():
        return np.array(ir.Module.parse(whole).operation.attributes["a.value"])
