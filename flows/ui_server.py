"""A Prefect server with its UI and scheduler, on loopback, for `serve` when none is configured.

It keeps its history in `PREFECT_HOME`, honours Prefect's settings, and ends when its parent does.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hloflow.flows.server import Server, origin_of, start_process
from hloflow.spec.errors import InputError

_STOP_SECONDS = 10


@contextmanager
def ui_server(port: int) -> Iterator[Server]:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(
            f"can't listen on 127.0.0.1:{port}: {os.strerror(error.errno or 0)}",
            "Choose another --port, or set PREFECT_API_URL to use a server that is running.",
        ) from None
    origin = origin_of(listener)
    usual = {
        # Prefect's default lets any web page that the user has open start runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "20",
    }
    with listener:
        process = start_process(__name__, listener, {**usual, **os.environ})
    try:
        yield Server(f"{origin}/api", process)
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_STOP_SECONDS)
        process.kill()
        process.wait()


def _serve(descriptor: int) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(final=True), log_level="error", timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)

    def exit_with_parent() -> None:
        os.read(0, 1)
        server.should_exit = True

    threading.Thread(target=exit_with_parent, daemon=True).start()
    server.run(sockets=[socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
