"""How steps say what they have done, without knowing who listens."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple


class News(NamedTuple):
    step: str
    advance: int
    total: int | None
    unit: str
    finished: bool


Listener = Callable[[News], None]

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda _: None)
current_listener = _listener.get


def report(
    step: str, advance: int = 0, *, total: int | None = None, unit: str = "", finished: bool = False
) -> None:
    """Give `total` once a step's size is known. Its `unit` is `bytes`, or a plural."""
    current_listener()(News(step, advance, total, unit, finished))


def pulse() -> None:
    """No news: a long wait calls this now and then, so that the listener can raise to stop it."""
    report("")


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@dataclass
class Tally:
    """How far one step has got, and when it was first and last heard of."""

    done: int = 0
    total: int | None = None
    unit: str = ""
    started: float | None = None
    heard: float = 0
    ended: float | None = None


class Timeline(dict[str, Tally]):
    def note(self, news: News) -> None:
        tally = self.setdefault(news.step, Tally())
        if news.total is not None:  # It may be known long before the step starts.
            tally.total, tally.unit = news.total, news.unit
            return
        tally.heard = time.monotonic()
        tally.started = tally.started or tally.heard
        tally.done = min(tally.done + news.advance, tally.total or sys.maxsize)  # A retry repeats.
        if news.finished or tally.done == tally.total:
            tally.ended = tally.ended or tally.heard

    @property
    def seconds(self) -> dict[str, float]:
        return {step: round(t.heard - t.started, 2) for step, t in list(self.items()) if t.started}


@contextmanager
def timed(then: Listener | None = None) -> Iterator[Timeline]:
    """Keep a timeline of the block's news, and pass it on: by default, to the outer listener."""
    timeline, then = Timeline(), then or current_listener()

    def listen(news: News) -> None:
        if news.step:
            timeline.note(news)
        then(news)

    with listening(listen):
        yield timeline
