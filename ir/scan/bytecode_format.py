"""How MLIR bytecode encodes numbers, sections, ops, and the builtin and VHLO tensor types."""

from __future__ import annotations

from collections.abc import Callable

from hloflow.ir import limits
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape

MAGIC = b"ML\xefR"

_ATTRIBUTES, _RESULTS, _OPERANDS, _SUCCESSORS, _REGIONS, _USE_ORDERS, _PROPERTIES = (
    1 << bit for bit in range(7)
)
# The bytecode versions that brought each feature.
_REGIONS_IN_SECTIONS, _USE_LIST_ORDERS, _OPTIONAL_LOCATIONS = 2, 3, 4

_RANKED_TENSOR = {"builtin": 13, "vhlo": 20}
_COMPLEX = {"builtin": 9, "vhlo": 1}
_BUILTIN_INTEGER = 0
_INTEGER_PREFIXES = ("i", "si", "ui", "?")
_SCALARS = {
    "builtin": {
        **dict(enumerate(("bf16", "f16", "f32", "f64"), 3)),
        **dict(enumerate(("f8E5M2", "f8E4M3", "f8E4M3FN", "f8E5M2FNUZ", "f8E4M3FNUZ"), 22)),
        **dict(enumerate(("f8E4M3B11FNUZ", "f8E3M4", "f4E2M1FN", "f6E2M3FN", "f6E3M2FN"), 27)),
        32: "f8E8M0FNU",
    },
    "vhlo": {
        0: "i1",
        **dict(enumerate(("bf16", "f16", "f32", "f64", "f8E4M3FN", "f8E5M2"), 2)),
        **dict(enumerate(("i4", "i8", "i16", "i32", "i64"), 10)),
        **dict(enumerate(("ui4", "ui8", "ui16", "ui32", "ui64"), 15)),
        **dict(enumerate(("f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ"), 27)),
        **dict(enumerate(("i2", "ui2"), 31)),
        **dict(enumerate(("f8E4M3", "f8E3M4", "f4E2M1FN", "f6E2M3FN", "f6E3M2FN"), 35)),
        40: "f8E8M0FNU",
    },
}
_MAX_RANK = 64


class Malformed(Exception):
    """Bytecode breaks its format at `offset`."""

    def __init__(self, offset: int, cause: str) -> None:
        super().__init__(cause)
        self.offset = offset


