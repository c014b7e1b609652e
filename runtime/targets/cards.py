"""Locks that let one validation at a time use each of a machine's accelerators.

JAX takes most of the memory of every GPU that it sees, and only one process can open a TPU.
"""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_FOLDER = Path("/tmp")
"""Not `TMPDIR`, which may differ between two jobs on one machine."""

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS")
_RETRY_SECONDS = 0.2


@contextmanager
def reserved(waiting: Callable[[], None]) -> Iterator[None]:
    """Reserve the cards that this process sees. `waiting` is called as long as another has one.

    The kernel releases the locks of a process that dies.
    """
    chosen = ",".join(os.environ.get(name, "") for name in _VISIBLE)
    cards = sorted(set(re.findall(r"[\w-]+", chosen)))  # One order for all, or two could deadlock.
    locks = [("all", fcntl.LOCK_SH if cards else fcntl.LOCK_EX)]
    with ExitStack() as held:
        for name, mode in (*locks, *((card, fcntl.LOCK_EX) for card in cards)):
            descriptor = _open(_FOLDER / f"hloflow-card-{name}.lock")
            if descriptor is None:
                continue
            held.callback(os.close, descriptor)
            while not _lock(descriptor, mode):
                waiting()
                time.sleep(_RETRY_SECONDS)
        yield


def _open(path: Path) -> int | None:
    """None if the folder is read-only. Linux refuses `O_CREAT` for another user's file there."""
    with suppress(OSError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    try:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None


def _lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
