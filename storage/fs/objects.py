"""Files in S3, Google Cloud Storage or Azure, through fsspec and each cloud's own credentials."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from hloflow.spec.errors import HloflowError, StorageError, TransientStorageError, missing_extra
from hloflow.spec.sizes import MIB
from hloflow.storage.fs.backend import Backend, FileInfo, RemoteReader, Writer
from hloflow.storage.fs.clouds import CLOUDS, Cloud

PART_BYTES = 32 * MIB
"""S3 allows 10,000 parts of at least 5 MiB, so one object can hold 312 GiB."""


def _cloud(url: str) -> Cloud:
    return CLOUDS[url.partition("://")[0]]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """fsspec's back ends wrap their SDKs' errors."""
    while error:
        yield error
        error = error.__cause__


@contextmanager
def _using(url: str) -> Iterator[Any]:
    """The URL's filesystem. What its SDK gives up on is explained, and may fail only one task."""
    cloud = _cloud(url)
    try:
        yield cloud.filesystem()
    except HloflowError:
        raise
    except ImportError:
        raise missing_extra(cloud.extra, f"{url.partition('://')[0]}://") from None
    except Exception as error:  # Each cloud's library has a family of errors of its own.
        said = " ".join(str(error).split()) or type(error).__name__
        if any(
            isinstance(e, ConnectionError | TimeoutError) or cloud.is_transient(e)
            for e in _causes(error)
        ):
            raise TransientStorageError(
                f"can't reach {url}: {said}",
                "Check the endpoint and the network, then run the same command: "
                "finished work is kept.",
            ) from None
        raise StorageError(
            f"can't use {url}: {said}",
            "Check that the bucket exists and that your credentials allow this.",
        ) from None


def _file_info(url: str, entry: dict[str, Any]) -> FileInfo:
    when = entry.get("LastModified") or entry.get("last_modified") or entry.get("mtime")
    version = str(entry.get("ETag") or entry.get("etag") or when).strip('"')
    return FileInfo(
        url, entry["size"], version, when.timestamp() if isinstance(when, datetime) else 0
    )


class _RangeReader(RemoteReader):
    def __init__(self, file: FileInfo) -> None:
        super().__init__(file.size)
        self._file = file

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
        with _using(url) as filesystem:
            data: bytes = filesystem.cat_file(url, start=start, end=stop)
        self._position += len(data)
        return data


class _Upload:
    """One request for a small file, and parts for a large one."""

    def __init__(self, url: str) -> None:
        self._url, self._head = url, bytearray()
        self._file: Any = None

    def write(self, data: bytes | memoryview, /) -> None:
        if self._file is None:
            self._head += data
            if len(self._head) <= PART_BYTES:
                return
            data, self._head = memoryview(self._head), bytearray()
        with _using(self._url) as filesystem:
            if self._file is None:
                self._file = filesystem.open(self._url, "wb", block_size=PART_BYTES)
            self._file.write(data)

    def commit(self) -> None:
        with _using(self._url) as filesystem:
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
    def stat(self, url: str) -> FileInfo | None:
        with _using(url) as filesystem, suppress(FileNotFoundError):
            entry = filesystem.info(url)
            return _file_info(url, entry) if entry["type"] == "file" else None
        return None

    def list_files(self, url: str) -> dict[str, FileInfo]:
        prefix = url.partition("://")[2].rstrip("/") + "/"
        with _using(url) as filesystem:
            entries = filesystem.find(url.rstrip("/") + "/", detail=True)
        paths = {key.removeprefix(prefix): key for key in entries if key.startswith(prefix)}
        return {
            path: _file_info(f"{url.rstrip('/')}/{path}", entries[key])
            for path, key in sorted(paths.items())
            if path and not path.endswith("/")
        }

    def open_read(self, url: str) -> io.RawIOBase:
        file = self.stat(url)
        if file is None:
            raise FileNotFoundError(2, "No such object")
        return _RangeReader(file)

    @contextmanager
    def create(self, url: str, *, durable: bool = True) -> Iterator[Writer]:
        upload = _Upload(url)
        try:
            yield upload
            upload.commit()
        except BaseException:
            upload.abandon()
            raise

    def remove(self, url: str) -> None:
        with _using(url) as filesystem, suppress(FileNotFoundError):
            filesystem.rm_file(url)

    def move(self, source: str, dest: str) -> None:
        with _using(dest):
            _cloud(dest).copy(source, dest)
        self.remove(source)

    def tidy(self, url: str, ours: Callable[[str], bool]) -> None:
        with _using(url):
            _cloud(url).abort_uploads(url, ours)
