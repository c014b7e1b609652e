"""`list --html`: each series' size, time, worst error and perplexity over its steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hloflow.spec.sizes import format_size
from hloflow.tasks.page import BLUE, RED, TEAL, Dot, Html, document, plot, table, tag
from hloflow.tasks.series.listing import Entry, by_series

TITLE = "hloflow list:"

_MEASURES: dict[str, tuple[Callable[[Entry], float | None], Callable[[float], str]]] = {
    "size": (lambda entry: entry.bytes, lambda size: format_size(round(size))),
    "time to convert": (lambda entry: entry.seconds, "{:.0f} s".format),
    "worst error, as a share of its bound": (lambda entry: entry.worst_share, "{:.1%}".format),
    "perplexity": (lambda e: e.quality.perplexity if e.quality else None, "{:.4g}".format),
}
_HEAD = ("Bundle", "Step", "Verdict", "Names", "Perplexity", "Worst error", "Size", "Time")
_HEAD_OF_THE_REST = ("Finished (UTC)", "Labels", "Source", "Note")


def render(root: str, entries: Sequence[Entry]) -> bytes:
    parts = [tag("h1", "Bundles in ", root)]
    for series, own in by_series(entries).items():
        bundles = [entry for entry in own if entry.is_bundle]
        plots = (_plot(title, bundles) for title in _MEASURES)
        parts += [
            tag("h2", series.removeprefix(f"{root}/") or root),
            tag("div", *filter(None, plots), class_="plots"),
            table((*_HEAD, *_HEAD_OF_THE_REST), map(_row, reversed(own))),
        ]
    marks = "Green marks a bundle that has a name, and red one that was turned down for one."
    return document(f"{TITLE} {root}", *parts, tag("p", marks if entries else "There are none."))


def _row(entry: Entry) -> list[object]:
    found = ((read(entry), show) for read, show in _MEASURES.values())
    size, seconds, error, perplexity = ("" if v is None else show(v) for v, show in found)
    return [
        entry.name,
        "" if entry.step is None else entry.step,
        tag("span", entry.verdict, class_=entry.verdict),
        tag("b", ", ".join(entry.names)),
        *(perplexity, error, size if entry.is_bundle else "", seconds),
        f"{entry.finished:%Y-%m-%d %H:%M}" if entry.finished else "",
        " ".join(f"{key}={value}" for key, value in entry.labels.items()),
        entry.source or "",
        entry.note,
    ]


def _plot(title: str, bundles: Sequence[Entry]) -> Html | None:
    """Bundles with no steps are spaced evenly. Perplexity is on a log scale."""
    read, show = _MEASURES[title]
    placed = ((n if e.step is None else e.step, read(e), e) for n, e in enumerate(bundles, 1))
    points = [(x, value, entry) for x, value, entry in placed if value is not None]
    if not points:
        return None
    (first, *_), (last, *_), values = points[0], points[-1], [value for _, value, _ in points]
    scale, unscale = (math.log, math.exp) if title == "perplexity" else (float, float)
    low = scale(min(values) / 1.05) if title == "perplexity" else 0
    span = scale(max(values) * 1.05) - low or 1

    def across(x: int) -> float:
        return (x - first) / (last - first) if last > first else 0.5

    dots = (
        Dot(
            across(x),
            (scale(value) - low) / span,
            f"{entry.name}: {show(value)}",
            TEAL if entry.names else RED if entry.held else BLUE,
        )
        for x, value, entry in points
    )
    ends = (points[0], points[-1])
    labels = {across(x): e.name[-20:] if e.step is None else f"step {x}" for x, _, e in ends}
    levels = {level: show(unscale(low + level * span)) for level in (0, 0.5, 1)}
    return plot({title: BLUE}, dots, labels, levels, height=120)
