"""Progress on stderr: a bar for each step on a terminal, and plain lines anywhere else.

A thread keeps time, so a step that has nothing to report still shows that it is running.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from hloflow.cli.output import printable
from hloflow.spec.sizes import format_size
from hloflow.spec.timeline import Listener, News, Tally, Timeline

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

SILENT_SECONDS = 8.0
"""The longest that a running step goes without a line."""

_LINE_SECONDS = 5
"""The least time between two lines of a step that is advancing."""

_BAR_SECONDS = 2
"""How long a minor step lasts before it gets a bar."""

_TICK_SECONDS = 0.25
_BETWEEN_STEPS = "working"


def _describe(step: Tally, now: float) -> str:
    if step.started is None:
        return "waiting"
    elapsed = (step.ended or now) - step.started
    parts = [step.count] if step.count else []
    if step.unit == "bytes" and step.done and elapsed > 0.05:
        parts.append(f"{format_size(step.done / elapsed)}/s")
    if step.ended:
        return ", ".join([*parts, f"done in {elapsed:.1f} s"])
    parts += [step.doing] if step.doing else []
    # A step's first moments are start-up time, so they are left out of its rate.
    if step.total and step.done and elapsed >= (1 if step.done > step.total / 5 else 30):
        parts.append(f"{elapsed * (step.total / step.done - 1):.0f} s left")
    else:
        parts.append(f"{elapsed:.0f} s so far" if elapsed >= 1 else "started")
    return ", ".join(parts)


class _Display:
    """If `quiet`, every step is a minor one, so a short command shows nothing."""

    def __init__(self, quiet: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._quiet, self._clock, self._timeline = quiet, clock, Timeline(clock)
        self._began, self._lock = clock(), threading.RLock()
        self._between = Tally(started=self._began)
        """The step that is shown while no other runs, or after one's count is complete."""

    def hear(self, news: News) -> None:
        if news.step:
            with self._lock:
                self._timeline.note(news._replace(doing=printable(news.doing)))
                if (step := self._timeline[news.step]).ended:
                    self._between.doing = step.doing if news.doing else ""
                self._heard(news)

    def _heard(self, news: News) -> None: ...

    def tick(self) -> None: ...

    def close(self) -> None: ...

    def _is_minor(self, step: Tally) -> bool:
        return self._quiet or step.minor


class Lines(_Display):
    def __init__(self, quiet: bool, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(quiet, clock)
        self._last_line = self._began
        self._printed: dict[tuple[str, float | None], float] = {}
        """When each run of a step last had a line."""

    def _heard(self, news: News) -> None:
        step = self._timeline[news.step]
        last = self._printed.get((news.step, step.started))
        if last is None:
            due = bool(step.started) and not self._is_minor(step)
        elif step.ended:
            due = last < step.ended
        else:
            due = bool(news.advance) and step.heard - last >= _LINE_SECONDS
        if due:
            self._print(news.step, step)

    def tick(self) -> None:
        with self._lock:
            since = self._clock() - SILENT_SECONDS
            running = [(n, s) for n, s in self._timeline.items() if s.started and not s.ended]
            for name, step in running:
                if self._printed.get((name, step.started), step.started or 0) <= since:
                    self._print(name, step)
            if self._last_line <= since:
                self._print(*(running or [(_BETWEEN_STEPS, self._between)])[-1])

    def _print(self, name: str, step: Tally) -> None:
        self._last_line = self._printed[name, step.started] = now = self._clock()
        with suppress(OSError):  # A log that can't be written must not fail the job.
            print(f"{printable(name)}: {_describe(step, now)}", file=sys.stderr, flush=True)


class Bars(_Display):
    """The bars of minor steps are removed once they have ended."""

    _live: Live | None = None
    _closed = False

    def rows(self) -> list[tuple[str, Tally]]:
        with self._lock:
            since, steps = self._clock() - _BAR_SECONDS, list(self._timeline.items())
        running = [(n, s) for n, s in steps if s.started and not s.ended and not self._closed]
        lasting = {name for name, step in running if (step.started or 0) <= since}
        rows = [(n, s) for n, s in steps if n in lasting or not self._is_minor(s)]
        last_end = max((s.ended for _, s in rows if s.ended), default=self._began)
        if not self._closed and last_end <= since and all(row not in rows for row in running):
            rows.append((_BETWEEN_STEPS, self._between))
        return rows

    def tick(self) -> None:
        if not self._live and self.rows():
            from rich.console import Console
            from rich.live import Live

            self._live = Live(
                get_renderable=self._table,
                console=Console(stderr=True),
                transient=self._quiet,
                redirect_stdout=False,
            )
            self._live.start(refresh=True)

    def close(self) -> None:
        self._closed = True
        self.tick()
        if self._live:
            self._live.stop()

    def _table(self) -> Table:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table, now = Table.grid(padding=(0, 1)), self._clock()
        for name, step in self.rows():
            done, total = (1, 1) if step.ended else (step.done, step.total)
            bar = ProgressBar(total, done, width=18)
            table.add_row(Text(printable(name).ljust(9)), bar, Text(_describe(step, now)))
        return table


@contextmanager
def showing(*, quiet: bool = False) -> Iterator[Listener]:
    """Show the progress that is reported to the listener. It needs only the runtime's layers."""
    redraws = sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    display, leaving = Bars(quiet) if redraws else Lines(quiet), threading.Event()

    def keep_time() -> None:
        while not leaving.wait(min(_TICK_SECONDS, SILENT_SECONDS)):
            display.tick()

    timekeeper = threading.Thread(target=keep_time, daemon=True)
    timekeeper.start()
    try:
        yield display.hear
    finally:
        leaving.set()
        timekeeper.join()
        display.close()


@contextmanager
def showing_progress(*, quiet: bool = False) -> Iterator[None]:
    """Show what the block's steps report."""
    from hloflow.tasks.base.process import progress

    with showing(quiet=quiet) as listener, progress.listening(listener):
        yield
