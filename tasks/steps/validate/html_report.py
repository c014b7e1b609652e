"""The report as one page with no scripts and no outside resources."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hloflow.spec.credentials import redact
from hloflow.spec.errors import some
from hloflow.spec.manifest import NOT_RUN, Manifest, Quality
from hloflow.spec.report import Comparison, Report
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import all_stages
from hloflow.tasks.base.page import (
    BLUE,
    ORANGE,
    PURPLE,
    TEAL,
    Dot,
    Html,
    box,
    document,
    plot,
    quiet,
    table,
    tag,
    target_badge,
)

_SERIES = {
    "logic": (BLUE, "alone, in f32"),
    "shipped": (ORANGE, "alone, as shipped"),
    "chain": (PURPLE, "end to end"),
    "expected": (TEAL, "against --expected"),
    "wiring": (TEAL, "as it is wired"),
}


_NEAR_THE_BOUND = 0.8


@dataclass(frozen=True)
class Subject:
    """Which model a report is for."""

    source: str
    checkpoint: str | None
    step: int | None

    @property
    def title(self) -> str:
        place = re.sub(r"@[0-9a-f]{40}", "", redact(self.source))
        return "/".join(place.rstrip("/").split("/")[-2:])


def render(
    subject: Subject, manifest: Manifest, report: Report | None, seconds: Mapping[str, float]
) -> bytes:
    """The first screen has the verdict, each target's status, and what most needs attention."""
    status, statuses = report.status if report else "skipped", _statuses(manifest, report)
    when = manifest.run and f"{manifest.run.finished:%Y-%m-%d %H:%M} UTC"
    step = subject.step is not None and f"step {subject.step}"
    size = f"{format_size(manifest.weight_bytes)} of weights"
    targets = (
        tag("li", tag("span", name), target_badge(own), class_="line")
        for name, own in statuses.items()
    )
    places = (("Source", subject.source), ("Checkpoint", subject.checkpoint))
    parts = [
        quiet("hloflow validation report"),
        tag("h1", subject.title),
        quiet(step, manifest.job.source_kind, size, when),
        _verdict(report),
        tag("ul", *targets),
        *_concern(manifest, report, statuses),
        *(_plots(manifest, report) if report else []),
        *(_quality(manifest.quality) if manifest.quality else []),
        tag("h2", "What was compared"),
        *(tag("p", f"{role}: {redact(url)}") for role, url in places if url),
        *(_evidence(manifest, report) if report else []),
        *(tag("p", note) for note in manifest.notes),
        *(tag("p", f"Warning: {each}") for each in manifest.warnings),
        *_stages(manifest),
    ]
    if seconds:
        longest = max(seconds.values()) or 1
        rows = ((s, f"{t:.1f} s", tag("meter", value=t, max=longest)) for s, t in seconds.items())
        parts += [
            tag("h2", "Where the time went"),
            table(("Step", "Time", "Steps overlap"), rows),
        ]
    return document(f"Validation {status}: {subject.title}", *parts)


def _statuses(manifest: Manifest, report: Report | None) -> dict[str, str]:
    failed = {report.target: "run and failed"} if report and report.status == "failed" else {}
    return manifest.validation.targets | failed


def _verdict(report: Report | None) -> Html:
    if report is None:
        return box("doubt", "Not validated", "Nothing was compared with the source.")
    if report.status == "passed":
        worst = f" Its worst error is {report.worst_share:.1%} of what is allowed."
        return box("good", "Validation passed", f"The bundle computes what its source does.{worst}")
    failed = (c for c in report.comparisons if not c.passed and c.stage == report.layer)
    cause = report.weight and f"The weight {report.weight} differs from the source's."
    if not cause and (first := next(failed, None)):
        cause = f"Run {_SERIES[first.check][1]}, {first.value} {first.fault}."
    return box("bad", f"Validation failed at {report.layer or report.first_failure}", cause)


def _concern(manifest: Manifest, report: Report | None, statuses: Mapping[str, str]) -> list[Html]:
    """The one thing to look into, if there is any. A failure has said it already."""
    if report is None or report.status == "failed":
        return []
    found = list(manifest.warnings)
    if report.worst and report.worst.share > _NEAR_THE_BOUND:
        found.append(f"{report.worst.stage} came close to failing.")
    if unrun := [name for name, status in statuses.items() if status == NOT_RUN]:
        found.append(
            f"no executable has run on {some(unrun)}. Run hloflow validate on that device before "
            "you serve from it."
        )
    return [tag("p", tag("b", "To check: "), each, class_="box plain") for each in found[:1]]


def _plots(manifest: Manifest, report: Report) -> list[Html]:
    """The function that failed is shown, or else the main one. The others are folded."""
    if not (worst := report.worst):
        return []
    plots = {}
    for name, function in manifest.functions.items():
        if own := [c for c in report.comparisons if c.function == name]:
            plots[name] = own, _plot([stage.name for stage in function.stages], own)
    first = next(iter(plots)) if worst.passed else worst.function
    shown = plots.pop(first)[1]
    parts = [tag("h2", "Each layer's error, against its bound"), _worst(worst), tag("h3", first)]
    others = (
        tag("div", tag("h3", name), _worst(max(own, key=lambda c: c.severity)), drawn)
        for name, (own, drawn) in plots.items()
    )
    folded = tag("details", tag("summary", f"The other functions: {some(plots)}"), *others)
    return [*parts, shown, *([folded] if plots else [])]


def _evidence(manifest: Manifest, report: Report) -> list[Html]:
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
        parts += [tag("h3", "Next-token agreement with the f32 reference"), table(head, rows)]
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
            f"{stage}, {_SERIES[check][1]}: {worst[check, stage]:.3g} times the bound",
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


def _worst(c: Comparison) -> Html:
    """A fault shows in the stages after it too, so the largest error needn't be at its cause."""
    lead = "The worst stage is " if c.passed else "The largest error is in "
    how = f"its error is {c.share:.1%} of its bound" if c.passed else f"{c.value} {c.fault}"
    where = f" of {c.function}, run {_SERIES[c.check][1]}"
    return tag("p", lead, tag("b", c.stage), f"{where}: {how}.")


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
    stages, rows = all_stages(manifest.functions), []
    functions = {s.program: n for n, f in reversed(manifest.functions.items()) for s in f.stages}
    for executable in manifest.executables:
        users = [stage.name for stage in stages if stage.program == executable.program]
        if not users:  # The report of a failure has only the part that failed.
            continue
        memory = executable.memory
        rows.append(
            (
                executable.target,
                functions[executable.program],
                users[0] + (f" and {len(users) - 1} more" if len(users) > 1 else ""),
                *map(
                    format_size, (memory.argument_bytes, memory.temporary_bytes, memory.total_bytes)
                ),
            )
        )
    head = ("Target", "Function", "Stages", "Arguments", "Temporaries", "In all")
    programs = {stage.program for stage in stages}
    title = f"{len(stages)} stages from {len(programs)} programs, and their memory"
    return [tag("h2", title), table(head, rows)] if rows else []