class Cursor:
    """Reads bytes that were taken from `base` in a file."""

    def __init__(self, data: bytes, base: int) -> None:
        self.data = data
        self.base = base
        self.index = 0

    @property
    def offset(self) -> int:
        return self.base + self.index

    @property
    def left(self) -> int:
        return len(self.data) - self.index

    def take(self, count: int) -> bytes:
        if count > self.left:
            raise Malformed(self.offset, "a field runs past the end of its section")
        self.index += count
        return self.data[self.index - count : self.index]

    def byte(self) -> int:
        return self.take(1)[0]

    def varint(self) -> int:
        """The first byte's trailing zeros count the bytes that follow it."""
        first = self.data[self.index] if self.index < len(self.data) else 0
        if first & 1:
            self.index += 1
            return first >> 1
        if not first:
            return int.from_bytes(self.take(9)[1:], "little")
        length = (first & -first).bit_length()
        return int.from_bytes(self.take(length), "little") >> length

    def signed(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def count(self) -> int:
        """A number of items, each of which takes a byte or more."""
        count = self.varint()
        if count > self.left:
            raise Malformed(self.offset, f"a list of {count} items is longer than its section")
        return count

    def index_below(self, bound: int) -> int:
        index = self.varint()
        if index >= bound:
            raise Malformed(self.offset, f"the index {index} is outside its table")
        return index

    def alignment(self) -> int:
        alignment = self.varint()
        if alignment.bit_count() != 1:
            raise Malformed(self.offset, f"the alignment {alignment} isn't a power of two")
        return alignment

    def section_header(self) -> tuple[int, int, int]:
        """A section's id, the offset of its data and its size."""
        code, size = self.byte(), self.varint()
        alignment = self.alignment() if code & 0x80 else 1
        return code & 0x7F, self.offset + -self.offset % alignment, size


def varint(value: int) -> bytes:
    length = max((value.bit_length() + 6) // 7, 1)
    if length > 8:
        return b"\0" + value.to_bytes(8, "little")
    return ((value << 1 | 1) << length - 1).to_bytes(length, "little")


def section(code: int, data: bytes) -> bytes:
    return bytes([code]) + varint(len(data)) + data


class OpWalk:
    """Counts ops and how deep they nest, to refuse them before the stock parser builds them."""

    def __init__(self, cursor: Cursor, version: int, name: str) -> None:
        self._cursor = cursor
        self._version = version
        self._name = name
        self._ops = 0

    def block(self, depth: int) -> None:
        cursor = self._cursor
        ops, has_arguments = divmod(cursor.varint(), 2)
        self._ops += ops
        if self._ops > limits.MAX_OPS and ops <= cursor.left:
            raise limits.too_many_ops(self._name)
        if has_arguments:
            arguments = cursor.count()
            for _ in range(arguments):
                if cursor.varint() & 1 or self._version < _OPTIONAL_LOCATIONS:
                    cursor.varint()
            if self._version >= _USE_LIST_ORDERS and cursor.byte():
                self._use_orders(arguments)
        for _ in range(ops):
            self._op(depth)

    def _skip(self, count: int) -> int:
        for _ in range(count):
            self._cursor.varint()
        return count

    def _use_orders(self, values: int) -> None:
        for _ in range(self._cursor.count() if values > 1 else 1):
            self._skip(values > 1)
            self._skip(self._cursor.varint() >> 1)

    def _op(self, depth: int) -> None:
        cursor = self._cursor
        cursor.varint()
        parts = cursor.byte()
        self._skip(1 + bool(parts & _ATTRIBUTES) + bool(parts & _PROPERTIES))
        results = self._skip(cursor.count()) if parts & _RESULTS else 0
        for part in (_OPERANDS, _SUCCESSORS):
            if parts & part:
                self._skip(cursor.count())
        if parts & _USE_ORDERS:
            self._use_orders(results)
        if not parts & _REGIONS:
            return
        if depth > limits.MAX_NESTING + 1:
            where = f"{self._name}, byte {cursor.offset}"
            raise limits.too_deep(where, "regions", limits.MAX_NESTING)
        regions, isolated = divmod(cursor.varint(), 2)
        if regions and isolated and self._version >= _REGIONS_IN_SECTIONS:
            cursor.section_header()
        for _ in range(regions):
            if blocks := cursor.count():
                cursor.varint()
                for _ in range(blocks):
                    self.block(depth + 1)


TypeEntry = Callable[[int], tuple[str | None, Cursor]]
"""A type's dialect and encoding, by index. The dialect is None for a type stored as text."""


def tensor_type(entry: TypeEntry, index: int) -> tuple[str, Shape] | None:
    """The element type and shape of a static tensor type; None for any other type."""
    dialect, cursor = entry(index)
    if dialect not in _RANKED_TENSOR or cursor.varint() != _RANKED_TENSOR[dialect]:
        return None
    rank = cursor.count()
    if rank > _MAX_RANK:
        return None
    shape = tuple(cursor.signed() for _ in range(rank))
    dtype = dtypes.BY_MLIR.get(_element(entry, cursor.varint(), outermost=True))
    return (dtype.name, shape) if dtype and min(shape, default=0) >= 0 else None


def _element(entry: TypeEntry, index: int, *, outermost: bool) -> str:
    dialect, cursor = entry(index)
    if dialect is None:
        return cursor.data.rstrip(b"\0").decode("latin1")  # It is only compared with ASCII names.
    if dialect not in _SCALARS:
        return ""
    code = cursor.varint()
    if code == _COMPLEX[dialect] and outermost:
        return f"complex<{_element(entry, cursor.varint(), outermost=False)}>"
    if dialect == "builtin" and code == _BUILTIN_INTEGER:
        width, signedness = divmod(cursor.varint(), 4)
        return f"{_INTEGER_PREFIXES[signedness]}{width}"
    return _SCALARS[dialect].get(code, "")
