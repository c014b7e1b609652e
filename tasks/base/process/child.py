"""A reusable child process for whatever can crash, hang or import half a gigabyte.

XLA aborts on some programs and MLIR's parser can segfault. In a child that is an error for the
job, and not a dead worker; and a worker that only streams never imports JAX or PyTorch.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from hloflow.runtime.targets import cards
from hloflow.spec.errors import DoesNotFitError, HloflowError, InputError
from hloflow.tasks.base.process import progress
from hloflow.tasks.base.process.memory import anonymous_bytes, uncollected
from hloflow.tasks.base.process.shutdown import leave_tidily, leave_tidily_on_signals

T = TypeVar("T")

VERBOSE_VARIABLE = "HLOFLOW_VERBOSE"

_PULSE_SECONDS = 0.2
_LEAVING_SECONDS = 3
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "OMP_WAIT_POLICY": "PASSIVE",  # Spinning threads take CPU time from the other workers.
    # Huge pages for XLA's large buffers, whose page faults otherwise cost as much as their use.
    "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class ChildFailure(RuntimeError):
    """An unexpected exception in the child, with its traceback: a bug of ours."""


class ChildKilledError(DoesNotFitError):
    """Killed from outside, most often by the kernel when memory runs out. It is retried."""


class ChildTimeoutError(InputError):
    pass


class _Child:
    def __init__(self, settings: dict[str, str] = _ENVIRONMENT) -> None:
        self.settings, self.pinned = settings, False
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        output = 2 if os.environ.get(VERBOSE_VARIABLE) else self._log.fileno()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as c; c.serve({theirs.fileno()})"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            env={**os.environ, **settings},
        )
        theirs.close()

    def last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read()[-20_000:].decode(errors="replace").splitlines()
        fatal = [line for line in lines if line[:1] == "F" or "ERROR" in line or "Error" in line]
        return (fatal or [""])[-1][:400]

    def stop(self, *, busy: bool = False) -> None:
        """A `busy` child may have temporary files, so it gets a signal to clean up first."""
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=_LEAVING_SECONDS if busy else 0)
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self._log.close()


_idle: list[_Child] = []


def call(
    function: Callable[..., T],
    *arguments: object,
    doing: str,
    timeout: float | None = None,
    accelerators: bool = False,
) -> T:
    """`function(*arguments)` in a child. `doing` completes "while …" in an error.

    Only a child that asks for `accelerators` sees them. It waits until no other has them, which
    doesn't count towards `timeout`, and it isn't reused, so it lets go of them.
    """
    with cards.reserved(progress.pulse) if accelerators else nullcontext():
        return _call(function, arguments, doing, timeout, accelerators)


def _call(
    function: Callable[..., T],
    arguments: Sequence[object],
    doing: str,
    timeout: float | None,
    accelerators: bool,
) -> T:
    seeing = {name: value for name, value in _ENVIRONMENT.items() if name != "JAX_PLATFORMS"}
    child = _Child(seeing) if accelerators else _take()
    child.pinned = False
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        child.connection.send(({**os.environ, **child.settings}, os.getcwd(), sys.path))
        child.connection.send((function, arguments))
        while True:
            while not child.connection.poll(min(_PULSE_SECONDS, timeout or _PULSE_SECONDS)):
                progress.pulse()
                if deadline and time.monotonic() > deadline:
                    raise ChildTimeoutError(
                        f"gave up after {timeout:g} s while {doing}",
                        "Raise --compile-timeout, or cut the program smaller with --stages.",
                    )
            kind, payload = child.connection.recv()
            if kind != "progress":
                break
            progress.current_listener()(payload)
    except (EOFError, ConnectionError):
        error = _death(child, doing)
        child.stop()
        raise error from None
    except BaseException:
        child.stop(busy=True)
        raise
    if accelerators:
        child.stop()
    else:
        _idle.append(child)
    if kind == "error":
        raise payload
    result: T = payload
    return result


def preload(modules: Sequence[str]) -> None:
    """Have a child import these in advance. A failure is reported by the call that needs them."""
    if modules:
        with suppress(HloflowError, ChildFailure):
            call(import_modules, modules, doing="starting")


def import_modules(modules: Sequence[str]) -> None:
    with uncollected():
        for name in modules:
            importlib.import_module(name)


def _take() -> _Child:
    while True:
        try:
            child = _idle.pop()
        except IndexError:
            return _Child()
        if child.process.poll() is None:
            return child
        child.stop()


def _death(child: _Child, doing: str) -> HloflowError:
    status = child.process.wait()
    if status == -signal.SIGTERM:  # When memory runs out, the kernel sends SIGKILL.
        return ChildKilledError(
            f"a process was told to stop while {doing}, as when its machine is preempted",
            "Run the same command again; finished work is kept.",
        )
    if status == -signal.SIGKILL:
        return ChildKilledError(
            f"a process was killed while {doing}, probably for lack of memory",
            "Free some memory or lower --workers, then run the same command again.",
        )
    how = signal.Signals(-status).name if status < 0 else f"status {status}"
    return InputError(
        f"native code crashed ({how}) while {doing}",
        child.last_words(),
        "The source may be damaged, or use something that this XLA can't handle; -v shows its log.",
    )


def pin() -> None:
    """Keep the child that was last used, whatever it holds, until it has been used again."""
    for child in _idle[-1:]:
        child.pinned = True


@atexit.register
def stop_idle(above_bytes: int = 0) -> None:
    """End waiting children: all, or those that hold more anonymous memory than this."""
    for child in list(_idle):
        if not above_bytes or (
            not child.pinned and anonymous_bytes(child.process.pid) > above_bytes
        ):
            try:
                _idle.remove(child)
            except ValueError:  # Another thread took it.
                continue
            child.stop(busy=child.pinned)


def serve(descriptor: int) -> None:
    """The child's main loop."""
    leave_tidily_on_signals()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection, sending = Connection(descriptor), threading.Lock()
    libc = ctypes.CDLL(None)

    def send(kind: str, payload: Any) -> None:
        with sending:
            connection.send((kind, payload))

    while True:
        try:
            environment, folder, sys.path[:] = connection.recv()
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(environment)
        try:
            function, arguments = connection.recv()
            os.chdir(folder)
            with progress.listening(lambda news: send("progress", news)):
                send("result", function(*arguments))
        except HloflowError as error:
            send("error", error)
        except MemoryError:
            send("error", DoesNotFitError("ran out of memory", "Free some, or lower --workers."))
        except Exception:
            send("error", ChildFailure(traceback.format_exc()))
        function = arguments = None
        gc.collect(1)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


def _exit_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written: this returns when the parent's end closes.
    leave_tidily()
