"""The files of a model on the Hugging Face hub, as `hf://org/name@commit/file`.

A file comes from the local Hugging Face cache where it is there, and by ranged requests where it
isn't, so that a worker fetches only the bytes that it streams. The hub counts requests against a
quota, so it is asked once where a file is, and a range is one request however long it is.

`huggingface_hub` makes the requests, waits out rate limits and faults, and alone writes its cache.
"""

from __future__ import annotations

import errno
import functools
import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from hloflow.spec.errors import (
    InputError,
    StorageError,
    TransientStorageError,
    first_line,
    missing_extra,
)
from hloflow.storage.fs.backend import Backend, FileInfo, RemoteReader, Writer
from hloflow.storage.fs.local import LocalBackend

TIMEOUT_SECONDS = 60
_URL = re.compile(r"hf://(?P<repo>[^@]+)@(?P<commit>[0-9a-f]{40})(/(?P<path>.*))?")
_FRUITLESS_REQUESTS = 3
_EXPIRED = (400, 401, 403)

_locations: dict[str, str] = {}
"""For a file's address on the hub, where its bytes are: mostly a signed link to a CDN."""


def library() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import huggingface_hub.constants
        import huggingface_hub.errors
        import huggingface_hub.utils
    except ModuleNotFoundError:
        raise missing_extra("torch", "Reading from the Hugging Face hub") from None
    return huggingface_hub


def endpoint() -> str:
    return str(os.environ.get("HF_ENDPOINT") or library().constants.ENDPOINT).rstrip("/")


def cache_folder() -> str:
    return os.path.expanduser(os.environ.get("HF_HUB_CACHE") or library().constants.HF_HUB_CACHE)


def is_offline() -> bool:
    """The cache is used in place of the hub only then, and never after a failed request."""
    asked = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    return asked or bool(library().is_offline_mode())


def not_cached(what: str) -> StorageError:
    return StorageError(
        f"{what} isn't in the Hugging Face cache, and HF_HUB_OFFLINE is set",
        "Unset it, or download the model first.",
    )


@contextmanager
def asking(what: str) -> Iterator[None]:
    """Explain a request that failed, once the library has given up on it."""
    if is_offline():
        raise not_cached(what)
    httpx = library().utils.httpx  # Which package that is depends on the release.
    try:
        yield
    except (httpx.HTTPError, ConnectionError, library().errors.EntryNotFoundError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 500)
        if status < 500 and status not in (408, 429):
            raise _refusal(what, error, status) from None
        cause = first_line(error)
        raise TransientStorageError(
            f"can't fetch {what} from {endpoint()}: {cause}",
            "Check the network and HF_ENDPOINT, then run the same command again.",
            "To use what the Hugging Face cache has, however old, set HF_HUB_OFFLINE=1.",
        ) from None


def _refusal(what: str, error: Exception, status: int) -> InputError:
    if isinstance(error, library().errors.GatedRepoError):
        return InputError(
            f"{what} is a gated model",
            "Accept its terms on its hub page, and set HF_TOKEN to a token of that account.",
        )
    if isinstance(error, library().errors.RevisionNotFoundError):
        return InputError(f"the hub has no revision {what}", "Use a branch, tag or commit of it.")
    return InputError(
        f"{what} isn't a local path, and the hub doesn't give it (HTTP {status})",
        "Check the name. For a private or gated model, set HF_TOKEN.",
    )


@dataclass(frozen=True)
class HubPath:
    repo: str
    commit: str
    path: str

    @classmethod
    def of(cls, url: str) -> HubPath:
        match = _URL.fullmatch(url)
        if not match or ".." in url.split("/"):
            raise InputError(f"{url} isn't a hub location", "Write it like org/name@revision.")
        return cls(match["repo"], match["commit"], match["path"] or "")

    @property
    def cached(self) -> str:
        folder = "--".join(("models", *self.repo.split("/")))
        return os.path.join(cache_folder(), folder, "snapshots", self.commit, self.path)


