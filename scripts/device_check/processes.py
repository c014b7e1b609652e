"""The processes that run the functions of `steps.py`."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Result = dict[str, Any]

HIDDEN = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
SHARED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""A process then takes only the GPU memory that it uses."""

POLL_SECONDS = 0.1
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass
class Process:
    """It leads a process group, so that a signal reaches its own children too."""

    steps: str
    popen: subprocess.Popen[bytes]
    folder: Path
    deadline: float
    timed_out: bool = False

    def send(self, number: int) -> None:
        if self.popen.returncode is None:  # Otherwise its id may be another's by now.
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, number)

    def has_ended(self) -> bool:
        if self.popen.poll() is None and time.monotonic() > self.deadline:
            self.timed_out = True
            self.send(signal.SIGKILL)
            self.popen.wait()
        return self.popen.returncode is not None

    def answer(self) -> Result:
        """What it has found so far."""
        path = self.folder / "answer.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def result(self) -> Result:
        """Wait for it. If it fails, this has an `error` beside what it found until then."""
        while not self.has_ended():
            time.sleep(POLL_SECONDS)
        found = self.answer()
        if self.timed_out:
            found["error"] = f"the time ran out during the step {self.steps}"
        elif status := self.popen.returncode:
            found.setdefault("error", f"the step {self.steps} ended with status {status}")
        if "error" in found:
            found["log"] = (self.folder / "log").read_text(errors="replace")[-4000:]
        return found


@dataclass
class Processes:
    folder: Path
    deadline: float
    started: list[Process] = field(default_factory=list)

    def start(self, steps: str, *words: str, **variables: str) -> Process:
        """`steps` are names with commas between. The cache is empty unless a variable names one."""
        own = Path(tempfile.mkdtemp(dir=self.folder))
        paths = filter(None, [str(self.folder / "site"), os.environ.get("PYTHONPATH")])
        environment = {
            **os.environ,
            **_OFFLINE,
            "PYTHONPATH": os.pathsep.join(paths),
            "HLOFLOW_CACHE_DIR": str(own / "cache"),
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            **variables,
        }
        module = "scripts.device_check.steps"
        with (own / "log").open("wb") as log:
            popen = subprocess.Popen(
                [sys.executable, "-P", "-m", module, own / "answer.json", steps, *words],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.started.append(Process(steps, popen, own, self.deadline))
        return self.started[-1]

    def end_all(self) -> None:
        for process in self.started:
            process.send(signal.SIGKILL)
            process.popen.wait()


@contextmanager
def paused(processes: Iterable[Process]) -> Iterator[None]:
    stopped = list(processes)
    for process in stopped:
        process.send(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in stopped:
            process.send(signal.SIGCONT)


def write_json(path: Path, value: Result) -> None:
    """A reader sees the last whole version, even if the writer is killed."""
    unfinished = path.with_name(f".{path.name}.part")
    unfinished.write_text(json.dumps(value, indent=1) + "\n")
    unfinished.replace(path)
