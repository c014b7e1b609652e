"""A plan, a validation and a batch as Markdown tables. Every cell is text, whatever it holds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from hloflow.spec.credentials import redact
from hloflow.spec.manifest import Quality
from hloflow.spec.report import Comparison, Report, Summary
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import all_stages
from hloflow.tasks.operations.batch.outcomes import Outcome
from hloflow.tasks.steps.plan.plan import Plan

_MOST_ROWS = 1000
_WIDEST_CELL = 24
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")


def text(value: object) -> str:
    """One line that renders as it reads: no link, image, tag or table edge comes of it."""
    return _PUNCTUATION.sub(r"\\\g<0>", " ".join(redact(str(value)).split()))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(text, row)) for row in rows]
    lines = [heads, ["---"] * len(heads), *cells[:_MOST_ROWS]]
    rest = f"\n\n{len(cells) - _MOST_ROWS} more rows are left out." * (len(cells) > _MOST_ROWS)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + rest


def of_plan(plan: Plan) -> str:
    targets = ", ".join(dict.fromkeys(work.target.name for work in plan.compile_jobs))
    rows = [
        ("source", f"{plan.job.source} ({plan.source_kind})"),
        ("stages", len(all_stages(plan.programs.functions))),
        ("distinct programs", len(plan.programs.portable)),
        ("weights", f"{len(plan.weights)}, {format_size(plan.weight_bytes)}"),
        ("shards", f"{len(plan.shards)} of {plan.job.options.store}"),
        ("executables", f"{len(plan.compile_jobs)} for {targets or 'no target'}"),
        ("disk", format_size(plan.projection.disk_bytes)),
        *((f"memory to {step}", format_size(n)) for step, n in plan.projection.task_bytes.items()),
        *(("note", note) for note in plan.notes),
        *(("warning", each) for each in plan.warnings),
    ]
    return f"## Plan\n\n{table(['what', 'planned'], rows)}"


def of_report(report: Report) -> str:
    """For each stage and check, the comparison that came nearest to failing."""
    worst: dict[tuple[str, str, str], Comparison] = {}
    for each in sorted(report.comparisons, key=lambda each: each.severity):
        worst[each.function, each.stage, each.check] = each
    in_order = dict.fromkeys((c.function, c.stage, c.check) for c in report.comparisons)
    rows = (
        (c.function, c.stage, c.check, c.case, f"{c.error:.2e}", f"{c.bound:.2e}", _result(c))
        for c in map(worst.__getitem__, in_order)
    )
    heads = ["function", "stage", "check", "inputs", "error", "bound", "result"]
    culprit = f" at {text(report.first_failure)}" if report.first_failure else ""
    title = f"## Validation {report.status}{culprit}"
    return f"{title}\n\nReference: {text(report.reference)}\n\n{table(heads, rows)}"


def of_quality(quality: Quality) -> str:
    layers = ((name, f"{error:.2%}") for name, error in (quality.layers or {}).items())
    figures = table(["figure", "value"], quality.rows())
    return f"## Quality\n\n{figures}\n\n{table(['layer', 'error that it adds'], layers)}"


def _result(each: Comparison) -> str:
    return "passed" if each.passed else f"FAILED {each.problem or ''}"


def verdict(summary: Summary) -> str:
    """One line, of plain text."""
    state = "is up to date" if summary.up_to_date else "is published"
    said = [f"{summary.dest} {state}", f"validation {summary.validation.status}"]
    said += [f"perplexity {summary.quality.perplexity:.4g}"] if summary.quality else []
    if summary.quality and summary.quality.mean_kl is not None:
        said.append(f"mean KL {summary.quality.mean_kl:.3g}")
    return "; ".join([*said, *map(str, summary.promotions)])


def of_result(line: str, report: str | None, checks: str | None) -> str:
    """`report` is where report.html lies, and `checks` the UI's own page of its comparisons."""
    parts = [f"**{text(line)}**"]
    if checks:
        parts.append(f"[See the validation report]({checks})")
    if report:  # A web page may link neither to a file nor to s3://.
        parts.append(f"The report with its plots is {text(report)}")
    return "\n\n".join(parts)


def of_batch(outcomes: Sequence[Outcome]) -> str:
    first = sorted(outcomes, key=lambda each: (not each.exit_code, each.status == "skipped"))
    # Prefect's page doesn't wrap a cell, so whole paths and errors come below the table.
    rows = ((o.status, _tail(o.source), _tail(o.dest), f"{o.seconds:.1f}") for o in first)
    details = (
        f"- **{o.status}** {text(o.source)} to {text(o.dest)}: {text(o.detail)}"
        for o in first[:_MOST_ROWS]
        if o.status != "skipped" or o.promotions or o.pruned
    )
    return f"## Jobs\n\n{table(['status', 'source', 'dest', 'seconds'], rows)}\n\n" + "\n".join(
        details
    )


def _tail(path: str) -> str:
    return path if len(path) <= _WIDEST_CELL else f"…{path[1 - _WIDEST_CELL :]}"
