"""`convert` and `plan`."""

from __future__ import annotations

import shlex
import time
from collections import ChainMap
from typing import Annotated

import typer

from hloflow.cli.display import showing_progress
from hloflow.cli.flags import argument, command
from hloflow.cli.output import Output, columns, complain, count, short_path
from hloflow.cli.tables import (
    Document,
    describe_plan,
    plan_lines,
    show_warnings,
)
from hloflow.spec.errors import DoesNotFitError, some
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.spec.sizes import format_size

SourceArgument = Annotated[
    str,
    argument(
        "SOURCE",
        "A StableHLO export, a Hugging Face folder or hub name, module:factory, or a bundle.",
    ),
]


@command(*Options.model_fields)
def convert(
    source: SourceArgument,
    dest: Annotated[str, argument("DEST", "The bundle's folder or URL.")],
    options: Options,
) -> Output:
    """Cut, stream, compile and validate SOURCE, and publish it as a bundle at DEST."""
    started = time.monotonic()
    from hloflow.flows.launch import run_convert
    from hloflow.tasks.base.process.memory import PeakMemory

    with PeakMemory(interval=0.25) as memory, showing_progress():
        summary = run_convert(source, dest, options)
    elapsed = time.monotonic() - started
    document = {
        **summary.model_dump(mode="json"),
        "total_seconds": round(elapsed, 2),
        "peak_memory_bytes": memory.peak_bytes,
    }
    show_warnings(summary.warnings)
    if options.labels.items() - summary.labels.items() or options.step not in (None, summary.step):
        complain("warning: a published bundle keeps the labels and the step that it was made with.")
    return Output(document, _summary_lines(summary, elapsed, memory.peak_bytes))


def _summary_lines(summary: Summary, elapsed: float, peak: int) -> list[str]:
    dest, validation = short_path(summary.dest), summary.validation
    verdict: str = validation.status
    if summary.worst_share is not None:
        verdict += f"; the worst error is {summary.worst_share:.0%} of its bound"
    rows = [
        ("stages", f"{summary.stages}, from {count(summary.programs, 'program')}"),
        ("weights", f"{summary.weights}, {format_size(summary.weight_bytes)} in {summary.store}"),
        *([("context", f"{summary.context_length} tokens")] if summary.context_length else []),
        *(
            ("" if index else "targets", f"{target}: {status}")
            for index, (target, status) in enumerate(validation.targets.items())
        ),
        ("validation", verdict),
        *([("reference", validation.reference)] if validation.reference else []),
        *(summary.quality.rows() if summary.quality else []),
        *(("name", each) for each in summary.promotions),
        *([("pruned", some(map(short_path, summary.pruned)))] if summary.pruned else []),
        *(("note", note) for note in summary.notes),
        ("time", f"{elapsed:.1f} s"),
        ("peak memory", f"{format_size(peak)}, all processes on this machine together"),
    ]
    idle = not summary.pruned and all(each.status != "promoted" for each in summary.promotions)
    kept = f"{dest} is up to date{'; nothing was done' * idle}"
    title = kept if summary.up_to_date else f"Published {dest}"
    return [title, *columns(rows), f"Next: hloflow inspect {shlex.quote(dest)}"]


@command(*Options.model_fields)
def plan(
    source: SourceArgument,
    options: Options,
    measure: Annotated[
        bool,
        typer.Option(
            "--compile", help="Compile for the memory figures. --devices auto implies it."
        ),
    ] = False,
) -> Output:
    """Print what `convert` would do and need, reading no weights."""
    from hloflow.tasks.base.job import Job
    from hloflow.tasks.base.process.memory import local_workers, sized_for
    from hloflow.tasks.base.text.documents import read_eval_text
    from hloflow.tasks.operations.batch.admission import require_readable
    from hloflow.tasks.sources.transform.pipeline import read_model
    from hloflow.tasks.steps.plan.planner import preview
    from hloflow.tasks.steps.plan.room import memory_refusal
    from hloflow.tasks.steps.quality.measurement import asks_for_quality, plan_measurement

    with showing_progress(quiet=True):
        require_readable(job := Job.prepare(source, options))
        model, sized = read_model(job, weightless=True), sized_for(job.source, job.options)
        measure = measure or options.devices == "auto"
        planned, misfit = preview(model, job, measure)
        if asks_for_quality(job.options):
            plan_measurement(planned, read_eval_text(job.options.eval_text))
        document = describe_plan(planned, local_workers(sized)[0])
    show_warnings(planned.warnings)
    refusals = [each for each in (misfit, memory_refusal(planned.projection, sized)) if each]
    return Output(document, plan_lines(source, document), _failure(refusals, document))


def _failure(refusals: list[DoesNotFitError], document: Document) -> DoesNotFitError | None:
    """One error for all the refusals. Of two details with one name, the first is kept."""
    if not refusals:
        return None
    details = ChainMap(*(each.details for each in refusals), document)
    return DoesNotFitError("\n  Also, ".join(map(str, refusals)), **details)
