"""One writer at a time for a folder, without letting a killed one block the next."""

from __future__ import annotations

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import psutil

from hloflow.spec.errors import StorageError
from hloflow.storage.fs import files

RENEW_SECONDS = 4.0
EXPIRY_SECONDS = 20.0
_SETTLE_SECONDS = 0.5


def exclusive(url: str, folder: str) -> AbstractContextManager[Callable[[], None]]:
    """Hold the lock file at `url`. Yields a function that raises if the lock was lost."""
    return _lease(url, folder) if files.is_remote(url) else _flock(url, folder)


def _busy(folder: str) -> StorageError:
    return StorageError(
        f"another job is writing to {folder}",
        "Wait until it ends, or choose another DEST.",
        busy=True,
    )


@contextmanager
def _flock(path: str, folder: str) -> Iterator[Callable[[], None]]:
    """The kernel releases this lock when its process dies."""
    with files.explained("write", folder):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def confirm() -> None:
        # The previous holder deletes the file as it leaves, maybe after we opened it.
        if not os.path.exists(path) or not os.path.samestat(os.stat(path), os.fstat(descriptor)):
            raise _busy(folder)

    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(folder) from None
        confirm()
        yield confirm
    finally:
        os.close(descriptor)


def _read(url: str) -> dict[str, Any] | None:
    if (data := files.fetch(url)) is None:
        return None
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}


def _machine() -> str:
    """Where process ids mean what they mean to us: containers may share a host name."""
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


@contextmanager
def _lease(url: str, folder: str) -> Iterator[Callable[[], None]]:
    """An object that its holder keeps rewriting. We watch it change, so no clocks are compared."""
    holder = _read(url)
    deadline = time.monotonic() + EXPIRY_SECONDS
    while holder is not None and not _has_ended(holder) and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        if _read(url) != holder:
            raise _busy(folder)

    ours = {"token": uuid.uuid4().hex, "machine": _machine(), "pid": os.getpid()}
    leaving = threading.Event()

    def write(**more: object) -> None:
        files.write_bytes(url, json.dumps({**ours, "beat": time.time(), **more}).encode())

    def confirm() -> None:
        if (_read(url) or {}).get("token") != ours["token"]:
            raise _busy(folder)

    def renew() -> None:
        while not leaving.wait(RENEW_SECONDS):
            with suppress(StorageError):
                confirm()
                write()

    write()
    time.sleep(_SETTLE_SECONDS)  # Of two jobs that start together, the later write wins.
    confirm()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield confirm
    finally:
        leaving.set()
        renewer.join()
        with suppress(StorageError):
            confirm()
            write(released=True)
