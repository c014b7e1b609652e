"""The scanner of MLIR bytecode, portable (VHLO) artifacts included.

Every attribute is an entry of one section, and another section lists their sizes. An entry may
be text, so a marker takes the place of a payload with no other table changed.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from hloflow.ir import limits
from hloflow.ir.scan import skeleton
from hloflow.ir.scan.bytecode_format import (
    MAGIC,
    Cursor,
    Malformed,
    OpWalk,
    section,
    tensor_type,
    varint,
)
from hloflow.ir.scan.skeleton import Payload, Skeleton
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError
from hloflow.storage.fs.byte_ranges import RangeReader
from hloflow.storage.tensors.lazy import RawTensor

NEWEST_FORMAT = 6

STRINGS, DIALECTS, ENTRIES, ENTRY_SIZES, OPS, RESOURCES, RESOURCE_SIZES, _, PROPERTIES = range(9)
DENSE_CODES = {"builtin": 18, "vhlo": 15}
_RESOURCE_CODE = 16
_BLOB_KIND = 0
_HEADER_BYTES = 32
_PRODUCER = re.compile(rb"StableHLO_v(\d{1,9})\.(\d{1,9})\.\d{1,9}")


class _Entry(NamedTuple):
    """An attribute or a type."""

    dialect: int
    offset: int
    size: int
    encoded: bool
    """Whether it is in its dialect's own encoding, and not text."""


def _newer(name: str, found: str, newest: str) -> InputError:
    return InputError(
        f"{name}, byte {len(MAGIC)}: it is written in {found}, which is newer than we read "
        f"({newest})",
        "Upgrade hloflow, or export for an older version (stablehlo-translate --serialize "
        "--target=VERSION).",
    )


