"""Pages with no scripts and no outside resources, which read as well on a phone as on a desk."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

BLUE, ORANGE, PURPLE, TEAL, RED = "#1f6fd0", "#b86400", "#7a3fb5", "#0b8a7d", "#b3261e"

_GRID = "#dde2e8"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; max-width: 920px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: break-word }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin-top: 1.8em }
.passed { color: #17713a } .failed, .damaged { color: #b3261e }
.skipped, .unfinished { color: #8a6100 }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .25em .8em .25em 0; white-space: nowrap;
  border-bottom: 1px solid #dde2e8 }
td.long { white-space: normal; min-width: 16em } th { color: #55616f; font-weight: 600 }
figure { margin: 1em 0 } figcaption span { margin-right: 1.2em; display: inline-block }
figure div { padding: 14px 8px 28px 76px }
svg { display: block; width: 100%; overflow: visible; font-size: 12px }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 340px), 1fr));
  column-gap: 2em }
meter { width: 100%; min-width: 8em } summary { cursor: pointer; margin-top: .8em }
"""
_LONG_CELL = 48


class Html(str):
    """Markup of our own. Every other string is text, and is escaped."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    pairs = (f' {k.strip("_").replace("_", "-")}="{escape(str(v))}"' for k, v in attributes.items())
    inner = (each if isinstance(each, Html) else escape(str(each)) for each in children)
    return Html(f"<{name}{''.join(pairs)}>{''.join(inner)}</{name}>")


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """One that is wider than the screen scrolls, and only its sentences wrap."""

    def cell(value: object) -> Html:
        long = not isinstance(value, Html) and len(str(value)) > _LONG_CELL
        return tag("td", value, class_="long") if long else tag("td", value)

    body = (tag("tr", *map(cell, row)) for row in rows)
    heads = tag("tr", *(tag("th", each) for each in head))
    return tag("div", tag("table", heads, *body), class_="wide")


def document(title: str, *parts: Html) -> bytes:
    head = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    above = tag("head", head, tag("title", title), tag("style", Html(_STYLE)))
    page = tag("html", above, tag("body", *parts), lang="en")
    return f"<!doctype html>\n{page}\n".encode(errors="replace")


class Dot(NamedTuple):
    """`x` and `y` run from 0 to 1, from the lower left corner."""

    x: float
    y: float
    tip: str
    colour: str = BLUE
    radius: float = 3.5


def plot(
    legend: Mapping[str, str],
    dots: Iterable[Dot],
    across: Mapping[float, str],
    up: Mapping[float, str],
    *,
    limit: float | None = None,
    height: int = 220,
) -> Html:
    """Positions are shares of the picture, so it stretches while its text keeps its size.

    `legend` has each caption's colour. `across` and `up` label the axes, and `limit` is a red line.
    """

    def share(value: float) -> str:
        return f"{100 * value:.2f}%"

    shapes = []
    for level, label in up.items():
        y, colour = share(1 - level), RED if level == limit else _GRID
        shapes.append(tag("line", x1=0, x2="100%", y1=y, y2=y, stroke=colour))
        shapes.append(tag("text", label, x=-8, y=y, dy=4, text_anchor="end"))
    for place, label in across.items():
        anchor = {0.0: "start", 1.0: "end"}.get(place, "middle")
        shapes.append(tag("text", label, x=share(place), y="100%", dy=20, text_anchor=anchor))
    for dot in dots:
        at = {"cx": share(dot.x), "cy": share(1 - dot.y), "r": dot.radius}
        shapes.append(tag("circle", tag("title", dot.tip), fill=dot.colour, **at))
    captions = (tag("span", f"● {text}", style=f"color: {c}") for text, c in legend.items())
    picture = tag("svg", *shapes, height=height, role="img", aria_label=", ".join(legend))
    return tag("figure", tag("figcaption", *captions), tag("div", picture))
