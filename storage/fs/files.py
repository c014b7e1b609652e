"""Files by path or URL. Everything above this module treats the two alike."""

from __future__ import annotations

import errno
import functools
import importlib
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hloflow.spec import credentials
from hloflow.spec.errors import DoesNotFitError, InputError, StorageError
from hloflow.spec.sizes import MIB, format_size
from hloflow.storage.fs.backend import Backend, FileInfo, RemoteReader, Writer
from hloflow.storage.fs.spool import Spool

CHUNK_BYTES = 4 * MIB
"""What a local stream holds at a time: small enough to stay in the CPU's cache."""

REMOTE_CHUNK_BYTES = 16 * MIB

_spools: list[Spool] = []

_BACKENDS = {
    "": "local.LocalBackend",
    "s3": "clouds.S3",
    "gs": "clouds.Google",
    "az": "clouds.Azure",
    "hf": "hub_backend.HubBackend",
}


def scheme(url: str) -> str:
    head, separator, _ = url.partition("://")
    return head if separator and head.isalnum() else ""


def is_remote(url: str) -> bool:
    return bool(scheme(url))


@functools.cache
def _backend_for(name: str) -> Backend:
    if name not in _BACKENDS:
        raise InputError(
            f"{name}:// locations aren't supported", "Use a local path, s3://, gs:// or az://."
        )
    module, _, kind = _BACKENDS[name].partition(".")
    made: Backend = getattr(importlib.import_module(f"{__package__}.{module}"), kind)()
    return made


def backend(url: str) -> Backend:
    return _backend_for(scheme(url))


def absolute(url: str) -> str:
    """The location as a worker in another folder must name it."""
    if credentials.in_url(url):  # Locations are logged and recorded.
        raise InputError(
            f"{url} holds credentials",
            "Take them out, and set them in the environment, as in AWS_SECRET_ACCESS_KEY.",
        )
    url = url.removeprefix("file://")
    return url.rstrip("/") if is_remote(url) else os.path.abspath(os.path.expanduser(url))


def destination(url: str) -> str:
    """`absolute`, for a place to write to: an empty one must not mean the current folder."""
    if not url.strip():
        raise InputError("DEST is empty", "Name the folder that the bundle should go in.")
    if "\n" in url or "\r" in url:
        raise InputError(f"DEST has a line break: {url!r}", "Take it out.")
    if scheme(url) == "hf":
        raise InputError("DEST can't be on the hub", "Use a local path, s3://, gs:// or az://.")
    return absolute(url)


def join(folder: str, *parts: str) -> str:
    return "/".join((folder.rstrip("/"), *parts))


@contextmanager
def explained(verb: str, url: str) -> Iterator[None]:
    """Turn an operating system's failure into an error for users."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DoesNotFitError(
                f"the disk is full: can't {verb} {url} ({error.strerror})",
                "Free some space and run the same command again; finished work is kept.",
            ) from None
        raise StorageError(
            f"can't {verb} {url}: {error.strerror or error}", "Check the path and its permissions."
        ) from None


def stat(url: str) -> FileInfo | None:
    """The file at `url`; None for a folder or for nothing."""
    with explained("read", url):
        return _spools[-1].stat(url, backend(url).stat) if _spools else backend(url).stat(url)


def require(url: str) -> FileInfo:
    """The file at `url`, which the user named."""
    if info := stat(url):
        return info
    cause = "is a folder, not a file" if os.path.isdir(url) else "doesn't exist"
    raise InputError(f"{url} {cause}", "Check the path.")


def list_files(url: str) -> dict[str, FileInfo]:
    """Every file below a folder, by relative path, in order."""
    with explained("list", url):
        return backend(url).list_files(url)


def list_folders(url: str) -> list[str]:
    """The names of the folders directly in a folder. Nothing below them is listed."""
    with explained("list", url):
        return backend(url).list_folders(url)


@contextmanager
def spooled(spool: Spool) -> Iterator[None]:
    """In the block, all of this process's reads of remote files go through `spool`."""
    _spools.append(spool)
    try:
        yield
    finally:
        _spools.remove(spool)


