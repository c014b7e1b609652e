"""How steps report their progress, to whichever listener is set."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hloflow.spec.timeline import Listener, News, Timeline

_REPORT_SECONDS = 0.2

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda _: None)
current_listener = _listener.get


def report(
    step: str,
    advance: int = 0,
    *,
    total: int | None = None,
    unit: str = "",
    finished: bool = False,
    doing: str = "",
) -> None:
    """Give `total` once a step's size is known. Its `unit` is `bytes`, or a plural.

    What it is `doing` is shown until it says something else.
    """
    current_listener()(News(step, advance, total, unit, finished, doing))


def pulse() -> None:
    """Report nothing.

    A long wait calls this regularly, so that the listener can raise to stop it.
    """
    report("")


@contextmanager
def advancing(step: str, *, to_its_end: bool = False) -> Iterator[Callable[[int], None]]:
    """Any thread may advance the step, as often as it likes.

    The listener is called at intervals.
    """
    listener, lock, unreported, last = current_listener(), threading.Lock(), 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal unreported, last
        with lock:
            unreported += count
            if time.monotonic() - last >= _REPORT_SECONDS:
                listener(News(step, unreported))
                unreported, last = 0, time.monotonic()

    try:
        yield advance
    finally:
        listener(News(step, unreported, finished=to_its_end))


@contextmanager
def aside(
    step: str, doing: str = "", *, total: int | None = None, unit: str = ""
) -> Iterator[Callable[[int], None]]:
    """A step that is shown only if it lasts."""
    current_listener()(News(step, total=total or None, unit=unit, doing=doing, minor=True))
    with advancing(step, to_its_end=True) as advance:
        yield advance


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def timed() -> Iterator[Timeline]:
    """Keep a timeline of the block's progress, and pass that on to the outer listener."""
    timeline, outer = Timeline(), current_listener()

    def listen(news: News) -> None:
        if news.step:
            timeline.note(news)
        outer(news)

    with listening(listen):
        yield timeline
