"""One writer at a time for a folder, without letting a killed one block the next."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from hloflow.spec.errors import StorageError
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned

RENEW_SECONDS = 4.0
EXPIRY_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


@contextmanager
def exclusive(url: str, folder: str) -> Iterator[Callable[[], None]]:
    """Hold the lock file at `url`, then delete it. Yields a function that raises if it is lost."""
    with ExitStack() as stack:
        if files.is_remote(url):
            yield stack.enter_context(_lease(url, folder))
        else:
            flocked = stack.enter_context(_flock(url, folder))
            yield flocked or stack.enter_context(_lease(f"{url}.lease", folder))


def _remove(url: str) -> None:
    folder, _, name = url.rpartition("/")
    with suppress(StorageError):  # The next job takes over a lock that is left.
        Owned.listed(folder, [name]).remove(name)


def _busy(folder: str) -> StorageError:
    return StorageError(
        f"another job is writing to {folder}",
        "Wait until it ends, or choose another DEST.",
        busy=True,
    )


@contextmanager
def _flock(path: str, folder: str) -> Iterator[Callable[[], None] | None]:
    """The kernel releases this lock when its process dies. None where the file system has none."""
    with files.explained("write", folder):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def confirm() -> None:
        # The previous holder deletes the file as it leaves, maybe after we opened it.
        if not os.path.exists(path) or not os.path.samestat(os.stat(path), os.fstat(descriptor)):
            raise _busy(folder)

    try:
        with files.explained("lock", folder):
            locked = _try_flock(descriptor, folder)
        if not locked:
            _remove(path)
            yield None
            return
        confirm()
        try:
            yield confirm
        finally:
            with suppress(StorageError):
                confirm()
                _remove(path)
    finally:
        os.close(descriptor)


def _try_flock(descriptor: int, folder: str) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _busy(folder) from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return False
    return True


def _read(url: str) -> dict[str, Any] | None:
    if (data := files.fetch(url)) is None:
        return None
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}


def _machine() -> str:
    """An id for our namespace of process ids, since containers may share a host name."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


def _has_ended(holder: dict[str, Any]) -> bool:
    if holder.get("released"):
        return True
    if holder.get("machine") != _machine():
        return False
    try:
        return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _take(url: str, folder: str, ours: dict[str, Any]) -> None:
    """Of jobs that try together, a conditional write lets just one succeed."""
    data = json.dumps(ours).encode()
    while (holder := _read(url)) is None:
        files.write_if_absent(url, data)
    if holder == ours:
        return
    # We watch it change, so no clocks are compared.
    deadline = time.monotonic() + EXPIRY_SECONDS
    while not _has_ended(holder) and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        if _read(url) != holder:
            raise _busy(folder)
    # The right to replace a dead holder's lease is itself a lease, since its holder may die too.
    _take(turn := f"{url}.next", folder, ours)
    try:
        if _read(url) != holder:
            raise _busy(folder)
        files.write_bytes(url, data)
    finally:
        _remove(turn)


@contextmanager
def _lease(url: str, folder: str) -> Iterator[Callable[[], None]]:
    """A file that its holder keeps rewriting."""
    ours = {"token": uuid.uuid4().hex, "machine": _machine(), "pid": os.getpid()}
    leaving = threading.Event()

    def confirm() -> None:
        if (_read(url) or {}).get("token") != ours["token"]:
            raise _busy(folder)

    def renew() -> None:
        while not leaving.wait(RENEW_SECONDS):
            with suppress(StorageError):
                confirm()
                files.write_bytes(url, json.dumps({**ours, "beat": time.time()}).encode())

    _take(url, folder, ours)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield confirm
    finally:
        leaving.set()
        renewer.join()
        with suppress(StorageError):
            confirm()
            _remove(url)
