"""Files on a local or mounted disk."""

from __future__ import annotations

import ctypes
import errno
import io
import mmap
import os
import re
import stat
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from hloflow.spec.dtypes import Array
from hloflow.spec.sizes import MIB
from hloflow.storage.fs.backend import Backend, FileInfo, Writer

PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
_WRITEBACK_BYTES = 16 * MIB
_WORTH_A_THREAD_BYTES = 16 * MIB
_KEPT_BYTES = 128 * MIB
_WAIT_FOR_WRITING, _START_WRITING = 1, 2
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP, errno.EPERM)
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def _sync_range(descriptor: int, start: int, length: int, how: int) -> None:
    span = ctypes.c_int64(start), ctypes.c_int64(length)
    failed = _LIBC and _LIBC.sync_file_range(descriptor, *span, how)
    # A failed write is reported only once, so a later `fsync` would succeed.
    if failed and (number := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(number, os.strerror(number))


def _give_back(descriptor: int, start: int = 0, length: int = 0) -> None:
    """Free written pages, to be used again: fresh ones cost more than the copy. 0 is all."""
    if _LIBC:
        _sync_range(descriptor, start, length, _WAIT_FOR_WRITING)
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


class _DiskWriter:
    """Starts writeback as it goes, so the disk works while we read and hash, not in `fsync`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._flushed = self._dropped = 0

    def write(self, data: bytes | memoryview, /) -> None:
        rest = memoryview(data)
        self._written += len(rest)
        while len(rest):
            rest = rest[os.write(self._descriptor, rest) :]
        if self._written - self._flushed >= _WRITEBACK_BYTES:
            self.start_writeback()
            self._drop_behind()

    def start_writeback(self) -> None:
        if self._written > self._flushed:
            length = self._written - self._flushed
            _sync_range(self._descriptor, self._flushed, length, _START_WRITING)
            self._flushed = self._written

    def _drop_behind(self) -> None:
        if (length := self._written - _KEPT_BYTES - self._dropped) > 0:
            _give_back(self._descriptor, self._dropped, length)
            self._dropped += length


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems can't sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def mapped(path: str | int, offset: int, length: int) -> Array:
    """Bytes of a file as a read-only view: its pages are the page cache's, and cost no memory."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with open(path, "rb", closefd=isinstance(path, str)) as file:
        pages = mmap.mmap(file.fileno(), lead + length, offset=offset - lead, prot=mmap.PROT_READ)
    return np.frombuffer(pages, np.uint8, offset=lead)


def read_ahead(spans: Sequence[tuple[str, int, int]], mapping: bool) -> None:
    """Touch, in the background, each path's pages from an offset and for a length.

    Without `mapping` that is slower, but a file that is cut short meanwhile can't end the process.
    `posix_fadvise` would fill small pages, and leave a virtual machine's own faults for later.
    """

    def discard(path: str, offset: int, length: int) -> None:
        with open(path, "rb", buffering=0) as file, open(os.devnull, "wb") as nowhere:
            while length and (
                count := os.sendfile(nowhere.fileno(), file.fileno(), offset, length)
            ):
                offset, length = offset + count, length - count

    def touch() -> None:
        for span in spans:
            with suppress(OSError, ValueError):
                if mapping:
                    mapped(*span)[:: mmap.PAGESIZE].max()
                else:
                    discard(*span)

    if sum(length for _, _, length in spans) >= _WORTH_A_THREAD_BYTES:
        threading.Thread(target=touch, daemon=True).start()


def evict(path: str) -> None:
    """Take a file that is safely on disk out of the page cache."""
    if _LIBC:
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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

    def list_folders(self, url: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(url) as entries:
            return sorted(each.name for each in entries if each.is_dir(follow_symlinks=False))
        return []

    def write_if_absent(self, url: str, data: bytes) -> None:
        folder = os.path.dirname(url)
        with self.create(partial := os.path.join(folder, f".{uuid.uuid4().hex}.partial")) as writer:
            writer.write(data)
        try:
            with suppress(FileExistsError):
                os.link(partial, url)
        finally:
            self.remove(partial)
        _sync_folder(folder)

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

    def release(self, url: str) -> None:
        with open(url, "rb", buffering=0) as file:
            _give_back(file.fileno())

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(url)

    def move(self, source: str, dest: str) -> None:
        os.makedirs(os.path.dirname(dest), exist_ok=True)
        os.replace(source, dest)
        _sync_folder(os.path.dirname(dest))

    def tidy(self, url: str, ours: Callable[[str], bool]) -> None:
        """Delete partial files, and then empty folders."""
        for folder, _, names in os.walk(url, topdown=False):
            for name in filter(PARTIAL.fullmatch, names):
                self.remove(os.path.join(folder, name))
            with suppress(OSError):
                os.rmdir(folder)
