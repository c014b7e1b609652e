"""How a worker or its child ends when it is told to, as it starts or in the midst of a task."""

from __future__ import annotations

import gc
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from typing import NoReturn

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_leaving = threading.RLock()
"""A signal and the parent's exit may come together, and only one may do the cleaning up."""


def leave_tidily() -> NoReturn:
    """Exit at once, after deleting the temporary files that open `with` blocks hold.

    Unwinding them isn't possible, since their thread may be in a compiler for minutes.
    """
    with suppress(Exception):
        _delete_temporary_files()
    os._exit(0)


@contextmanager
def signals_held() -> Iterator[None]:
    """For starting workers, which can't be stopped in order halfway.

    We get a signal when the block ends. They get none before `leave_tidily_on_signals`.
    """
    held: list[int] = []
    on_main = threading.current_thread() is threading.main_thread()
    caught = [number for number in _STOPS if on_main and callable(signal.getsignal(number))]
    handlers = {n: signal.signal(n, lambda number, _: held.append(number)) for n in caught}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # New threads and processes inherit it.
    try:
        resource_tracker.ensure_running()  # Starting it undoes some of that.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def leave_tidily_on_signals() -> None:
    """Ctrl-C reaches the whole process group. It is left to the driver, which stops us in order."""

    def leave(number: int, frame: object) -> None:
        with suppress(Exception):
            if os.getpid() == ours:  # What a fork inherits is still in use here.
                _delete_temporary_files()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    ours = os.getpid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` has one of them ignored.
            signal.signal(number, signal.SIG_IGN)  # This drops a held one. The driver got it too.
            signal.signal(number, leave)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


def _delete_temporary_files() -> None:
    _leaving.acquire()  # It is never released, since the process ends next.
    # An instance refers to its class. This one call holds the GIL, so the task gets no further.
    for each in gc.get_referrers(tempfile.TemporaryDirectory, tempfile._TemporaryFileWrapper):
        with suppress(OSError):
            if type(each) is tempfile.TemporaryDirectory:
                each.cleanup()
            elif type(each) is tempfile._TemporaryFileWrapper:
                each.close()
