"""A serialised `jax.export.Exported`: a flatbuffer with a portable artifact inside.

JAX's own reader needs the whole file in memory, and every pytree class registered.
"""

from __future__ import annotations

import struct

from hloflow.ir.scan.bytecode_format import MAGIC
from hloflow.spec.errors import InputError
from hloflow.storage.fs.byte_ranges import ByteRange, RangeReader
from hloflow.tasks.base.origin import Container

# Where each field's offset is in the root's table of fields. A flatbuffer never moves one.
_ARGUMENTS, _PLATFORMS, _MODULE, _CONVENTION, _KEPT_ARGUMENTS = 10, 22, 30, 32, 34
_SHAPE = 6
"""In an argument's own table."""
_NEWEST_CONVENTION = 10
_MOST_PLATFORMS = _MOST_AXES = 64


def looks_like(head: bytes) -> bool:
    try:
        (root,) = struct.unpack_from("<I", head)
        fields = root - struct.unpack_from("<i", head, root)[0]
        (size,) = struct.unpack_from("<H", head, fields)
        (module,) = struct.unpack_from("<H", head, fields + _MODULE)
    except struct.error:
        return False
    return bool(4 <= fields < root and _KEPT_ARGUMENTS < size <= root and module)


def open_exported(span: ByteRange, name: str) -> Container:
    with span.open() as reader:
        root = _Root(reader, name)
        start, size = root.vector(_MODULE, 1)
        first, count = root.vector(_PLATFORMS, 4)
        strings = (root.follow(first + 4 * n, 1) for n in range(min(count, _MOST_PLATFORMS)))
        platforms = [reader.read(at, min(length, 64)) for at, length in strings]
        first, count = root.vector(_KEPT_ARGUMENTS, 2)
        kept = struct.unpack(f"<{count}H", reader.read(first, 2 * count))
        ignored = tuple(
            root.shape(n)
            for n in sorted({*range(min(root.vector(_ARGUMENTS, 4)[1], 1 << 16))} - {*kept})
        )
        place = root.field(_CONVENTION)
        convention = root.number("<H", place) if place else 0
        if reader.read(start, 4) != MAGIC or not all(map(bytes.isascii, platforms)):
            raise InputError(
                f"{name}, byte {start}: the jax.export artifact's module is damaged",
                "Write it again with Exported.serialize().",
            )
    if convention > _NEWEST_CONVENTION:
        raise InputError(
            f"{name}, byte {place}: it uses jax.export's calling convention {convention}, which is "
            f"newer than we read ({_NEWEST_CONVENTION})",
            "Upgrade hloflow, or export with an older JAX_EXPORT_CALLING_CONVENTION_VERSION.",
        )
    names = tuple(platform.decode() for platform in platforms)
    return Container(span.part(start, size), name, "jax.export artifact", names, kept, ignored)


class _Root:
    def __init__(self, reader: RangeReader, name: str) -> None:
        self._reader, self._name = reader, name
        self._table = self.number("<I", 0)

    def _require(self, end: int) -> None:
        if end > self._reader.size:
            raise InputError(
                f"{self._name}, byte {self._reader.size}: the jax.export artifact is truncated: "
                f"it needs at least {end} bytes",
                "Finish the download or the copy, or export it again.",
            )

    def number(self, layout: str, position: int) -> int:
        size = struct.calcsize(layout)
        self._require(position + size if position >= 0 else self._reader.size + 1)
        return int(struct.unpack(layout, self._reader.read(position, size))[0])

    def field(self, slot: int, table: int | None = None) -> int | None:
        """Of the root, unless another table is given."""
        table = self._table if table is None else table
        fields = table - self.number("<i", table)
        offset = self.number("<H", fields + slot) if slot < self.number("<H", fields) else 0
        return table + offset if offset else None

    def shape(self, argument: int) -> tuple[int | None, ...]:
        """Sizes are stored as text, since they may be symbolic."""
        entry = self.vector(_ARGUMENTS, 4)[0] + 4 * argument
        listed = self.field(_SHAPE, entry + self.number("<I", entry))
        first, rank = self.follow(listed, 4) if listed else (0, 0)
        texts = (self.follow(first + 4 * axis, 1) for axis in range(min(rank, _MOST_AXES)))
        sizes = (self._reader.read(at, min(length, 18)) for at, length in texts)
        return tuple(int(size) if size.isdigit() else None for size in sizes)

    def follow(self, position: int, item_bytes: int) -> tuple[int, int]:
        """The start and length of the vector that the offset at `position` leads to."""
        start = position + self.number("<I", position)
        count = self.number("<I", start)
        self._require(start + 4 + count * item_bytes)
        return start + 4, count

    def vector(self, slot: int, item_bytes: int) -> tuple[int, int]:
        position = self.field(slot)
        return self.follow(position, item_bytes) if position else (0, 0)
