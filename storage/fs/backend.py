"""What every kind of file location offers."""

from __future__ import annotations

import errno
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Protocol

REQUESTS_AT_ONCE = 32
"""For many small files."""


@dataclass(frozen=True)
class FileInfo:
    """Enough about a file to notice that it changed."""

    url: str
    size: int
    version: str
    """Changes whenever the content does: an ETag, or a local file's times."""
    modified: float = 0.0


class Writer(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


class RemoteReader(io.RawIOBase):
    """Keeps a position in a file that is fetched by ranges."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0
        self.planned_stop = 0
        """Up to where the caller means to read on, so that one request may fetch it all."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readall(self) -> bytes:
        """In one request. The default would make one for every 8 KiB."""
        self.planned_stop, parts = self._size, []
        while part := self.read(max(self._size - self._position, 0)):
            parts.append(part)
        return b"".join(parts)


class Backend(ABC):
    """Files behind one URL scheme. Failures are `OSError`s or `HloflowError`s."""

    @abstractmethod
    def stat(self, url: str) -> FileInfo | None:
        """None where there is no file: nothing, or a folder."""

    @abstractmethod
    def list_files(self, url: str) -> dict[str, FileInfo]:
        """Every file below a folder, by its relative path."""

    def list_folders(self, url: str) -> list[str]:
        """The names of the folders directly in a folder, links aside."""
        return sorted({path.partition("/")[0] for path in self.list_files(url) if "/" in path})

    def fetch(self, url: str) -> bytes | None:
        """A whole small file, or None where there is none."""
        absent = FileNotFoundError, NotADirectoryError, IsADirectoryError
        with suppress(*absent), self.open_read(url) as reader:
            return reader.readall()
        return None

    def write_if_absent(self, url: str, data: bytes) -> None:
        """Of writers that race for a URL, one makes the whole file, and the others nothing."""
        raise PermissionError(errno.EROFS, os.strerror(errno.EROFS))

    @abstractmethod
    def open_read(self, url: str) -> io.RawIOBase:
        """An unbuffered, seekable reader."""

    @abstractmethod
    def create(self, url: str, *, durable: bool = True) -> AbstractContextManager[Writer]:
        """A writer whose file appears whole, and only if the block doesn't raise."""

    def sync(self, urls: Sequence[str]) -> None:  # noqa: B027
        """Make files durable that were created without that."""

    def release(self, url: str) -> None:  # noqa: B027
        """Free the memory that still holds a file that was just written."""

    @abstractmethod
    def remove(self, url: str) -> None:
        """Delete a file, if it is there. Only `ownership.Owned` may ask for that."""

    @abstractmethod
    def move(self, source: str, dest: str) -> None:
        """Rename a file, replacing `dest`."""

    def tidy(self, url: str, ours: Callable[[str], bool]) -> None:  # noqa: B027
        """Clear what killed writers left below a folder, of the URLs that are `ours`."""
