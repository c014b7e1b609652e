"""A TensorFlow checkpoint: a sorted table of entries, and files of raw tensors."""

from __future__ import annotations

from collections.abc import Iterator

import google_crc32c

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.formats.protobuf import Message, read_varint
from hloflow.storage.fs import files
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.storage.tensors.lazy import RawTensor

DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64",
    9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16",
    22: "uint32", 23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn",
}  # fmt: skip
"""By TensorFlow's own numbers."""

VARIABLES = "variables/variables"
"""Where a SavedModel keeps its checkpoint."""

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_FOOTER_BYTES = 48
_MAGIC = bytes.fromhex("57fb808b247547db")
_CRC_BYTES = 4
_CRC_MASK = 0xA282EAD8


def shape_of(shape: Message) -> tuple[int, ...]:
    """A `TensorShapeProto`, with -1 for a dimension that isn't known."""
    return tuple(dimension.number(1) for dimension in shape.all(2))


class TensorFlowCheckpoint:
    """Its methods raise ValueError where the index is malformed."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        table = files.read_bytes(files.require(f"{prefix}.index").url)
        if not table.endswith(_MAGIC):
            raise ValueError(f"{prefix}.index is truncated")
        footer = table[-_FOOTER_BYTES:]
        _, after_first_handle = read_varint(footer, read_varint(footer, 0)[1])
        self._entries = {
            key: Message.of(value)
            for _, handle in _block(table, footer[after_first_handle:])
            for key, value in _block(table, handle)
        }

    def _entry(self, key: str) -> Message:
        if key.encode() not in self._entries:
            raise ValueError(f"{self._prefix}.index has no entry {key!r}")
        return self._entries[key.encode()]

    def _bytes(self, key: str) -> RawTensor:
        entry, shards = self._entry(key), self._entry("").number(1)
        file = files.require(f"{self._prefix}.data-{entry.number(3):05}-of-{shards:05}")
        offset, size = entry.number(4), entry.number(5)
        if min(offset, size) < 0 or offset + size > file.size:
            raise InputError(
                f"{file.url} is truncated: {key} ends at byte {offset + size} of {file.size}",
                "Finish the download or the copy, or save the model again.",
            )
        return RawTensor("uint8", (size,), file, offset)

    def tensor(self, key: str) -> RawTensor:
        entry = self._entry(key)
        dtype, shape = DTYPES.get(entry.number(1)), shape_of(entry.get(2))
        if not dtype or entry.all(7):
            cause = "is saved in slices" if dtype else "has an element type that we don't read"
            raise InputError(
                f"{key} in {self._prefix} {cause}",
                "Save whole variables, of 8 bits or more, with the default sharding policy.",
            )
        raw = self._bytes(key)
        if raw.nbytes != dtypes.byte_size(dtype, shape):
            raise ValueError(f"{key} hasn't the length that its shape needs")
        return RawTensor(dtype, shape, raw.file, raw.offset)

    def checked_blocks(self, key: str) -> Iterator[bytes]:
        """A tensor's bytes, which end in an error unless they have the CRC that was saved."""
        raw, crc = self._bytes(key), 0
        with ByteRange(raw.file, raw.offset, raw.nbytes).open() as reader:
            for block in reader.blocks(0):
                crc = google_crc32c.extend(crc, block)
                yield block
        if ((crc >> 15 | crc << 17) + _CRC_MASK) % 2**32 != self._entry(key).number(6):
            raise fails_checksum(key, self._prefix)

    def object_graph(self) -> Message:
        """The `TrackableObjectGraph`, which says which entry each object's value is."""
        data = self._bytes(OBJECT_GRAPH).read().tobytes()
        return Message.of(data[read_varint(data, 0)[1] + _CRC_BYTES :])


def fails_checksum(key: str, prefix: str) -> InputError:
    return InputError(
        f"the variable {key} of {prefix} is damaged: it fails its checksum",
        "Copy or save the model again.",
    )


def _block(table: bytes, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of a block. Each key is stored as what it adds to the one before."""
    offset, index = read_varint(handle, 0)
    size = read_varint(handle, index)[0]
    if table[offset + size : offset + size + 1] != b"\0":
        raise ValueError("the checkpoint's index is compressed or damaged")
    block = table[offset : offset + size]
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    key, index = b"", 0
    while index < end:
        shared, index = read_varint(block, index)
        added, index = read_varint(block, index)
        length, index = read_varint(block, index)
        key = key[:shared] + block[index : index + added]
        index += added + length
        yield key, block[index - length : index]
