"""A folder's ledger, which is read without a lock and changed atomically.

    FOLDER/.hloflow-series/ledger/0000000012.json    the highest number is the ledger
    FOLDER/hloflow-names.txt                         shows that there are names, if that is lost
    FOLDER/.hloflow-series/failed/NAME.json          the last failed attempt at FOLDER/NAME
    FOLDER/.hloflow-series/failed/NAME/              its report and reproducer

A change creates the next number, which only one writer can do. The others read it and try again. A
writer that is killed has either made the whole change or none of it.
"""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from hloflow.spec.errors import IntegrityError, StorageError, TransientStorageError, some
from hloflow.spec.series import NAME, NAMES_FILE, Ledger, Pointer
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned

T = TypeVar("T")

SERIES = ".hloflow-series"

_VERSION = re.compile(r"\d{10}\.json")
_KEPT_VERSIONS = 16
_LISTED = re.compile(rf"(?m)^({NAME.pattern}) -> ([^/\r\n]+)")
_HEADING = f"# hloflow's names for these bundles. It reads them from {SERIES}/, so copy that too."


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
            otherwise = (
                "delete that file to go back to before the last change"
                if numbered[1:]
                else "delete that file and make each name again with `hloflow promote`"
            )
            raise IntegrityError(
                f"{url}, which holds the names of {folder}, is damaged or from a newer hloflow",
                f"Upgrade hloflow, restore the file from a backup, or {otherwise}.",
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


def pointer_of(url: str) -> Pointer | None:
    """What the ledger has for the name that the URL ends in, if it ends in one."""
    last = split(url)[1]
    name = beside(url).names.get(last) if NAME.fullmatch(last) else None
    return name.now if name else None


def resolve(url: str) -> str:
    """Where a name points, or else the URL itself. `Bundle.open` also checks what lies there."""
    pointer = pointer_of(url)
    return files.join(split(url)[0], pointer.bundle) if pointer else url


def listed_names(folder: str) -> dict[str, str]:
    """By name, its bundle as `NAMES_FILE` has it. That file is written after the ledger."""
    data = files.fetch(files.join(folder, NAMES_FILE)) or b""
    return dict(_LISTED.findall(data.decode(errors="replace")))


def _list_names(folder: str, names: Mapping[str, str]) -> None:
    if names:
        lines = [_HEADING, *(f"{name} -> {bundle}" for name, bundle in sorted(names.items())), ""]
        files.write_bytes(files.join(folder, NAMES_FILE), "\n".join(lines).encode(errors="replace"))
    else:
        Owned.listed(folder, [NAMES_FILE]).remove(NAMES_FILE)


def unlist_name(folder: str, name: str) -> str | None:
    """Take a name out of `NAMES_FILE`, and give the bundle that it had there."""
    if bundle := (listed := listed_names(folder)).pop(name, None):
        _list_names(folder, listed)
    return bundle


def _list_moves(folder: str, old: Ledger, new: Ledger) -> None:
    """Only a move changes a line, so the file still records a change that the ledger has lost."""
    listed, now = listed_names(folder), {n: each.now.bundle for n, each in new.names.items()}
    moved = {name: now[name] for name in now if new.names[name] != old.names.get(name)}
    if (wanted := now | listed | moved) != listed:
        _list_names(folder, wanted)


def require_nothing_lost(folder: str) -> None:
    """Raise if the folder shows that it had names which its ledger no longer has."""
    listed, (number, known) = listed_names(folder), _newest(folder)
    versions, names_file = _versions(folder).root, files.join(folder, NAMES_FILE)
    restore = f"Copy {SERIES}/ from the original folder or a backup."
    if lost := [name for name in listed if name not in known.names]:
        raise IntegrityError(
            f"{folder} has lost the record of its names: "
            + some(f"{name} pointed to {listed[name]}" for name in lost),
            restore,
            f"Or name it again: hloflow promote {files.join(folder, listed[lost[0]])} {lost[0]}",
            f"Or give the name up: hloflow promote --remove {files.join(folder, lost[0])}",
            damaged=[versions],
        )
    emptied = os.path.isdir(versions) and not files.top_level(versions)
    if not number and (emptied or files.stat(names_file)) and not _newest(folder)[0]:
        raise IntegrityError(
            f"{folder} has lost the record of its names",
            f"{restore} Or make each name again with `hloflow promote`.",
            f"If it needs no names, delete {versions if emptied else names_file}.",
            damaged=[versions],
        )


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
            with suppress(StorageError):  # The change is made, and the next one does these again.
                _list_moves(folder, old, new)
                _trim(versions, number + 1)
            return result


def _trim(versions: Owned, newest: int) -> None:
    """Delete old versions, and the partial files that killed writers left at their time."""
    present = versions.present()
    if oldest := present.get(name := f"{newest - _KEPT_VERSIONS + 1:010}.json"):
        for path, file in present.items():
            if path < name if _VERSION.fullmatch(path) else file.modified < oldest.modified:
                versions.remove(path)
