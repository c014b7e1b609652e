"""Files in an object store, through fsspec."""

from __future__ import annotations

import io
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, ClassVar

from hloflow.spec.errors import HloflowError, StorageError, TransientStorageError, missing_extra
from hloflow.spec.sizes import MIB
from hloflow.storage.fs.backend import Backend, FileInfo, RemoteReader, Writer

PART_BYTES = 32 * MIB
"""S3 allows 10,000 parts of at least 5 MiB, so one object can hold 312 GiB."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """fsspec's back ends wrap their SDKs' errors."""
    while error:
        yield error
        error = error.__cause__


def _file_info(url: str, entry: dict[str, Any]) -> FileInfo:
    when = entry.get("LastModified") or entry.get("last_modified") or entry.get("mtime")
    version = str(entry.get("ETag") or entry.get("etag") or when).strip('"')
    modified = when.timestamp() if isinstance(when, datetime) else 0
    return FileInfo(url, entry["size"], version, modified)


class _RangeReader(RemoteReader):
    def __init__(self, store: ObjectBackend, file: FileInfo) -> None:
        super().__init__(file.size)
        self._store, self._file = store, file

    def readall(self) -> bytes:
        return self._fetch(self._file.size)

    def readinto(self, buffer: Any) -> int:
        data = self._fetch(min(len(buffer), PART_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, most: int) -> bytes:
        url, start = self._file.url, self._position
        stop = min(start + most, self._file.size)
        if stop <= start:
            return b""
        with self._store.using(url) as filesystem:
            data: bytes = filesystem.cat_file(url, start=start, end=stop)
        self._position += len(data)
        return data


class _Upload:
    """One request for a small file, and parts for a large one."""

    def __init__(self, store: ObjectBackend, url: str) -> None:
        self._store, self._url, self._head = store, url, bytearray()
        self._file: Any = None

    def write(self, data: bytes | memoryview, /) -> None:
        if self._file is None:
            self._head += data
            if len(self._head) <= PART_BYTES:
                return
            data, self._head = memoryview(self._head), bytearray()
        with self._store.using(self._url) as filesystem:
            if self._file is None:
                self._file = filesystem.open(self._url, "wb", block_size=PART_BYTES)
            self._file.write(data)

    def commit(self) -> None:
        with self._store.using(self._url) as filesystem:
            if self._file is None:
                filesystem.pipe_file(self._url, bytes(self._head))
            else:
                self._file.close()

    def abandon(self) -> None:
        if self._file is not None:
            with suppress(Exception):
                self._file.discard()
            self._file.closed = True  # Or its finaliser would publish the part that was written.


class ObjectBackend(Backend):
    extra: ClassVar[str]

    @abstractmethod
    def filesystem(self) -> Any:
        """fsspec reuses an instance for equal arguments, so the endpoint must be among them."""

    @abstractmethod
    def is_transient(self, error: BaseException) -> bool:
        """Whether an error that the SDK stopped retrying may still be temporary."""

    def copy(self, source: str, dest: str) -> None:
        """Return only once `dest` is whole."""
        self.filesystem().cp_file(source, dest)

    def put_new(self, filesystem: Any, url: str, data: bytes) -> None:
        """A write that fails if the object is there."""
        filesystem.pipe_file(url, data, mode="create")

    @contextmanager
    def using(self, url: str) -> Iterator[Any]:
        """The filesystem. What its SDK gives up on is explained, and may fail only one task."""
        try:
            yield self.filesystem()
        except HloflowError:
            raise
        except ImportError:
            raise missing_extra(self.extra, f"{url.partition('://')[0]}://") from None
        except Exception as error:  # Each cloud's library has a family of errors of its own.
            said = " ".join(str(error).split()) or type(error).__name__
            lost = (ConnectionError, TimeoutError)
            if any(isinstance(each, lost) or self.is_transient(each) for each in causes(error)):
                raise TransientStorageError(
                    f"can't reach {url}: {said}",
                    "Check the endpoint and the network, then run the same command: "
                    "finished work is kept.",
                ) from None
            raise StorageError(
                f"can't use {url}: {said}",
                "Check that the bucket exists and that your credentials allow this.",
            ) from None

    def stat(self, url: str) -> FileInfo | None:
        with self.using(url) as filesystem, suppress(FileNotFoundError):
            entry = filesystem.info(url)
            return _file_info(url, entry) if entry["type"] == "file" else None
        return None

    def list_files(self, url: str) -> dict[str, FileInfo]:
        prefix = url.partition("://")[2].rstrip("/") + "/"
        with self.using(url) as filesystem:
            entries = filesystem.find(url.rstrip("/") + "/", detail=True)
        paths = {key.removeprefix(prefix): key for key in entries if key.startswith(prefix)}
        return {
            path: _file_info(f"{url.rstrip('/')}/{path}", entries[key])
            for path, key in sorted(paths.items())
            if path and not path.endswith("/")
        }

    def list_folders(self, url: str) -> list[str]:
        own = url.partition("://")[2].rstrip("/")
        with self.using(url) as filesystem, suppress(FileNotFoundError):
            entries = filesystem.ls(url.rstrip("/") + "/", detail=True)
            paths = {each["name"].rstrip("/") for each in entries if each["type"] == "directory"}
            return sorted(path.rpartition("/")[2] for path in paths - {own})
        return []

    def fetch(self, url: str) -> bytes | None:
        with self.using(url) as filesystem, suppress(FileNotFoundError):
            # s3fs would otherwise ask for the size first.
            data: bytes = filesystem.cat_file(url, max_concurrency=1)
            return data
        return None

    def write_if_absent(self, url: str, data: bytes) -> None:
        try:
            with self.using(url) as filesystem:
                self.put_new(filesystem, url, data)
        except StorageError:  # Each store has errors of its own for a race that was lost.
            if not self.stat(url):
                raise

    def open_read(self, url: str) -> io.RawIOBase:
        file = self.stat(url)
        if file is None:
            raise FileNotFoundError(2, "No such object")
        return _RangeReader(self, file)

    @contextmanager
    def create(self, url: str, *, durable: bool = True) -> Iterator[Writer]:
        upload = _Upload(self, url)
        try:
            yield upload
            upload.commit()
        except BaseException:
            upload.abandon()
            raise

    def remove(self, url: str) -> None:
        with self.using(url) as filesystem, suppress(FileNotFoundError):
            filesystem.rm_file(url)

    def move(self, source: str, dest: str) -> None:
        with self.using(dest):
            self.copy(source, dest)
        self.remove(source)
