"""Ranges of remote files, kept on the local disk so that each is fetched once."""

import io
import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from hloflow.spec.sizes import MIB
from hloflow.storage.fs.backend import FileInfo, RemoteReader

_FETCH_BYTES = 16 * MIB

Opener = Callable[[], io.RawIOBase]


class _Copy:
    """A sparse file that has no name, so that nothing is left of it however the process ends."""

    def __init__(self, size: int) -> None:
        self.file, self.size = tempfile.TemporaryFile(), size  # noqa: SIM115
        self.file.truncate(size)
        self.held: list[tuple[int, int]] = []
        self.lock = threading.Lock()

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        found = []
        for first, last in sorted(self.held):
            if start < min(first, stop):
                found.append((start, min(first, stop)))
            start = max(start, last)
        return found + [(start, stop)] * (start < stop)


class Spool:
    """It suits only files that don't change. Past `room` bytes, reads go to the file itself."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._copies: dict[str, _Copy] = {}
        self._infos: dict[str, FileInfo] = {}

    def hold(self, url: str, opener: Opener, start: int, stop: int) -> int | None:
        """The descriptor of a local file that has this range in its place, if there is room."""
        copy = self._copy(url, opener)
        with copy.lock:
            gaps = copy.gaps(start, stop)
            if stop > copy.size or sum(last - first for first, last in gaps) > self._room:
                return None
            for first, last in gaps:
                if not _fetch(opener, copy.file.fileno(), first, last):
                    return None
                copy.held.append((first, last))
                self._room -= last - first
        return copy.file.fileno()

    def stat(self, url: str, ask: Callable[[str], FileInfo | None]) -> FileInfo | None:
        """Asked only once for a file that is held."""
        if (found := self._infos.get(url) or ask(url)) and url in self._copies:
            self._infos[url] = found
        return found

    def open_read(self, url: str, opener: Opener) -> io.RawIOBase:
        return _SpoolReader(self, url, opener, self._copy(url, opener).size)

    def _copy(self, url: str, opener: Opener) -> _Copy:
        if url not in self._copies:
            with opener() as reader:
                self._copies.setdefault(url, _Copy(reader.seek(0, io.SEEK_END)))
        return self._copies[url]

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].file.close()


def _fetch(opener: Opener, descriptor: int, start: int, stop: int) -> bool:
    buffer = memoryview(bytearray(min(stop - start, _FETCH_BYTES)))
    with opener() as reader:
        reader.seek(start)
        if isinstance(reader, RemoteReader):
            reader.planned_stop = stop
        while start < stop and (count := reader.readinto(buffer[: stop - start])):
            if os.pwrite(descriptor, buffer[:count], start) != count:
                return False
            start += count
    return start == stop


class _SpoolReader(RemoteReader):
    def __init__(self, spool: Spool, url: str, opener: Opener, size: int) -> None:
        super().__init__(size)
        self._spool, self._url, self._opener = spool, url, opener

    def readinto(self, buffer: Any) -> int:
        start, view = self._position, memoryview(buffer).cast("B")
        stop = min(start + len(view), self._size)
        if start >= stop:
            return 0
        ahead = min(max(stop, self.planned_stop), self._size)
        if (descriptor := self._spool.hold(self._url, self._opener, start, ahead)) is not None:
            count = os.preadv(descriptor, [view[: stop - start]], start)
        else:
            with self._opener() as reader:
                reader.seek(start)
                count = reader.readinto(view) or 0
        self._position += count
        return count
