"""Whether a worker on another machine sees the same SOURCE and DEST as the driver."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hloflow.spec.errors import HloflowError
from hloflow.storage.bundle.folder import STATE
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned


@contextmanager
def marker_in(dest: str) -> Iterator[str]:
    """A file in DEST for the block's time. A folder of the same name elsewhere lacks it."""
    marker = files.join(dest, STATE, f"reach-{uuid.uuid4().hex}")
    made = [] if files.is_remote(dest) else [os.path.dirname(marker), dest]
    made = [folder for folder in made if not os.path.exists(folder)]
    files.write_bytes(marker, b"")
    try:
        yield marker
    finally:
        _remove(marker)
        for folder in made:
            with suppress(OSError):
                os.rmdir(folder)


def _remove(marker: str) -> None:
    folder, _, name = marker.rpartition("/")
    Owned.private(folder).remove(name)


def out_of_reach(sources: Sequence[str], marker: str | None) -> str | None:
    """What this process can't read or write, in words that follow its name."""
    try:
        for url in sources:
            if not (files.stat(url) or os.path.isdir(url) or files.list_files(url)):
                return f"can't see {url}"
        if marker:
            if not files.stat(marker):
                return f"doesn't share {marker.rpartition(f'/{STATE}/')[0]} with this machine"
            answer = f"{marker}-{uuid.uuid4().hex}"
            files.write_bytes(answer, b"")
            _remove(answer)
    except HloflowError as error:
        return str(error).partition("\n")[0]
    return None