class BytecodeScanner:
    """Raises `Malformed`."""

    def __init__(self, reader: RangeReader, name: str) -> None:
        self._reader = reader
        self._name = name
        self._sections: dict[int, tuple[int, int]] = {}
        self._strings: list[bytes] = []
        self._dialects: list[str] = []
        self._types: list[_Entry] = []
        self._resources: list[tuple[str, int, int]] = []
        self._payloads: list[Payload] = []
        self._kept = 0

    def run(self, newest: str) -> Skeleton:
        header, version, kind = self._read_header(newest)
        self._find_sections(len(header))
        self._read_strings()
        self._read_dialects(version)
        self._read_resources()
        OpWalk(self._section(OPS), version, self._name).block(0)
        rewritten = self._rewrite_entries()
        parts = [
            section(code, rewritten[code] if code in rewritten else self._section(code).data)
            for code in self._sections
            if code not in (RESOURCES, RESOURCE_SIZES)
        ]
        return Skeleton(kind, header + b"".join(parts), tuple(self._payloads))

    def _where(self, offset: int) -> str:
        return f"{self._name}, byte {offset}"

    def _at(self, offset: int, size: int) -> Cursor:
        if size > limits.MAX_SKELETON_BYTES:
            raise limits.too_large(self._name)
        return Cursor(self._reader.read(offset, size), offset)

    def _section(self, code: int) -> Cursor:
        return self._at(*self._sections[code])

    def _read_header(self, newest: str) -> tuple[bytes, int, str]:
        cursor = self._at(0, 4096)
        end = cursor.data.find(b"\0", len(MAGIC) + 1)
        if end < 0:
            raise skeleton.truncated(self._where(len(cursor.data)), "its header")
        cursor.take(len(MAGIC))
        version = cursor.varint()
        if version > NEWEST_FORMAT:
            raise _newer(self._name, f"MLIR bytecode version {version}", str(NEWEST_FORMAT))
        kind = "StableHLO bytecode"
        if portable := _PRODUCER.fullmatch(cursor.data[cursor.index : end]):
            written = portable[0].decode().replace("_v", " ")
            if [int(portable[1]), int(portable[2])] > [int(n) for n in newest.split(".")[:2]]:
                raise _newer(self._name, written, newest)
            kind = f"{written} portable artifact"
        return cursor.data[: end + 1], version, kind

    def _find_sections(self, position: int) -> None:
        end = self._where(self._reader.size)
        while position < self._reader.size:
            cursor = self._at(position, _HEADER_BYTES)
            try:
                code, start, size = cursor.section_header()
            except Malformed:
                if len(cursor.data) < _HEADER_BYTES:
                    raise skeleton.truncated(end, "a section's header") from None
                raise
            if code > PROPERTIES or code in self._sections:
                raise Malformed(position, f"the section {code} is unknown or comes twice")
            if start + size > self._reader.size:
                raise skeleton.truncated(end, f"a section that runs to byte {start + size}")
            self._sections[code] = start, size
            position = start + size
        if not self._sections.keys() >= {STRINGS, DIALECTS, ENTRIES, ENTRY_SIZES, OPS}:
            raise skeleton.truncated(end, "its list of sections")

    def _read_strings(self) -> None:
        cursor = self._section(STRINGS)
        sizes = [cursor.varint() for _ in range(cursor.count())]
        self._strings = [cursor.take(size)[:-1] for size in reversed(sizes)]

    def _string(self, index: int, cursor: Cursor) -> str:
        if index >= len(self._strings):
            raise Malformed(cursor.offset, f"there is no string {index}")
        return self._strings[index].decode()[:1024]

    def _read_dialects(self, version: int) -> None:
        cursor = self._section(DIALECTS)
        for _ in range(cursor.count()):
            index, versioned = divmod(cursor.varint(), 2) if version else (cursor.varint(), 0)
            self._dialects.append(self._string(index, cursor))
            if versioned:
                cursor.take(cursor.section_header()[2])

    def _read_resources(self) -> None:
        if RESOURCE_SIZES not in self._sections or RESOURCES not in self._sections:
            return
        cursor = self._section(RESOURCE_SIZES)
        position, total = self._sections[RESOURCES]
        end, external = position + total, cursor.count()
        while cursor.left:
            cursor.varint()
            for _ in range(cursor.count()):
                key = self._string(cursor.varint(), cursor)
                size, kind = cursor.varint(), cursor.byte()
                if position + size > end:
                    raise Malformed(cursor.offset, f"the resource {key} runs past its section")
                if external <= 0:
                    self._resources.append((key, position, size if kind == _BLOB_KIND else 0))
                position += size
            external -= 1

    def _read_entries(self) -> list[_Entry]:
        """The attributes. The types, which follow them, are kept too."""
        cursor = self._section(ENTRY_SIZES)
        attributes, types = cursor.count(), cursor.count()
        position, total = self._sections[ENTRIES]
        end = position + total
        entries: list[_Entry] = []
        while len(entries) < attributes + types:
            dialect = cursor.index_below(len(self._dialects))
            for _ in range(cursor.count()):
                size, encoded = divmod(cursor.varint(), 2)
                entries.append(_Entry(dialect, position, size, bool(encoded)))
                position += size
        if position > end or len(entries) != attributes + types:
            raise Malformed(cursor.offset, "the attributes' sizes don't match their section")
        self._types = entries[attributes:]
        return entries[:attributes]

    def _rewrite_entries(self) -> dict[int, bytes]:
        attributes = self._read_entries()
        sizes = [varint(len(attributes)), varint(len(self._types))]
        data: list[bytes] = []
        for index, entry in enumerate(attributes + self._types):
            text = self._stand_in(entry) if index < len(attributes) else None
            self._kept += len(text) if text else entry.size
            if self._kept > limits.MAX_SKELETON_BYTES:
                raise limits.too_large(self._name)
            data.append(text or self._reader.read(entry.offset, entry.size))
            # A group of one: groups needn't be as long as they could be.
            flagged = len(data[-1]) << 1 | (entry.encoded and not text)
            sizes.append(varint(entry.dialect) + b"\x03" + varint(flagged))
        return {ENTRIES: b"".join(data), ENTRY_SIZES: b"".join(sizes)}

    def _type_entry(self, index: int) -> tuple[str | None, Cursor]:
        if index >= len(self._types):
            raise Malformed(self._sections[ENTRIES][0], f"there is no type {index}")
        entry = self._types[index]
        dialect = self._dialects[entry.dialect] if entry.encoded else None
        return dialect, self._at(entry.offset, min(entry.size, 1024))

    def _stand_in(self, entry: _Entry) -> bytes | None:
        """The text that replaces an attribute, if it is a large constant or a resource."""
        dialect = self._dialects[entry.dialect]
        large = entry.size > skeleton.SMALL_BYTES + _HEADER_BYTES
        if not entry.encoded or dialect not in DENSE_CODES or not (large or self._resources):
            return None
        cursor = self._at(entry.offset, min(entry.size, _HEADER_BYTES))
        code = cursor.varint()
        if dialect == "builtin" and code == _RESOURCE_CODE:
            payload = self._resource(cursor)
        elif code == DENSE_CODES[dialect] and large:
            typed, size = tensor_type(self._type_entry, cursor.varint()), cursor.varint()
            if cursor.index + size != entry.size:
                raise Malformed(entry.offset, "a constant's length isn't that of its entry")
            if not typed:
                return None
            payload = self._payload(typed, cursor.offset, entry.offset + entry.size, size)
        else:
            return None
        text = skeleton.stand_in(payload, self._payloads)
        if not payload.name and not skeleton.MARKER.match(text):
            return None
        tensor = payload.tensor
        return f"{text} : {skeleton.type_text(tensor.dtype, tensor.shape)}\0".encode()

    def _resource(self, cursor: Cursor) -> Payload:
        typed = tensor_type(self._type_entry, cursor.varint())
        key, offset, size = self._resources[cursor.index_below(len(self._resources))]
        if not size:
            raise skeleton.elided(self._where(cursor.base))
        if not typed:
            raise Malformed(cursor.base, f"the resource {key} hasn't a tensor type that we read")
        blob = self._at(offset, min(size, _HEADER_BYTES))
        alignment, length = blob.alignment(), blob.varint()
        start = blob.offset + -blob.offset % alignment
        if start + length > offset + size:
            raise Malformed(offset, f"the resource {key} is longer than its entry")
        return self._payload(typed, start, offset + size, length, key or "resource")

    def _payload(
        self, typed: tuple[str, Shape], start: int, end: int, size: int, key: str | None = None
    ) -> Payload:
        span = self._reader.span
        data = RawTensor("uint8", (size,), span.file, span.offset + start)
        tensor = skeleton.stored_tensor(*typed, data, self._where(start))
        return Payload(tensor, "bytes", span.part(end - size, size), key)
