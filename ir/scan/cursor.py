"""The primitives of MLIR bytecode: prefix varints and sections."""

from __future__ import annotations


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
