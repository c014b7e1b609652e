"""The cache: things that are costly to make, named by a digest of what they were made from."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

import platformdirs

from hloflow.spec import digests
from hloflow.spec.errors import DoesNotFitError, StorageError
from hloflow.storage import files
from hloflow.storage.backend import FileInfo

KINDS = ("executables", "exports", "unpacked")
"""The cache's folders. Nothing else under its root is ever listed or deleted."""

_DIGEST_CHARACTERS = 64


def _user_folder() -> str:
    return platformdirs.user_cache_dir("hloflow")


def default_root() -> str:
    return files.absolute(os.environ.get("HLOFLOW_CACHE_DIR") or _user_folder())


@dataclass(frozen=True)
class Cache:
    """A folder or object-store prefix. An entry is its content's digest, then the content."""

    root: str

    def get(self, kind: str, key: str) -> bytes | None:
        """The entry, or None if it is absent or damaged."""
        url = files.join(self.root, kind, key)
        try:
            if files.stat(url) is None:
                return None
            entry = files.read_bytes(url)
        except StorageError:
            return None
        recorded, content = entry[:_DIGEST_CHARACTERS], entry[_DIGEST_CHARACTERS:]
        if recorded != digests.digest(content).encode():
            return None
        if not files.is_remote(url):
            with suppress(OSError):  # Pruning goes by the time of last use.
                os.utime(url)
        return content

    def put(self, kind: str, key: str, content: bytes) -> None:
        """Store an entry. A cache that is full or read-only costs time, never the job."""
        with suppress(StorageError, DoesNotFitError):
            entry = digests.digest(content).encode() + content
            files.write_bytes(files.join(self.root, kind, key), entry)

    def entries(self, kind: str) -> list[FileInfo]:
        return list(files.list_files(files.join(self.root, kind)).values())

    def prune(self, *, unused_since: float, max_bytes: int | None) -> list[FileInfo]:
        """Delete entries last used before a time, then the oldest until `max_bytes` remain."""
        newest_first = sorted(
            (entry for kind in KINDS for entry in self.entries(kind)), key=lambda e: -e.modified
        )
        removed, total = [], 0
        for entry in newest_first:
            total += entry.size
            if entry.modified < unused_since or (max_bytes is not None and total > max_bytes):
                files.remove(entry.url)
                removed.append(entry)
        return removed
