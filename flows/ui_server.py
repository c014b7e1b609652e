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

from hloflow.flows.server import Server
from hloflow.spec.errors import InputError
from hloflow.tasks.child import VERBOSE_VARIABLE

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
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    usual = {
        # Prefect's default lets any web page that the user has open start runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "20",
    }
    output = 2 if os.environ.get(VERBOSE_VARIABLE) else subprocess.DEVNULL
    with listener:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            env={**usual, **os.environ},
            start_new_session=True,  # After Ctrl-C there are still schedules to pause.
        )
    proxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    os.environ["no_proxy"] = ",".join(filter(None, [proxied, "127.0.0.1"]))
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