def cached_path(url: str) -> str | None:
    """The file's copy in the local Hugging Face cache, if it has one."""
    path = HubPath.of(url).cached
    return path if os.path.isfile(path) else None


@functools.cache
def _listing(origin: str, repo: str, commit: str) -> dict[str, int]:
    with asking(f"{repo}@{commit}"):
        api = library().HfApi(endpoint=origin)
        tree = api.list_repo_tree(repo, revision=commit, recursive=True)
        return {each.path: each.size for each in tree if isinstance(each, library().RepoFile)}


def file_sizes(place: HubPath) -> dict[str, int]:
    """The size of every file at the commit, or when offline of those that are cached."""
    if not is_offline():
        return _listing(endpoint(), place.repo, place.commit)
    if cached := LocalBackend().list_files(HubPath(place.repo, place.commit, "").cached):
        return {name: info.size for name, info in cached.items()}
    raise not_cached(f"{place.repo}@{place.commit}")


def _locate(address: str) -> str:
    if address not in _locations:
        found = library().get_hf_file_metadata(
            address,
            headers={"Accept": "*/*"},  # Or it describes the file for Xet, and gives no link.
            timeout=TIMEOUT_SECONDS,
            endpoint=endpoint(),
            retry_on_errors=True,
        )
        _locations[address] = found.location
    return _locations[address]


def _request(address: str, start: int, stop: int) -> Generator[memoryview, None, None]:
    """Some or all of a range, from its start."""
    utils, location = library().utils, _locate(address)
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    if on_hub := urlsplit(location)[:2] == urlsplit(address)[:2]:  # The token goes nowhere else.
        headers = utils.build_hf_headers(headers=headers)
    with utils.http_stream_backoff(
        "GET", location, headers=headers, timeout=TIMEOUT_SECONDS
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


def _stream(place: HubPath, start: int, stop: int) -> Generator[memoryview, None, None]:
    """A range, taken up again where a response breaks off."""
    where = {"revision": place.commit, "endpoint": endpoint()}
    address, fruitless = library().hf_hub_url(place.repo, place.path, **where), 0
    with asking(f"{place.repo}/{place.path}"):
        while start < stop:
            if fruitless == _FRUITLESS_REQUESTS:
                raise ConnectionError("its responses hold nothing")
            fruitless += 1
            for piece in filter(len, _request(address, start, stop)):
                start, fruitless = start + len(piece), 0
                yield piece


class _RangedReader(RemoteReader):
    def __init__(self, place: HubPath, size: int) -> None:
        super().__init__(size)
        self._place, self._piece = place, memoryview(b"")
        self._pieces: Generator[memoryview, None, None] | None = None
        self._coming = range(0)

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
        place = HubPath.of(url)
        if not place.path:
            return None
        cached = cached_path(url)
        size = os.path.getsize(cached) if cached else file_sizes(place).get(place.path)
        return None if size is None else FileInfo(url, size, place.commit)

    def list_files(self, url: str) -> dict[str, FileInfo]:
        place = HubPath.of(url)
        prefix = f"{place.path.rstrip('/')}/".lstrip("/")
        sizes = sorted(file_sizes(place).items())
        below = ((name.removeprefix(prefix), n) for name, n in sizes if name.startswith(prefix))
        return {name: FileInfo(f"{url.rstrip('/')}/{name}", n, place.commit) for name, n in below}

    def open_read(self, url: str) -> io.RawIOBase:
        if cached := cached_path(url):
            return io.FileIO(cached)
        if info := self.stat(url):
            return _RangedReader(HubPath.of(url), info.size)
        raise FileNotFoundError(errno.ENOENT, "it isn't on the hub, or isn't cached")

    def create(self, url: str, *, durable: bool = True) -> AbstractContextManager[Writer]:
        raise _read_only(url)

    def remove(self, url: str) -> None:
        raise _read_only(url)

    def move(self, source: str, dest: str) -> None:
        raise _read_only(dest)
