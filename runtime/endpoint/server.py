"""The endpoint's socket, its key, and its life from start to SIGTERM."""

from __future__ import annotations

import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import platformdirs
import uvicorn

from hloflow.runtime.endpoint.api import application
from hloflow.runtime.endpoint.following import Following
from hloflow.spec.credentials import API_KEY
from hloflow.spec.errors import InputError
from hloflow.storage.fs.secret_file import secret_file

_IDLE_SECONDS = 75
"""Longer than clients and proxies keep a connection, so that we never close one that they use."""


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    """A socket that refuses connections until the bundle is warm."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=6) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _explained(host, port):
            listener.bind((host or "127.0.0.1", port))
        yield listener


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        fix = "Choose another --port or --host."
        raise InputError(f"can't listen on {host}:{port}: {cause}", fix) from None


@contextmanager
def api_key(port: int) -> Iterator[tuple[str, str | None]]:
    """The user's; or a new one, and the file that holds it while the endpoint runs."""
    if chosen := os.environ.get(API_KEY, "").strip():
        if not (chosen.isascii() and chosen.isprintable()):
            raise InputError(f"{API_KEY} has characters that HTTP can't send", "Set it again.")
        yield chosen, None
        return
    key = secrets.token_urlsafe(24)
    with secret_file(platformdirs.user_state_dir("hloflow"), port, "key", key) as path:
        yield key, path


class Endpoint:
    def __init__(
        self,
        listener: socket.socket,
        following: Following,
        key: str,
        most_requests: int,
        model: str | None = None,
    ) -> None:
        self._listener, self._following = listener, following
        host, port, *_ = listener.getsockname()
        with _explained(host, port):
            listener.listen(2048)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        config = uvicorn.Config(
            application(following, key, most_requests, model),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        self.server = uvicorn.Server(config)

    def run(self) -> None:
        """On SIGTERM or Ctrl-C it takes no new request, and returns when the others have ended."""
        stop = threading.Event()
        follower = threading.Thread(target=self._following.follow, args=(stop,), name="follower")
        follower.start()
        try:
            with suppress(KeyboardInterrupt):  # uvicorn raises the signal again when it is done.
                self.server.run([self._listener])
        finally:
            stop.set()
            follower.join()
