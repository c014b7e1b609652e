"""Protocol buffers' wire format, read in place, so that a large field is never loaded."""

from __future__ import annotations

from collections.abc import Callable

Read = Callable[[int, int], bytes]
"""Gives up to so many bytes from a position."""

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_LONGEST_TEXT = 1 << 16


def read_varint(data: bytes, index: int) -> tuple[int, int]:
    """A number, and the index after it. Raises ValueError."""
    value = 0
    for count, byte in enumerate(data[index : index + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, index + count + 1
    raise ValueError("a number never ends")


class Message:
    """A message or a string. Its methods raise ValueError where it is malformed."""

    def __init__(self, read: Read, start: int, size: int) -> None:
        self._read = read
        self.start = start
        self.size = size
        self._fields: dict[int, list[int | Message]] | None = None

    @classmethod
    def of(cls, data: bytes) -> Message:
        return cls(lambda start, count: data[start : start + count], 0, len(data))

    def _values(self, number: int) -> list[int | Message]:
        if self._fields is None:
            self._fields = {}
            position, end = self.start, self.start + self.size
            while position < end:
                head = self._read(position, 20)
                tag, used = read_varint(head, 0)
                value: int | Message
                if tag & 7 in (_VARINT, _SIZED):
                    size, used = read_varint(head, used)
                    value = size
                    if tag & 7 == _SIZED:
                        value, used = Message(self._read, position + used, size), used + size
                elif tag & 7 in (_FIXED32, _FIXED64):
                    width = 4 if tag & 7 == _FIXED32 else 8
                    value, used = int.from_bytes(head[used : used + width], "little"), used + width
                else:
                    raise ValueError(f"byte {position} starts no field")
                if position + used > end:
                    raise ValueError(f"the field at byte {position} runs past the end")
                self._fields.setdefault(tag >> 3, []).append(value)
                position += used
        return self._fields.get(number, [])

    def all(self, number: int) -> list[Message]:
        return [value for value in self._values(number) if isinstance(value, Message)]

    def get(self, *path: int) -> Message:
        """A field of a field, and so on. One that is absent is empty."""
        message = self
        for number in path:
            found = message.all(number)
            message = found[-1] if found else Message(self._read, 0, 0)
        return message

    def numbers(self, number: int) -> list[int]:
        """Signed integers, packed or not."""
        found = []
        for value in self._values(number):
            if isinstance(value, int):
                found.append(value)
                continue
            data, index = value.data(), 0
            while index < len(data):
                item, index = read_varint(data, index)
                found.append(item)
        return [item - (1 << 64) if item >> 63 else item for item in found]

    def number(self, number: int) -> int:
        return (self.numbers(number) or [0])[-1]

    def data(self) -> bytes:
        return self._read(self.start, self.size)

    def text(self) -> str:
        return self._read(self.start, min(self.size, _LONGEST_TEXT)).decode()

    def texts(self, number: int) -> list[str]:
        return [value.text() for value in self.all(number)]

    def map(self, number: int) -> dict[str, Message]:
        return {entry.get(1).text(): entry.get(2) for entry in self.all(number)}
