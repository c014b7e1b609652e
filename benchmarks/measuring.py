"""Running a command for its time and peak memory, and the baselines that several scripts share."""

from __future__ import annotations

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from hloflow.runtime.targets.target import find_target
from hloflow.spec.sizes import format_size
from hloflow.tasks.base.process.memory import PeakMemory

TARGETS = tuple(name for name in ("cpu", "tpu:v5e") if find_target(name).installed)
SHORT = "--seq-len=128"
"""For all but the benchmarks of long contexts."""


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    """Anonymous memory of the whole process tree."""
    cpu_seconds: float
    """Of the whole machine, which should be otherwise idle."""
    stdout: str
    killed: bool = False
    """Whether it passed its memory cap."""
    error: str | None = None
    """The last line of a command that failed by itself."""

    @property
    def json(self) -> Any:
        return json.loads(self.stdout)

    def __str__(self) -> str:
        memory = format_size(self.peak_bytes)
        return f"{self.seconds:6.1f} s {self.cpu_seconds:6.1f} CPU-s {memory:>10}"


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system)


def measure(*words: object, cap_bytes: float = math.inf, may_fail: bool = False) -> Measured:
    start, busy = time.perf_counter(), _busy_seconds()
    stdout, killed, error = None, False, None
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            list(map(str, words)), stdout=subprocess.PIPE, stderr=errors, text=True
        )
        with PeakMemory(process.pid, interval=0.2) as memory:
            while stdout is None:
                if killed := memory.peak_bytes > cap_bytes:
                    process.kill()
                with suppress(subprocess.TimeoutExpired):
                    stdout = process.communicate(timeout=0.2)[0]
        if process.returncode and not killed:
            errors.seek(0)
            said = errors.read()[-3000:].strip()
            if not may_fail:
                sys.exit(f"{words} failed:\n{said}")
            error = said.rpartition("\n")[2] or f"exit {process.returncode}"
    seconds = time.perf_counter() - start
    return Measured(seconds, memory.peak_bytes, _busy_seconds() - busy, stdout, killed, error)


def hloflow(*words: object) -> Measured:
    return measure(sys.executable, "-m", "hloflow.cli", *words, "--json")


def warm(path: Path) -> None:
    """Read the source once, so that whatever comes next finds the same page cache."""
    os.sync()
    for file in [path] if path.is_file() else sorted(path.iterdir()):
        subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)


def discard(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.sync()


def cp_and_sync(source: Path, copy: Path) -> float:
    """Seconds for the floor of any conversion. The copy is deleted."""
    warm(source)
    start = time.perf_counter()
    subprocess.run(["cp", "-r", "--reflink=never", source, copy], check=True)
    os.sync()
    seconds = time.perf_counter() - start
    discard(copy)
    return seconds
