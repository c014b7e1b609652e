"""`export` and `ops`. Neither starts Prefect or Dask."""

from __future__ import annotations

import math
from typing import Annotated

from hloflow.cli.display import showing_progress
from hloflow.cli.flags import (
    READING_OPTIONS,
    AnyPath,
    BundlePath,
    FunctionName,
    argument,
    command,
    flag,
)
from hloflow.cli.output import Output, columns, short_path
from hloflow.spec.errors import InputError, some
from hloflow.spec.export import ExportOptions, ExportSummary, parse_export_options
from hloflow.spec.ops import OpsReport
from hloflow.spec.options import Options
from hloflow.spec.sizes import format_size


@command(*ExportOptions.model_fields, model=ExportOptions, parser=parse_export_options)
def export(
    bundle: BundlePath,
    dest: Annotated[
        str, argument("DEST", "A folder; NAME.mlpackage; or for stablehlo NAME.mlir or .mlirbc.")
    ],
    options: ExportOptions,
) -> Output:
    """Write a bundle in another format, checked against its reference values."""
    from hloflow.tasks.operations.export import exporter

    with showing_progress():
        made = exporter.export(bundle, dest, options)
    return Output(made.model_dump(mode="json"), _export_lines(made))


def _export_lines(made: ExportSummary) -> list[str]:
    if made.up_to_date:
        unchecked = ", and its outputs were never checked" * (made.validation != "passed")
        return [f"{short_path(made.dest)} is up to date{unchecked}"]
    rows = [("checked", made.checked)]
    if made.worst_share is not None:
        rows.append(("worst error", f"{made.worst_share:.0%} of its bound"))
    if made.ops_before is not None:
        rows.append(("ops", f"{made.ops_before} before, {made.ops_after} after optimising"))
    what = "the model" if made.format == "huggingface" else made.function
    title = f"Exported {what} to {short_path(made.dest)} ({format_size(made.bytes)})"
    return [title, *columns([*rows, *(("note", note) for note in made.notes)])]


@command(*READING_OPTIONS, "inputs", "seed")
def ops(
    path: AnyPath,
    options: Options,
    target: Annotated[str | None, flag("T", "Compile with XLA for this. Default: cpu.")] = None,
    compiler: Annotated[
        str | None, flag("COMMAND", "Or with your own: 'their-compiler {input}'.")
    ] = None,
    function: FunctionName = None,
    timeout: Annotated[float, flag("SECONDS", "For one op.")] = 60,
    out: Annotated[str, flag("FOLDER", "For failures' modules.")] = "failed-ops",
) -> Output:
    """Compile each distinct op alone, and report those that fail, crash, hang or miscompute."""
    from hloflow.tasks.operations.ops.trials import OpsFailedError, OpsRequest, try_ops

    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout can't be {timeout:g}", "Give a number of seconds above 0.")
    with showing_progress():
        report = try_ops(path, options, OpsRequest(function, target, compiler, timeout, out))
    document, failed = report.model_dump(mode="json"), [op for op in report.ops if op.module]
    failure = OpsFailedError(
        f"{len(failed)} of {sum(len(op.variants) for op in report.ops)} distinct ops failed: "
        + some(op.name for op in failed),
        f"Each is a module of its own in {out}.",
        **document,
    )
    return Output(document, _ops_lines(report), failure if failed else None)


def _ops_lines(report: OpsReport) -> list[str]:
    rows = (
        (
            op.name,
            op.count,
            len(op.variants),
            sum(trial.compared_on is not None for trial in op.variants),
            op.status,
        )
        for op in report.ops
    )
    lines = columns([("op", "count", "distinct", "compared", "status"), *rows], indent="")
    lines.append(f"Compiled with {report.compiler}; results {report.numerics}.")
    for op in (op for op in report.ops if op.module):
        trial = op.variants[0]
        lines += ["", f"{op.name} {trial.signature}", f"  {op.status}: {trial.detail}"]
        lines.append(f"  {short_path(op.module or '')}")
    return lines