def _open(url: str) -> io.RawIOBase:
    opener = functools.partial(backend(url).open_read, url)
    return _spools[-1].open_read(url, opener) if _spools and is_remote(url) else opener()


def mappable(url: str, offset: int, length: int) -> str | int | None:
    """The path or descriptor of a local file that has this range in its place, if there is one."""
    if not is_remote(url) or not _spools:
        return None if is_remote(url) else url
    opener = functools.partial(backend(url).open_read, url)
    with explained("read", url):
        return _spools[-1].hold(url, opener, offset, offset + length)


def open_read(url: str) -> io.BufferedReader:
    """A seekable reader."""
    with explained("read", url):
        return io.BufferedReader(_open(url), MIB if is_remote(url) else 1 << 16)


def read_bytes(url: str, offset: int = 0, length: int = -1) -> bytes:
    """A small file, or up to `length` bytes of any file."""
    with explained("read", url), open_read(url) as reader:
        reader.seek(offset)
        return reader.read(length)


def read_limited(url: str, most: int, what: str) -> bytes:
    """A whole file that the user named as `what`. One of more than `most` bytes isn't read."""
    size = file.size if (file := stat(url)) else 0
    data = read_bytes(url, 0, (size or most) + 1) if size <= most else b""  # A device has no size.
    if max(size, len(data)) > most:
        raise InputError(
            f"{url} is too large for {what}: the limit is {format_size(most)}"
            + (f", and it has {format_size(size)}" if size else ""),
            "Check that this is the file that you meant.",
        )
    return data


def fetch(url: str) -> bytes | None:
    """A small file in one request, or None where there is none."""
    with explained("read", url):
        return backend(url).fetch(url)


def read_into(url: str, offset: int, buffer: memoryview) -> None:
    """Fill `buffer` from a range of a file."""
    with explained("read", url), _open(url) as reader:
        reader.seek(offset)
        _fill(reader, buffer, url)


def read_chunks(url: str, offset: int, length: int) -> Iterator[memoryview]:
    """A range of a file, through one reused buffer: each chunk is valid until the next.

    Every chunk but the last has the same size, a power of two.
    """
    if not length:
        return
    size = min(length, REMOTE_CHUNK_BYTES if is_remote(url) else CHUNK_BYTES)
    buffer = memoryview(bytearray(size))
    with explained("read", url), _open(url) as reader:
        reader.seek(offset)
        if isinstance(reader, RemoteReader):
            reader.planned_stop = offset + length
        for start in range(0, length, size):
            chunk = buffer[: length - start]
            _fill(reader, chunk, url)
            yield chunk


def _fill(reader: io.RawIOBase, buffer: memoryview, url: str) -> None:
    while len(buffer):
        count = reader.readinto(buffer)
        if not count:
            raise InputError(
                f"{url} ends early, at byte {reader.tell()}",
                "It is truncated, or changed while it was read. Fetch it again.",
            )
        buffer = buffer[count:]


@contextmanager
def create(url: str, *, durable: bool = True) -> Iterator[Writer]:
    """A writer whose file appears whole, and only if the block doesn't raise.

    Many files are faster made without `durable`, and then given to `sync` together.
    """
    with explained("write", url), backend(url).create(url, durable=durable) as writer:
        yield writer


def sync(urls: Sequence[str]) -> None:
    if urls:
        with explained("write", urls[0]):
            backend(urls[0]).sync(urls)


def release(url: str) -> None:
    with explained("write", url):
        backend(url).release(url)


def write_bytes(url: str, data: bytes) -> None:
    with create(url) as writer:
        writer.write(data)


def write_if_absent(url: str, data: bytes) -> None:
    """A file that is there stays as it is, even if it came a moment ago."""
    with explained("write", url):
        backend(url).write_if_absent(url, data)


def move(source: str, dest: str) -> None:
    with explained("write", dest):
        backend(dest).move(source, dest)


def top_level(url: str) -> set[str]:
    """The names directly in a folder, or none if it isn't there."""
    if is_remote(url):
        return {path.partition("/")[0] for path in list_files(url)}
    with explained("read", url):
        return set(os.listdir(url)) if os.path.isdir(url) else set()
