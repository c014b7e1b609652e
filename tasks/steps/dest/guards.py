"""Checks and cleaning up for any DEST, a bundle's or an export's."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from hloflow.spec.errors import DoesNotFitError, HloflowError, InputError, first_line
from hloflow.spec.sizes import format_size
from hloflow.storage.bundle.folder import STATE
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned


def require_overwrite(allowed: bool, dest: str, what: str) -> None:
    if not allowed:
        fix = "Choose another DEST, or replace it with --overwrite."
        raise InputError(f"{dest} already holds {what}", fix, occupied=True)


def require_disk(folder: str, what: str, needed: int, otherwise: str = "") -> None:
    if not files.is_remote(folder) and needed > (free := shutil.disk_usage(folder).free):
        raise DoesNotFitError(
            f"{what} needs {format_size(needed)} of disk, and {folder} has {format_size(free)}",
            f"Free some space, or choose another DEST{otherwise}.",
            needed_bytes=needed,
            available_bytes=free,
        )


def require_writable(dest: str) -> None:
    """Try a write that leaves nothing, so that a read-only DEST is refused before any work."""
    if files.is_remote(dest):
        with marker_in(dest):
            return
    nearest = next(folder for folder in (Path(dest), *Path(dest).parents) if folder.exists())
    with files.explained("write", dest):
        TemporaryFile(dir=nearest).close()


@contextmanager
def no_empty_folders(url: str) -> Iterator[None]:
    """A folder and those above it go again if the block made them, and left them empty."""
    new = [] if files.is_remote(url) else [Path(url), *Path(url).parents]
    new = [folder for folder in new if not folder.exists()]
    try:
        yield
    finally:
        remove_if_empty(*map(str, new))


def remove_if_empty(*folders: str) -> None:
    for folder in folders:
        if not files.is_remote(folder):
            with suppress(OSError):
                os.rmdir(folder)


@contextmanager
def marker_in(dest: str) -> Iterator[str]:
    """A file in DEST for the block's time. A folder of the same name elsewhere lacks it."""
    state, name = files.join(dest, STATE), f"reach-{uuid.uuid4().hex}"
    with no_empty_folders(state):
        files.write_bytes(files.join(state, name), b"")
        try:
            yield files.join(state, name)
        finally:
            Owned.private(state).remove(name)


def out_of_reach(sources: Sequence[str], marker: str | None) -> str | None:
    """What a worker on another machine can't read or write, in words that follow its name."""
    try:
        for url in sources:
            if not (files.stat(url) or os.path.isdir(url) or files.list_files(url)):
                return f"can't see {url}"
        if marker:
            dest = marker.rpartition(f"/{STATE}/")[0]
            if not files.stat(marker):
                return f"doesn't share {dest} with this machine"
            require_writable(dest)
    except HloflowError as error:
        return first_line(error)
    return None
