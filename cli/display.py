"""Progress on stderr: a bar for each step on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from hloflow.spec.sizes import format_size
from hloflow.tasks.process import progress

_LINE_SECONDS = 5


def _describe(step: progress.Tally) -> str:
    if step.started is None:
        return "waiting"
    elapsed = (step.ended or time.monotonic()) - step.started
    parts = []
    if step.total is not None and step.unit == "bytes":
        parts.append(f"{format_size(step.done)} of {format_size(step.total)}")
        parts += [f"{format_size(step.done / elapsed)}/s"] if step.done and elapsed > 0.05 else []
    elif step.total is not None:
        parts.append(f"{step.done} of {step.total} {step.unit}")
    if step.ended:
        parts.append(f"done in {elapsed:.1f} s")
    elif step.total and step.done:
        parts.append(f"{elapsed * (step.total / step.done - 1):.0f} s left")
    else:
        parts.append(f"{elapsed:.0f} s so far" if elapsed >= 1 else "started")
    return ", ".join(parts)


@contextmanager
def showing_progress() -> Iterator[None]:
    terminal, next_line = sys.stderr.isatty(), dict[str, float]()

    def print_line(news: progress.News) -> None:
        step, due = timeline.get(news.step), next_line.get(news.step, 0)
        if terminal or not step or not step.started or due == math.inf:
            return
        if step.ended or step.heard > due:
            next_line[news.step] = math.inf if step.ended else step.heard + _LINE_SECONDS
            print(f"{news.step}: {_describe(step)}", file=sys.stderr, flush=True)

    def bars() -> Table:
        table = Table.grid(padding=(0, 1))
        for name, step in list(timeline.items()):
            done, total = (1, 1) if step.ended else (step.done, step.total)
            table.add_row(name.ljust(9), ProgressBar(total, done, width=18), _describe(step))
        return table

    with progress.timed(print_line) as timeline:
        live = Live(get_renderable=bars, console=Console(stderr=True), redirect_stdout=False)
        with live if terminal else nullcontext():
            yield
