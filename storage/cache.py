"""The cache: things that are costly to make, named by a digest of what they were made from."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass

import platformdirs

from hloflow.spec import digests
from hloflow.spec.errors import DoesNotFitError, StorageError
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.ownership import Owned

KINDS = ("executables", "exports", "unpacked")
"""The cache's folders. Nothing else under its root is ever listed or deleted."""

_DIGEST_CHARACTERS = 64
_NAMES = re.compile(
    r"(executables|exports)/[0-9a-f]{64}|unpacked/[0-9a-f]{64}(\.mlirbc|\.safetensors)?"
)


def default_root() -> str:
    return files.absolute(
        os.environ.get("HLOFLOW_CACHE_DIR") or platformdirs.user_cache_dir("hloflow")
    )


def _is_sealed(entry: bytes) -> bool:
    content = memoryview(entry)[_DIGEST_CHARACTERS:]
    return entry[:_DIGEST_CHARACTERS] == digests.digest(content).encode()


@dataclass(frozen=True)
class Cache:
    """A folder or object-store prefix. An entry is its content's digest, then the content."""

    root: str

    def place(self, kind: str, name: str) -> str:
        """Where to write an entry. Entries hold weights, so a new folder is its owner's alone.

        In a root that the user has made writable for a group, it is that group's.
        """
        if not files.is_remote(self.root):
            with files.explained("write", self.root):
                os.makedirs(self.root, 0o700, exist_ok=True)
                shared = os.stat(self.root).st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP
                os.makedirs(
                    os.path.join(self.root, kind), 0o770 if shared else 0o700, exist_ok=True
                )
        return files.join(self.root, kind, name)

    def get(self, kind: str, key: str) -> bytes | None:
        """The entry, or None if it is absent or damaged."""
        url = files.join(self.root, kind, key)
        try:
            entry = files.read_bytes(url)
        except StorageError:
            return None
        if not _is_sealed(entry):
            return None
        if not files.is_remote(url):
            with suppress(OSError):  # Pruning goes by the time of last use.
                os.utime(url)
        return entry[_DIGEST_CHARACTERS:]

    def put(self, kind: str, key: str, content: bytes) -> None:
        """Store an entry. A cache that is full or read-only slows a job, but never fails it."""
        with suppress(StorageError, DoesNotFitError):
            entry = digests.digest(content).encode() + content
            files.write_bytes(self.place(kind, key), entry)

    def entries(self, kind: str) -> list[FileInfo]:
        return list(Owned.named(self.root, _NAMES, (kind,)).present().values())

    def prune(self, *, unused_since: float, max_bytes: int | None) -> list[FileInfo]:
        """Delete entries last used before a time, then the oldest until `max_bytes` remain."""
        ours = Owned.named(self.root, _NAMES, KINDS)
        removed, total = [], 0
        for path, entry in sorted(ours.present().items(), key=lambda item: -item[1].modified):
            total += entry.size
            due = entry.modified < unused_since or (max_bytes is not None and total > max_bytes)
            if due and not _is_anothers(path, entry):
                ours.remove(path)
                removed.append(entry)
        return removed


def _is_anothers(path: str, file: FileInfo) -> bool:
    """Other caches name files by digests too, so an entry must also hold its own."""
    if path.startswith("unpacked/") or not _NAMES.fullmatch(path):
        return False
    head = files.read_bytes(file.url, 0, _DIGEST_CHARACTERS)
    return not (head.isalnum() and _is_sealed(files.read_bytes(file.url)))
