"""Progress on stderr: a bar for each step on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from hloflow.spec.sizes import format_size
from hloflow.tasks.process import progress

_LINE_SECONDS = 5


@dataclass
class _Step:
    done: int = 0
    total: int | None = None
    unit: str = ""
    started: float | None = None
    ended: float | None = None
    printed: float = 0

    def update(self, news: progress.Progress) -> None:
        now = time.monotonic()
        if news.total is not None:
            self.total, self.unit = news.total, news.unit
            return
        self.started = self.started or now
        self.done = min(self.done + news.advance, self.total or sys.maxsize)  # Retries count twice.
        if news.finished or self.done == self.total:
            self.ended = self.ended or now

    def describe(self) -> str:
        if self.started is None:
            return "waiting"
        elapsed = (self.ended or time.monotonic()) - self.started
        parts = []
        if self.total is not None and self.unit == "bytes":
            parts.append(f"{format_size(self.done)} of {format_size(self.total)}")
            parts += (
                [f"{format_size(self.done / elapsed)}/s"] if self.done and elapsed > 0.05 else []
            )
        elif self.total is not None:
            parts.append(f"{self.done} of {self.total} {self.unit}")
        if self.ended:
            parts.append(f"done in {elapsed:.1f} s")
        elif self.total and self.done:
            parts.append(f"{elapsed * (self.total / self.done - 1):.0f} s left")
        else:
            parts.append(f"{elapsed:.0f} s so far" if elapsed >= 1 else "started")
        return ", ".join(parts)


class _Display:
    def __init__(self, plain: bool) -> None:
        self._plain, self._lock = plain, threading.Lock()
        self._steps: dict[str, _Step] = {}

    def listen(self, news: progress.Progress) -> None:
        with self._lock:
            if not news.step or (step := self._steps.setdefault(news.step, _Step())).ended:
                return
            step.update(news)
            due = step.ended or time.monotonic() - step.printed > _LINE_SECONDS
            if self._plain and step.started and due:
                step.printed = time.monotonic()
                print(f"{news.step}: {step.describe()}", file=sys.stderr, flush=True)

    def __rich__(self) -> Table:
        table = Table.grid(padding=(0, 1))
        with self._lock:
            for name, step in self._steps.items():
                done, total = (1, 1) if step.ended else (step.done, step.total)
                table.add_row(name.ljust(9), ProgressBar(total, done, width=18), step.describe())
        return table


@contextmanager
def showing_progress() -> Iterator[None]:
    display = _Display(plain=not sys.stderr.isatty())
    with progress.listening(display.listen):
        if not sys.stderr.isatty():
            yield
            return
        with Live(display, console=Console(stderr=True), redirect_stdout=False):
            yield
