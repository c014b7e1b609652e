"""Reading the files of a model on the hub.

A file comes from the local Hugging Face cache where it is there, and by ranged requests where it
isn't, so that a worker fetches only the bytes that it streams. The hub counts requests against a
quota, so it is asked once where a file is, and a range is one request however long it is.
"""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Generator
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlsplit

from hloflow.spec.errors import InputError
from hloflow.storage.fs import files, hub
from hloflow.storage.fs.backend import Backend, FileInfo, RemoteReader, Writer

_FRUITLESS_REQUESTS = 3
_EXPIRED = (400, 401, 403)

_locations: dict[str, str] = {}
"""For a file's address on the hub, where its bytes are: mostly a signed link to a CDN."""


def _locate(address: str) -> str:
    if address not in _locations:
        found = hub.library().get_hf_file_metadata(
            address,
            headers={"Accept": "*/*"},  # Or it describes the file for Xet, and gives no link.
            timeout=hub.TIMEOUT_SECONDS,
            endpoint=hub.endpoint(),
            retry_on_errors=True,
        )
        _locations[address] = found.location
    return _locations[address]


def _request(address: str, start: int, stop: int) -> Generator[memoryview, None, None]:
    """Some or all of a range, from its start."""
    utils, location = hub.library().utils, _locate(address)
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    if on_hub := urlsplit(location)[:2] == urlsplit(address)[:2]:  # The token goes nowhere else.
        headers = utils.build_hf_headers(headers=headers)
    with utils.http_stream_backoff(
        "GET", location, headers=headers, timeout=hub.TIMEOUT_SECONDS
    ) as response:
        if response.status_code in _EXPIRED and not on_hub:
            _locations.pop(address, None)
            return
        utils.hf_raise_for_status(response)
        at = start if response.status_code == 206 else 0  # A mirror may send it all.
        try:
            for chunk in response.iter_bytes():
                yield memoryview(chunk)[max(start - at, 0) : max(stop - at, 0)]
                at += len(chunk)
                if at > stop:
                    return
        except utils.httpx.TransportError:
            return


def _stream(place: hub.Place, start: int, stop: int) -> Generator[memoryview, None, None]:
    """A range, taken up again where a response breaks off."""
    where = {"revision": place.commit, "endpoint": hub.endpoint()}
    address, fruitless = hub.library().hf_hub_url(place.repo, place.path, **where), 0
    with hub.asking(f"{place.repo}/{place.path}"):
        while start < stop:
            if fruitless == _FRUITLESS_REQUESTS:
                raise ConnectionError("its responses hold nothing")
            fruitless += 1
            for piece in filter(len, _request(address, start, stop)):
                start, fruitless = start + len(piece), 0
                yield piece


class _RangedReader(RemoteReader):
    def __init__(self, place: hub.Place, size: int) -> None:
        super().__init__(size)
        self._place, self._piece = place, memoryview(b"")
        self._pieces: Generator[memoryview, None, None] | None = None
        self._coming = range(0)

    def readall(self) -> bytes:
        rest = bytearray(max(self._size - self._position, 0))
        self.readinto(rest)
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        count, stop = len(view), self._position + len(view)
        if not self._pieces or self._coming.start != self._position or self._coming.stop < stop:
            self._coming = range(self._position, min(max(stop, self.planned_stop), self._size))
            self._pieces = _stream(self._place, self._coming.start, self._coming.stop)
            self._piece = memoryview(b"")
        while len(view):
            self._piece = self._piece or next(self._pieces)
            taken = min(len(view), len(self._piece))
            view[:taken] = self._piece[:taken]
            view, self._piece = view[taken:], self._piece[taken:]
        self._position, self._coming = stop, range(stop, self._coming.stop)
        if not self._coming:
            next(self._pieces, None)  # A response that is read to its end frees its connection.
        return count

    def close(self) -> None:
        if self._pieces:
            self._pieces.close()
        super().close()


def _read_only(url: str) -> InputError:
    return InputError(f"can't write {url}: the hub is only read", "Use a local path or a bucket.")


class HubBackend(Backend):
    """A file's version is its commit, whether or not it is cached."""

    def stat(self, url: str) -> FileInfo | None:
        place = hub.Place.of(url)
        if not place.path:
            return None
        cached = hub.cached_path(url)
        size = os.path.getsize(cached) if cached else hub.file_sizes(place).get(place.path)
        return None if size is None else FileInfo(url, size, place.commit)

    def list_files(self, url: str) -> dict[str, FileInfo]:
        place = hub.Place.of(url)
        prefix = f"{place.path.rstrip('/')}/".lstrip("/")
        below = {
            n[len(prefix) :]: size
            for n, size in hub.file_sizes(place).items()
            if n.startswith(prefix)
        }
        return {n: FileInfo(files.join(url, n), below[n], place.commit) for n in sorted(below)}

    def open_read(self, url: str) -> io.RawIOBase:
        if cached := hub.cached_path(url):
            return io.FileIO(cached)
        if info := self.stat(url):
            return _RangedReader(hub.Place.of(url), info.size)
        raise FileNotFoundError(errno.ENOENT, "it isn't on the hub, or isn't cached")

    def create(self, url: str, *, durable: bool = True) -> AbstractContextManager[Writer]:
        raise _read_only(url)

    def remove(self, url: str) -> None:
        raise _read_only(url)

    def move(self, source: str, dest: str) -> None:
        raise _read_only(dest)
