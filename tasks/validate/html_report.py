"""The report as one page with no scripts and no outside resources."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from hloflow.spec.manifest import Manifest
from hloflow.spec.report import Comparison, Report
from hloflow.spec.sizes import format_size

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; max-width: 920px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin-top: 1.8em }
.passed { color: #17713a } .failed { color: #b3261e } .skipped { color: #8a6100 }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid #dde2e8 }
th { color: #55616f; font-weight: 600 } svg { width: 100%; font-size: 12px }
meter { width: 20em } summary { cursor: pointer; margin-top: .8em }
"""
_SERIES = {
    "logic": ("#1f6fd0", "alone, in f32"),
    "shipped": ("#d97a00", "alone, as shipped"),
    "chain": ("#7a3fb5", "end to end"),
    "expected": ("#0b8a7d", "against --expected"),
}
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 890, 34, 270


class _Html(str):
    """Markup of our own. Every other string is text, and is escaped."""


def _text(value: object) -> str:
    return value if isinstance(value, _Html) else escape(str(value))


def _tag(name: str, *children: object, **attributes: object) -> _Html:
    pairs = (f' {k.strip("_").replace("_", "-")}="{escape(str(v))}"' for k, v in attributes.items())
    return _Html(f"<{name}{''.join(pairs)}>{''.join(map(_text, children))}</{name}>")


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> _Html:
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("tr", *(_tag("th", cell) for cell in head)), *body)


def render(manifest: Manifest, report: Report | None, seconds: Mapping[str, float]) -> bytes:
    status = report.status if report else "skipped"
    size = format_size(manifest.weight_bytes)
    parts = [
        _tag("h1", "Validation ", _tag("span", status, class_=status)),
        _tag("p", f"{manifest.job.source_kind}: {len(manifest.weights)} weights, {size}."),
        *(_tag("p", note) for note in manifest.notes),
        *(_validation(manifest, report) if report else []),
        *_stages(manifest),
    ]
    if seconds:
        longest = max(seconds.values()) or 1
        rows = ((s, f"{t:.1f} s", _tag("meter", value=t, max=longest)) for s, t in seconds.items())
        parts += [
            _tag("h2", "Where the time went"),
            _table(("Step", "Time", "Steps overlap"), rows),
        ]
    head = _Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    title, style = _tag("title", f"hloflow: validation {status}"), _tag("style", _Html(_STYLE))
    page = _tag("html", _tag("head", head, title, style), _tag("body", *parts), lang="en")
    return f"<!doctype html>\n{page}\n".encode(errors="replace")


def _validation(manifest: Manifest, report: Report) -> list[_Html]:
    equal = report.weights_compared - len(report.differing_weights)
    ran = len(report.executables_run)
    parts = [
        _tag("p", f"Reference: {report.reference}."),
        _tag(
            "p",
            f"{ran} of {len(manifest.executables)} stored executables ran, on {report.target}. "
            f"{equal} of {report.weights_compared} weights compared are the source's, bit for bit.",
        ),
    ]
    if report.first_failure:
        parts.insert(
            0, _tag("p", "First failure: ", _tag("b", report.first_failure), class_="failed")
        )
    for name, function in manifest.functions.items():
        own = [c for c in report.comparisons if c.function == name]
        stages = [stage.name for stage in function.stages]
        parts += [_tag("h2", f"Error against its bound, by layer of {name}"), _plot(stages, own)]
    if report.agreement:
        head = ("Inputs", "KL (nats)", "Top-1", "Framework's own KL", "Framework's own top-1")
        rows = (
            (
                a.case,
                f"{a.kl:.2e}",
                f"{a.top1:.1%}",
                f"{a.framework_kl:.2e}",
                f"{a.framework_top1:.1%}",
            )
            for a in report.agreement
        )
        parts += [_tag("h2", "Next-token agreement with the f32 reference"), _table(head, rows)]
    listed = (
        (c.stage, c.check, c.case, c.problem or f"{c.error:.2e}", f"{c.bound:.2e}", c.metric)
        for c in report.comparisons
    )
    table = _table(("Layer", "Check", "Inputs", "Error", "Bound", "Measure"), listed)
    return [*parts, _tag("details", _tag("summary", "Every comparison"), table)]


def _plot(stages: Sequence[str], comparisons: Sequence[Comparison]) -> _Html:
    """Each check's worst error ÷ bound for each stage, on a log scale. Above the line fails."""
    worst: dict[tuple[str, str], float] = {}
    for c in comparisons:
        share = c.error / c.bound if c.bound else 0 if c.passed else math.inf
        share = math.inf if c.problem else share
        worst[c.check, c.stage] = max(worst.get((c.check, c.stage), 0), share)
    low = -4
    high = math.ceil(math.log10(min(max([10, *worst.values()]), 1e6)))

    def x(index: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (index + 0.5) / len(stages), 1)

    def y(share: float) -> float:
        power = math.log10(min(max(share, 10.0**low), 10.0**high))
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low), 1)

    shapes = []
    for power in range(low, high + 1):
        level, colour = y(10.0**power), "#dde2e8" if power else "#b3261e"
        label = f"{'≤' * (power == low)}{10.0**power:g}" if power else "bound"
        shapes += [
            _tag("line", x1=_LEFT, x2=_RIGHT, y1=level, y2=level, stroke=colour),
            _tag("text", label, x=_LEFT - 6, y=level + 4, text_anchor="end"),
        ]
    for index in range(0, len(stages), math.ceil(len(stages) / 16)):
        name = stages[index] if len(stages[index]) <= 22 else "…" + stages[index][-21:]
        turn = f"translate({x(index)} {_BOTTOM + 16}) rotate(-35)"
        shapes.append(_tag("text", name, transform=turn, text_anchor="end"))
    shown = [check for check in _SERIES if any(key[0] == check for key in worst)]
    for slot, check in enumerate(shown):
        colour, label = _SERIES[check]
        shapes.append(_tag("text", f"● {label}", x=_LEFT + 170 * slot, y=16, fill=colour))
        for index, stage in enumerate(stages):
            if (check, stage) in worst:
                share = worst[check, stage]
                tip = _tag("title", f"{stage}, {label}: {share:.3g} of the bound")
                size = 2 + 1.25 * (len(shown) - slot)  # Later dots mustn't hide equal ones.
                shapes.append(_tag("circle", tip, cx=x(index), cy=y(share), r=size, fill=colour))
    return _tag("svg", *shapes, viewBox="-40 0 940 370", role="img", aria_label="error by layer")


def _stages(manifest: Manifest) -> list[_Html]:
    stages = [stage for function in manifest.functions.values() for stage in function.stages]
    rows = []
    for executable in manifest.executables:
        users = [stage.name for stage in stages if stage.program == executable.program]
        memory = executable.memory
        rows.append(
            (
                executable.target,
                manifest.validation.targets[executable.target],
                users[0] + (f" and {len(users) - 1} more" if len(users) > 1 else ""),
                *map(
                    format_size, (memory.argument_bytes, memory.temporary_bytes, memory.total_bytes)
                ),
            )
        )
    head = ("Target", "Status", "Stages", "Arguments", "Temporaries", "In all")
    title = f"{len(stages)} stages from {len(manifest.programs)} programs, and their memory"
    return [_tag("h2", title), _table(head, rows)]
