"""`list --html`: what each series serves and what is wrong with it, then its bundles."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Sequence
from urllib.parse import quote, urlsplit

from hloflow.spec.sizes import format_size
from hloflow.tasks.base.page import (
    BLUE,
    RED,
    TEAL,
    Dot,
    Html,
    Tone,
    badge,
    box,
    document,
    plot,
    quiet,
    tag,
    target_badge,
)
from hloflow.tasks.operations.series.listing import Entry, by_series

TITLE = "hloflow list:"

_MEASURES: dict[str, tuple[Callable[[Entry], float | None], Callable[[float], str]]] = {
    "perplexity": (lambda e: e.quality.perplexity if e.quality else None, "{:.4g}".format),
    "worst error, as a share of its bound": (lambda entry: entry.worst_share, "{:.1%}".format),
    "size": (lambda entry: entry.bytes, lambda size: format_size(round(size))),
    "time to convert": (lambda entry: entry.seconds, "{:.0f} s".format),
}
_VERDICTS: dict[str, tuple[Tone, str, str]] = {
    "passed": ("good", "passed", "passed"),
    "skipped": ("doubt", "not validated", "wasn't validated"),
    "unfinished": ("doubt", "unfinished", "is unfinished"),
    "failed": ("bad", "failed", "failed"),
    "damaged": ("bad", "damaged", "is damaged"),
}
_TONES: tuple[Tone, ...] = ("bad", "doubt", "good")


def render(root: str, entries: Sequence[Entry], page: str) -> bytes:
    """`page` is where it will be, since its links are relative."""
    titled = {
        series.removeprefix(f"{root}/") or root: own for series, own in by_series(entries).items()
    }
    # What is wrong comes first.
    ordered = sorted(titled.items(), key=lambda item: _TONES.index(_standing(item[1][-1])[0]))
    parts = [quiet("hloflow bundles"), tag("h1", "/".join(root.split("/")[-2:]))]
    parts += [_summary(series, own) for series, own in ordered] or [tag("p", "There are none.")]
    for series, own in ordered:
        bundles = [entry for entry in own if entry.is_bundle]
        plots = (_plot(title, bundles) for title in _MEASURES if bundles[1:])
        parts += [
            tag("h2", series),
            tag("ul", *(_item(entry, page) for entry in reversed(own))),
            tag("div", *filter(None, plots), class_="plots"),
        ]
    marks = "In a plot, green marks a bundle that has a name, and red one that was refused one."
    return document(f"{TITLE} {root}", *parts, quiet(marks if entries else "", root))


def _standing(entry: Entry) -> tuple[Tone, str, str]:
    """Its status as a word, and as the end of a sentence."""
    if entry.held and not entry.names and entry.verdict == "passed":
        return "bad", "refused", f"was refused: {next(iter(entry.held.values()))}"
    tone, word, said = _VERDICTS[entry.verdict]
    return tone, word, f"{said}: {entry.error.splitlines()[0]}" if entry.error else said


def _called(entry: Entry) -> str:
    return entry.name if entry.step is None else f"step {entry.step}"


def _summary(series: str, entries: Sequence[Entry]) -> Html:
    """Where its names point, and what became of the newest."""
    named, newest = [entry for entry in reversed(entries) if entry.names], entries[-1]
    tone, _, said = _standing(newest)
    shown = named[0] if named else newest
    headline = " ".join(f"{name} is {_called(entry)}." for entry in named for name in entry.names)
    latest = f"Step {newest.step}" if newest.step is not None else newest.name
    targets = (target_badge(status, name) for name, status in shown.targets.items())
    outcome, _, cause = said.rstrip(".").partition(": ")
    return box(
        tone,
        f"{headline} {latest} {outcome}.".strip(),
        cause and f"{cause[0].upper()}{cause[1:]}.",
        Html(" ".join(targets)),
        tag("span", series, class_="quiet"),
    )


def _item(entry: Entry, page: str) -> Html:
    tone, word, _ = _standing(entry)
    found = ((read(entry), show) for read, show in _MEASURES.values())
    perplexity, error, size, seconds = ("" if v is None else show(v) for v, show in found)
    link = _link(entry.report, page)
    title = tag("a", entry.name, href=link) if link else tag("span", entry.name)
    badges = [*(badge("plain", name) for name in entry.names), badge(tone, word)]
    facts = quiet(
        entry.step is not None and f"step {entry.step}",
        perplexity and f"perplexity {perplexity}",
        error and f"worst error {error} of its bound",
        entry.is_bundle and size,
        seconds,
        entry.finished and f"{entry.finished:%Y-%m-%d %H:%M} UTC",
        *(f"{key}={value}" for key, value in entry.labels.items()),
    )
    note = [tag("p", entry.note[0].upper() + entry.note[1:])] if entry.note else []
    line = tag("div", title, *badges, class_="line")
    return tag("li", line, *note, facts, title=entry.source or entry.dest)


def _link(report: str | None, page: str) -> str | None:
    """None where a browser that has the page couldn't reach the report."""
    if not report or urlsplit(report)[:2] != urlsplit(page)[:2]:
        return None
    folder = posixpath.dirname(page.rpartition("://")[2])
    return f"./{quote(posixpath.relpath(report.rpartition('://')[2], folder))}"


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
