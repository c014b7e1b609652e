"""How steps say what they have done, without knowing who listens."""

from __future__ import annotations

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
