"""Reading the files of a model on the hub.

A file comes from the local Hugging Face cache where it is there, and by ranged requests where it
isn't, so that a worker fetches only the bytes that it streams.
"""

from __future__ import annotations

import errno
import functools
import io
import os
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import quote

from hloflow.spec.errors import InputError
from hloflow.storage import files, hub
from hloflow.storage.backend import Backend, FileInfo, RemoteReader, Writer


class _RangedReader(RemoteReader):
    def __init__(self, place: hub.Place, size: int) -> None:
        self._what = f"{place.repo}/{place.path}"
        self._url = f"{hub.endpoint()}/{place.repo}/resolve/{place.commit}/{quote(place.path)}"
        super().__init__(size)

    def readall(self) -> bytes:
        rest = bytearray(max(self._size - self._position, 0))
        self.readinto(rest)
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        for start in range(0, len(view), files.REMOTE_CHUNK_BYTES):
            part = view[start : start + files.REMOTE_CHUNK_BYTES]
            hub.ask(self._what, functools.partial(self._fill, part))
            self._position += len(part)
        return len(view)

    def _fill(self, view: memoryview) -> None:
        utils = hub.library().utils
        span = f"bytes={self._position}-{self._position + len(view) - 1}"
        headers = utils.build_hf_headers(headers={"Range": span, "Accept-Encoding": "identity"})
        with utils.get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=hub.TIMEOUT_SECONDS
        ) as response:
            utils.hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else self._position  # A mirror may send all.
            for chunk in response.iter_bytes():
                wanted = memoryview(chunk)[skip : skip + len(view)]
                view[: len(wanted)] = wanted
                view, skip = view[len(wanted) :], max(skip - len(chunk), 0)
                if not len(view) and response.status_code != 206:
                    break
        if len(view):
            raise ConnectionError("the response ended early")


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
        raise FileNotFoundError(errno.ENOENT, "it isn't on the hub, or the hub can't be reached")

    def create(self, url: str, *, durable: bool = True) -> AbstractContextManager[Writer]:
        raise _read_only(url)

    def remove(self, url: str) -> None:
        raise _read_only(url)

    def remove_tree(self, url: str) -> None:
        raise _read_only(url)

    def move(self, source: str, dest: str) -> None:
        raise _read_only(dest)
