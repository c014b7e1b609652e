"""Files on a local or mounted disk."""

from __future__ import annotations

import ctypes
import io
import os
import re
import shutil
import stat
import sys
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hloflow.spec.sizes import MIB
from hloflow.storage.backend import Backend, FileInfo, Writer

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
_WRITEBACK_BYTES = 16 * MIB
_WORTH_A_THREAD_BYTES = 16 * MIB
_ADVICE_BYTES = MIB // 4
"""Linux reads at most one device request's worth for each piece of advice."""
_SYNC_FILE_RANGE_WRITE = 2
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


class _DiskWriter:
    """Starts writeback as it goes, so the disk works while we read and hash, not in `fsync`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._flushed = 0

    def write(self, data: bytes | memoryview, /) -> None:
        rest = memoryview(data)
        self._written += len(rest)
        while len(rest):
            rest = rest[os.write(self._descriptor, rest) :]
        if self._written - self._flushed >= _WRITEBACK_BYTES:
            self.start_writeback()

    def start_writeback(self) -> None:
        if _LIBC and self._written > self._flushed:
            span = ctypes.c_int64(self._flushed), ctypes.c_int64(self._written - self._flushed)
            _LIBC.sync_file_range(self._descriptor, *span, _SYNC_FILE_RANGE_WRITE)
            self._flushed = self._written


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems can't sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_ahead(spans: Sequence[tuple[str, int, int]]) -> None:
    """Ask, in the background, for each path's bytes from an offset and of a length."""

    def ask() -> None:
        for path, offset, length in spans:
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                for start in range(offset, offset + length, _ADVICE_BYTES):
                    os.posix_fadvise(file.fileno(), start, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)

    if _LIBC and sum(length for _, _, length in spans) >= _WORTH_A_THREAD_BYTES:
        threading.Thread(target=ask, daemon=True).start()


class LocalBackend(Backend):
    def stat(self, url: str) -> FileInfo | None:
        try:
            status = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        # ctime moves even when a tool rewrites a file and then restores its mtime.
        version = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
        return FileInfo(url, status.st_size, version, status.st_mtime)

    def list_files(self, url: str) -> dict[str, FileInfo]:
        found = {}
        for folder, _, names in os.walk(url):
            for name in names:
                if info := self.stat(os.path.join(folder, name)):
                    found[os.path.relpath(info.url, url)] = info
        return dict(sorted(found.items()))

    def open_read(self, url: str) -> io.RawIOBase:
        return io.FileIO(url)

    @contextmanager
    def create(self, url: str, *, durable: bool = True) -> Iterator[Writer]:
        folder = os.path.dirname(url) or "."
        os.makedirs(folder, exist_ok=True)
        partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            yield (writer := _DiskWriter(descriptor))
            writer.start_writeback()
            if durable:
                os.fsync(descriptor)
            os.replace(partial, url)
        finally:
            os.close(descriptor)
            self.remove(partial)
        if durable:
            _sync_folder(folder)

    def sync(self, urls: Sequence[str]) -> None:
        for url in urls:
            with open(url, "rb") as file:
                os.fsync(file.fileno())
        folders = {os.path.dirname(url) for url in urls}
        for folder in folders | set(map(os.path.dirname, folders)):
            _sync_folder(folder)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(url)

    def remove_tree(self, url: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(url)

    def move(self, source: str, dest: str) -> None:
        os.makedirs(os.path.dirname(dest), exist_ok=True)
        os.replace(source, dest)
        _sync_folder(os.path.dirname(dest))

    def tidy(self, url: str) -> None:
        """Delete partial files, and then empty folders."""
        for folder, _, names in os.walk(url, topdown=False):
            for name in filter(_PARTIAL.fullmatch, names):
                self.remove(os.path.join(folder, name))
            with suppress(OSError):
                os.rmdir(folder)
