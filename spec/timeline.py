"""The progress that steps report, and how far each has got."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hloflow.spec.sizes import format_size


class News(NamedTuple):
    step: str
    advance: int = 0
    total: int | None = None
    unit: str = ""
    finished: bool = False
    doing: str = ""
    minor: bool = False
    """It starts a step that is worth showing only if it lasts."""


Listener = Callable[[News], None]


@dataclass
class Tally:
    """How far one step has got, and when it first and last reported."""

    done: int = 0
    total: int | None = None
    unit: str = ""
    doing: str = ""
    minor: bool = False
    started: float | None = None
    heard: float = 0
    ended: float | None = None

    @property
    def count(self) -> str:
        """In words, or "" while its size is unknown."""
        if self.total is None:
            return ""
        if self.unit == "bytes":
            return f"{format_size(self.done)} of {format_size(self.total)}"
        return f"{self.done} of {self.total} {self.unit}"


class Timeline(dict[str, Tally]):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock

    def note(self, news: News) -> None:
        tally = self.setdefault(news.step, Tally())
        if news.minor or (tally.ended and news.total is not None):  # It is done once more.
            tally = self[news.step] = Tally(minor=news.minor)
        if news.total is not None:
            tally.total, tally.unit = news.total, news.unit
            if not news.minor:  # Its size may be known long before it starts.
                return
        tally.heard, tally.doing = self._clock(), news.doing or tally.doing
        tally.started = tally.started or tally.heard
        tally.done = min(tally.done + news.advance, tally.total or sys.maxsize)  # A retry repeats.
        if news.finished or tally.done == tally.total:
            tally.ended = tally.ended or tally.heard

    @property
    def elapsed(self) -> float:
        """Since the first step began."""
        starts = [
            tally.started for tally in list(self.values()) if tally.started and not tally.minor
        ]
        return round(self._clock() - min(starts), 2) if starts else 0

    @property
    def seconds(self) -> dict[str, float]:
        return {
            step: round(tally.heard - tally.started, 2)
            for step, tally in list(self.items())
            if tally.started and not tally.minor
        }
