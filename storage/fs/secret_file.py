"""A service's secret, in a file that only the user reads. What it prints often goes to a log."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned


@contextmanager
def secret_file(folder: str, port: int, kind: str, secret: str) -> Iterator[str]:
    """Its path. It lasts as long as the block."""
    name = f"hloflow-{socket.gethostname()}-{port}.{kind}"  # Login nodes share their homes.
    with files.explained(f"write the {kind} in", folder):
        os.makedirs(folder, 0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder)
        with open(descriptor, "w") as file:
            print(secret, file=file)
        os.replace(draft, f"{folder}/{name}")
    try:
        yield f"{folder}/{name}"
    finally:
        Owned.listed(folder, [name]).remove(name)
