"""A folder's ledger, which is read without a lock and changed atomically.

    FOLDER/.hloflow-series/ledger/0000000012.json    the highest number is the ledger
    FOLDER/.hloflow-series/failed/NAME.json          the last failed attempt at FOLDER/NAME
    FOLDER/.hloflow-series/failed/NAME/              its report and reproducer

A change creates the next number, which only one writer can do. The others read it and try again. A
writer that is killed has either made the whole change or none of it.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from hloflow.spec.errors import IntegrityError, StorageError, TransientStorageError
from hloflow.spec.series import NAME, Ledger
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned

T = TypeVar("T")

SERIES = ".hloflow-series"

_VERSION = re.compile(r"\d{10}\.json")
_KEPT_VERSIONS = 16


def split(url: str) -> tuple[str, str]:
    """A bundle's folder, and its name there. A bundle that is a whole bucket is its own folder."""
    folder, _, name = url.rpartition("/")
    return (url, "bucket") if folder.endswith(":/") else (folder or "/", name)


def failure_folder(dest: str) -> str:
    folder, name = split(dest)
    return files.join(folder, SERIES, "failed", name)


def _versions(folder: str) -> Owned:
    return Owned.named(files.join(folder, SERIES, "ledger"), _VERSION)


def _newest(folder: str) -> tuple[int, Ledger]:
    versions = _versions(folder)
    while numbered := sorted(filter(_VERSION.fullmatch, versions.present())):
        url = files.join(versions.root, numbered[-1])
        if (data := files.fetch(url)) is None:  # Many changes have been made since the listing.
            continue
        try:
            return int(numbered[-1].removesuffix(".json")), Ledger.model_validate_json(data)
        except ValueError:
            raise IntegrityError(
                f"{url}, which holds the names of {folder}, is damaged or from a newer hloflow",
                "Upgrade hloflow, or delete that file to go back to before the last change.",
                damaged=[url],
            ) from None
    return 0, Ledger()


def read(folder: str) -> Ledger:
    return _newest(folder)[1]


def beside(dest: str) -> Ledger:
    """The ledger of DEST's folder, or an empty one for credentials that reach only DEST."""
    if files.scheme(dest) != "hf":
        try:
            return read(split(dest)[0])
        except StorageError as error:
            if isinstance(error, TransientStorageError):
                raise
    return Ledger()


def resolve(url: str) -> str:
    """The bundle that a name points to, if the URL ends in one. Else the URL itself."""
    folder, last = split(url)
    name = beside(url).names.get(last) if NAME.fullmatch(last) else None
    return files.join(folder, name.now.bundle) if name else url


def update(folder: str, change: Callable[[Ledger], tuple[Ledger, T]]) -> T:
    """`change` is called again if another writer came first."""
    versions = _versions(folder)
    while True:
        number, old = _newest(folder)
        new, result = change(old)
        if new == old:
            return result
        data = new.replace(change=uuid.uuid4().hex).model_dump_json(indent=1).encode()
        url = files.join(versions.root, f"{number + 1:010}.json")
        files.write_if_absent(url, data)
        # The number may also be free because it is so old that it was deleted.
        if files.fetch(url) == data and _newest(folder)[0] <= number + _KEPT_VERSIONS:
            with suppress(StorageError):
                _trim(versions, number + 1)
            return result


def _trim(versions: Owned, newest: int) -> None:
    """Old versions go, and with them what writers that were killed in their time have left."""
    present = versions.present()
    if oldest := present.get(name := f"{newest - _KEPT_VERSIONS + 1:010}.json"):
        for path, file in present.items():
            if path < name if _VERSION.fullmatch(path) else file.modified < oldest.modified:
                versions.remove(path)
