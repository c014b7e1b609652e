"""HTML pages with no scripts and no outside resources, for screens of any width."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Literal, NamedTuple

from hloflow.spec.manifest import NOT_RUN, PASSED

BLUE, ORANGE, PURPLE, TEAL, RED = "#1f6fd0", "#b86400", "#7a3fb5", "#0b8a7d", "#b3261e"

_GRID = "#dde2e8"
_STYLE = """
* { box-sizing: border-box }
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; max-width: 952px;
  margin: 1.2em auto 3em; padding: 0 16px; overflow-wrap: anywhere; background: #fff }
h1 { font-size: 1.55em; line-height: 1.2; margin: .1em 0 .2em }
h2 { font-size: 1.15em; margin: 2em 0 .5em } h3 { font-size: 1em; margin: 1.4em 0 .2em }
p { margin: .5em 0 } a { color: #1a5fb4 } .quiet { color: #55616f; font-size: .9em; margin: 0 }
.good { --ink: #14622f; --tint: #e7f5ec } .bad { --ink: #a6211a; --tint: #fdecea }
.doubt { --ink: #745200; --tint: #fff4d6 } .plain { --ink: #3b4754; --tint: #edf0f4 }
.box { background: var(--tint); border-left: 5px solid var(--ink); border-radius: 6px;
  padding: .6em .9em; margin: .8em 0 }
.box > strong { display: block; color: var(--ink); font-size: 1.3em; line-height: 1.25 }
.box p { margin: .3em 0 0 } .quiet span { display: inline-block }
.badge { background: var(--tint); color: var(--ink); border-radius: 1em; padding: .1em .7em;
  font-size: .9em; font-weight: 600; display: inline-block }
ul { list-style: none; margin: .6em 0; padding: 0 }
li { padding: .45em 0; border-bottom: 1px solid #dde2e8 } li p { margin: .15em 0 0 }
.line { display: flex; flex-wrap: wrap; gap: .2em .5em; align-items: baseline }
.line > :first-child { margin-right: auto; font-weight: 600 }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .25em .8em .25em 0; white-space: nowrap;
  border-bottom: 1px solid #dde2e8 }
td.long { white-space: normal; min-width: 16em } th { color: #55616f; font-weight: 600 }
figure { margin: .8em 0 } figcaption span { margin-right: 1.2em; display: inline-block }
figure div { padding: 14px 8px 28px 76px }
svg { display: block; width: 100%; overflow: visible; font-size: 12px; fill: #3b4754 }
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


Tone = Literal["good", "bad", "doubt", "plain"]


def box(tone: Tone, headline: str, *sentences: object) -> Html:
    """What a reader must not miss."""
    lines = (tag("p", each) for each in sentences if each)
    return tag("div", tag("strong", headline), *lines, class_=f"box {tone}")


def badge(tone: Tone, text: str) -> Html:
    return tag("span", text, class_=f"badge {tone}")


def quiet(*parts: object) -> Html:
    facts = (tag("span", each) for each in parts if each)
    return tag("p", Html(" · ".join(facts)), class_="quiet")


def target_badge(status: str, name: str = "") -> Html:
    tones: dict[str, Tone] = {PASSED: "good", NOT_RUN: "doubt"}
    return badge(tones.get(status, "bad"), f"{name}: {status}" if name else status)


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
