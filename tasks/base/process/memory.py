"""How much memory there is, and how much a tree of processes uses."""

from __future__ import annotations

import gc
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from hloflow.spec.options import PATH_OPTIONS, Options
from hloflow.spec.sizes import GIB

_USABLE_SHARE = 0.85
_COMFORTABLE_BYTES = 6 * GIB
_MOST_WORKERS = 8
"""More workers than this only wait for the disk."""
_SMALL_BYTES = 1 << 18
_LEADING_ELSEWHERE = (".py", ".json")
"""A factory, an index or a config is small, whatever the size of its model."""


def total_bytes() -> int:
    """The machine's memory, or the container's limit where that is lower."""
    from distributed.system import MEMORY_LIMIT

    return int(MEMORY_LIMIT)


def cores() -> int:
    """Those that this process may use, within its container's quota."""
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


def usable_bytes() -> int:
    """What a local cluster's workers may have between them."""
    return int(total_bytes() * _USABLE_SHARE)


def machine_bytes_for(usable: int) -> int:
    return math.ceil(usable / _USABLE_SHARE)


def local_workers(options: Options) -> tuple[int, int]:
    """How many workers a local cluster has, and the memory of each."""
    room = usable_bytes()
    fitting = max(room // (options.memory_limit or _COMFORTABLE_BYTES), 1)
    workers = options.workers or min(cores(), fitting, _MOST_WORKERS)
    limit = min(options.memory_limit or room // workers, room)
    return workers, limit


def sized_for(source: str, options: Options) -> Options:
    """With one worker for a job that would be done sooner than a second worker could start."""
    named = (getattr(options, name) for name in PATH_OPTIONS if name != "mapping")
    small = all(
        os.path.isfile(path)
        and not path.endswith(_LEADING_ELSEWHERE)
        and os.path.getsize(path) <= _SMALL_BYTES
        for path in (source, *filter(None, named))
    )
    if small and len(options.target) == 1 and options.local_cluster and not options.workers:
        return options.replace(workers=1)
    return options


def anonymous_bytes(pid: int) -> int:
    """Resident memory that no file backs. Mapped files are the page cache's, free to be dropped."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


@contextmanager
def uncollected() -> Iterator[None]:
    """For imports and tracing, whose objects stay alive, so that each collection is wasted."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            # With unfreeze, this moves them to the oldest generation without scanning them.
            gc.freeze()
            gc.unfreeze()
            gc.enable()


class PeakMemory:
    """Samples the anonymous memory of a process and its descendants while the block runs."""

    def __init__(self, pid: int | None = None, interval: float = 0.1) -> None:
        self.peak_bytes = 0
        self._root, self._interval = psutil.Process(pid), interval
        self._leaving = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> PeakMemory:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._sampler.join()

    def _sample(self) -> None:
        while True:
            with suppress(psutil.Error):
                tree = [self._root, *self._root.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(anonymous_bytes(p.pid) for p in tree))
            if self._leaving.wait(self._interval):
                return
