"""Files in S3, Google Cloud Storage or Azure, through fsspec and each cloud's own credentials."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

from hloflow.spec.errors import HloflowError, StorageError, TransientStorageError, missing_extra
from hloflow.spec.sizes import MIB
from hloflow.storage.backend import Backend, FileInfo, RemoteReader, Writer

T = TypeVar("T")

PART_BYTES = 32 * MIB
"""S3 allows 10,000 parts of at least 5 MiB, so one object can hold 312 GiB."""

_EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}

# Each cloud's library would ask its metadata address for credentials. Users opt in to that.
_NO_METADATA_LOOKUP = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "dev",
}
_TRANSIENT_WORDS = ("connect", "timeout", "timedout", "payload", "incompleteread", "httpclient")
_TRANSIENT_CODES = ("slowdown", "serviceunavailable", "internalerror", "nosuchupload", "throttl")


def _patience() -> float:
    """Seconds for which a failing request is retried."""
    return float(os.environ.get("HLOFLOW_STORAGE_PATIENCE", "60"))


def _filesystem(url: str) -> Any:
    scheme = url.partition("://")[0]
    for name, value in _NO_METADATA_LOOKUP.items():
        os.environ.setdefault(name, value)
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme == "s3":
        # fsspec reuses an instance for equal arguments, so the endpoint must be among them.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        options["config_kwargs"] = {"retries": {"mode": "standard", "max_attempts": 2}}
        options.update({"endpoint_url": endpoint} if endpoint else {})
    elif scheme == "gs":
        options["token"] = "anon" if "STORAGE_EMULATOR_HOST" in os.environ else "google_default"
    try:
        import fsspec

        return fsspec.filesystem(scheme, **options)
    except ImportError:
        raise missing_extra(_EXTRAS[scheme], f"{scheme}://") from None


def _is_transient(error: BaseException) -> bool:
    causes = [error, *filter(None, [error.__cause__])]
    kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__).lower()
    text = " ".join(map(str, causes)).lower()
    server_fault = any(f"({status})" in text for status in (429, 500, 502, 503, 504))
    named = any(word in kinds for word in _TRANSIENT_WORDS)
    return named or server_fault or any(code in text for code in _TRANSIENT_CODES)


def _explain(error: Exception, url: str) -> StorageError:
    if _is_transient(error):
        return TransientStorageError(
            f"can't reach {url}: {error}",
            "Check the endpoint and the network, then run the same command: finished work is kept.",
        )
    return StorageError(
        f"can't use {url}: {str(error) or type(error).__name__}",
        "Check that the bucket exists and that your credentials allow this.",
    )


def _retrying(url: str, request: Callable[[Any], T]) -> T:
    deadline, pause = time.monotonic() + _patience(), 0.25
    while True:
        try:
            return request(_filesystem(url))
        except HloflowError:
            raise
        except Exception as error:  # Each cloud's library has a family of errors of its own.
            if not _is_transient(error) or time.monotonic() + pause > deadline:
                raise _explain(error, url) from None
        time.sleep(pause)
        pause = min(2 * pause, 8)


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
        data: bytes = _retrying(url, lambda fs: fs.cat_file(url, start=start, end=stop))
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
            self._file = _filesystem(self._url).open(self._url, "wb", block_size=PART_BYTES)
        with self._explained():
            self._file.write(data)

    def commit(self) -> None:
        if self._file is None:
            _retrying(self._url, lambda fs: fs.pipe_file(self._url, bytes(self._head)))
        else:
            with self._explained():
                self._file.close()

    def abandon(self) -> None:
        if self._file is not None:
            with suppress(Exception):
                self._file.discard()
            self._file.closed = True  # Or its finaliser would publish the part that was written.

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A part can't be sent again from here, so the task that owns the file starts it anew."""
        try:
            yield
        except Exception as error:
            raise _explain(error, self._url) from None


class ObjectBackend(Backend):
    def stat(self, url: str) -> FileInfo | None:
        def request(filesystem: Any) -> FileInfo | None:
            try:
                entry = filesystem.info(url)
            except FileNotFoundError:
                return None
            return _file_info(url, entry) if entry["type"] == "file" else None

        return _retrying(url, request)

    def list_files(self, url: str) -> dict[str, FileInfo]:
        prefix = url.partition("://")[2].rstrip("/") + "/"
        entries = _retrying(url, lambda fs: fs.find(url.rstrip("/") + "/", detail=True))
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
        def request(filesystem: Any) -> None:
            with suppress(FileNotFoundError):
                filesystem.rm_file(url)

        _retrying(url, request)

    def remove_tree(self, url: str) -> None:
        for file in self.list_files(url).values():
            self.remove(file.url)

    def move(self, source: str, dest: str) -> None:
        _retrying(dest, lambda fs: fs.cp_file(source, dest))
        self.remove(source)

    def tidy(self, url: str) -> None:
        """Abort S3 uploads that were never completed: they are invisible, and still billed."""
        if not url.startswith("s3://"):
            return
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        place = {"Bucket": bucket, "Prefix": f"{prefix}/" if prefix else ""}

        def request(filesystem: Any) -> None:
            with suppress(PermissionError):
                listing = filesystem.call_s3("list_multipart_uploads", **place)
                for upload in listing.get("Uploads", []):
                    which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    filesystem.call_s3("abort_multipart_upload", Bucket=bucket, **which)

        _retrying(url, request)
