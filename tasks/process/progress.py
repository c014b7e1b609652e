"""How steps say what they have done, without knowing who listens."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """News of one step."""

    step: str
    advance: int = 0
    total: int | None = None
    """Set when the step's size becomes known."""
    unit: str = ""
    """`bytes`, or the plural of what is counted. It comes with `total`."""
    finished: bool = False


Listener = Callable[[Progress], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def current_listener() -> Listener:
    return _listener.get() or (lambda _: None)


def report(news: Progress) -> None:
    current_listener()(news)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def pulse() -> None:
    """No news: a long wait calls this now and then, so that the listener can raise to stop it."""
    report(Progress(""))


class Timeline:
    """When each step was first and last heard of."""

    def __init__(self) -> None:
        self._spans: dict[str, tuple[float, float]] = {}

    def note(self, news: Progress) -> None:
        if news.step and news.total is None:  # A total may be known long before the step starts.
            now = time.monotonic()
            self._spans[news.step] = (self._spans.get(news.step, (now, now))[0], now)

    @property
    def seconds(self) -> dict[str, float]:
        return {step: round(last - first, 2) for step, (first, last) in list(self._spans.items())}


@contextmanager
def timed() -> Iterator[Timeline]:
    timeline, outer = Timeline(), current_listener()

    def listen(news: Progress) -> None:
        timeline.note(news)
        outer(news)

    with listening(listen):
        yield timeline
