"""The report as one page with no scripts and no outside resources."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from hloflow.spec.manifest import Manifest, Quality
from hloflow.spec.report import Comparison, Report
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import all_stages
from hloflow.tasks.page import BLUE, ORANGE, PURPLE, TEAL, Dot, Html, document, plot, table, tag

_SERIES = {
    "logic": (BLUE, "alone, in f32"),
    "shipped": (ORANGE, "alone, as shipped"),
    "chain": (PURPLE, "end to end"),
    "expected": (TEAL, "against --expected"),
}


def render(manifest: Manifest, report: Report | None, seconds: Mapping[str, float]) -> bytes:
    status = report.status if report else "skipped"
    size = format_size(manifest.weight_bytes)
    parts = [
        tag("h1", "Validation ", tag("span", status, class_=status)),
        tag("p", f"{manifest.job.source_kind}: {len(manifest.weights)} weights, {size}."),
        *(tag("p", note) for note in manifest.notes),
        *(_validation(manifest, report) if report else []),
        *(_quality(manifest.quality) if manifest.quality else []),
        *_stages(manifest),
    ]
    if seconds:
        longest = max(seconds.values()) or 1
        rows = ((s, f"{t:.1f} s", tag("meter", value=t, max=longest)) for s, t in seconds.items())
        parts += [
            tag("h2", "Where the time went"),
            table(("Step", "Time", "Steps overlap"), rows),
        ]
    return document(f"hloflow: validation {status}", *parts)


def _validation(manifest: Manifest, report: Report) -> list[Html]:
    equal = report.weights_compared - len(report.differing_weights)
    ran = len(report.executables_run)
    parts = [
        tag("p", f"Reference: {report.reference}."),
        tag(
            "p",
            f"{ran} of {len(manifest.executables)} stored executables ran, on {report.target}. "
            f"{equal} of {report.weights_compared} weights compared are the source's, bit for bit.",
        ),
    ]
    if report.worst:
        parts.insert(0, _worst("The worst stage", report.worst))
    if report.first_failure:
        parts.insert(
            0, tag("p", "First failure: ", tag("b", report.first_failure), class_="failed")
        )
    for name, function in manifest.functions.items():
        own = [c for c in report.comparisons if c.function == name]
        stages = [stage.name for stage in function.stages]
        if own:
            title = tag("h2", f"Error against its bound, by layer of {name}")
            worst = max(own, key=lambda c: c.severity)
            parts += [title, _worst("The worst here", worst), _plot(stages, own)]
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
        parts += [tag("h2", "Next-token agreement with the f32 reference"), table(head, rows)]
    listed = (
        (c.stage, c.check, c.case, c.problem or f"{c.error:.2e}", f"{c.bound:.2e}", c.metric)
        for c in report.comparisons
    )
    every = table(("Layer", "Check", "Inputs", "Error", "Bound", "Measure"), listed)
    return [*parts, tag("details", tag("summary", "Every comparison"), every)]


def _plot(stages: Sequence[str], comparisons: Sequence[Comparison]) -> Html:
    """Each check's worst error ÷ bound for each stage, on a log scale. Above the line fails."""
    worst: dict[tuple[str, str], float] = {}
    for c in comparisons:
        share = c.error / c.bound if c.bound else 0 if c.passed else math.inf
        share = math.inf if c.problem else share
        worst[c.check, c.stage] = max(worst.get((c.check, c.stage), 0), share)
    low = -4
    high = math.ceil(math.log10(min(max([10, *worst.values()]), 1e6)))

    def y(share: float) -> float:
        return (math.log10(min(max(share, 10.0**low), 10.0**high)) - low) / (high - low)

    shown = [check for check in _SERIES if any(key[0] == check for key in worst)]
    dots = (
        Dot(
            (index + 0.5) / len(stages),
            y(worst[check, stage]),
            f"{stage}, {_SERIES[check][1]}: {worst[check, stage]:.3g} of the bound",
            _SERIES[check][0],
            2 + (len(shown) - slot) * 0.9,  # Later dots mustn't hide equal ones.
        )
        for slot, check in enumerate(shown)
        for index, stage in enumerate(stages)
        if (check, stage) in worst
    )
    up = {y(10.0**p): f"{'≤' * (p == low)}{10.0**p:g}" for p in range(low, high + 1)}
    legend = {_SERIES[check][1]: _SERIES[check][0] for check in shown}
    return plot(legend, dots, _ends(stages), up | {y(1): "bound"}, limit=y(1))


def _worst(lead: str, c: Comparison) -> Html:
    how = f"{c.value} {c.problem}" if c.problem else f"its error is {c.share:.1%} of its bound"
    where = f" of {c.function}, run {_SERIES[c.check][1]}"
    return tag("p", f"{lead} is ", tag("b", c.stage), f"{where}: {how}.")


def _quality(quality: Quality) -> list[Html]:
    parts = [
        tag("h2", "Quality" if quality.mean_kl is None else "Quality, against the original model"),
        table(("Figure", f"With {quality.window} tokens taken at a time"), quality.rows()),
    ]
    if not (layers := quality.layers):
        return parts
    top = max(layers.values()) or 1
    dots = (
        Dot((index + 0.5) / len(layers), error / top, f"{name}: {error:.2%}")
        for index, (name, error) in enumerate(layers.items())
    )
    up = {step / 4: f"{100 * top * step / 4:.2g}%" for step in range(5)}
    legend = {"relative error that a layer adds, given the original's input": BLUE}
    return [*parts, plot(legend, dots, _ends(list(layers)), up)]


def _ends(stages: Sequence[str]) -> dict[float, str]:
    names = [name if len(name) <= 20 else f"…{name[-19:]}" for name in (stages[0], stages[-1])]
    return {0.0: names[0], 1.0: names[1]} if stages[1:] else {0.5: names[0]}


def _stages(manifest: Manifest) -> list[Html]:
    stages = all_stages(manifest.functions)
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
    return [tag("h2", title), table(head, rows)]
