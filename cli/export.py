"""`export` and `ops`. Neither starts Prefect or Dask."""

from __future__ import annotations

import math
from typing import Annotated

import typer

from hloflow.cli.flags import Json, Verbose, with_options
from hloflow.cli.output import columns, emit, short_path
from hloflow.spec.errors import InputError, some
from hloflow.spec.export import ExportOptions, ExportSummary, parse_export_options
from hloflow.spec.ops import OpsReport
from hloflow.spec.options import Options
from hloflow.spec.sizes import format_size


@with_options(model=ExportOptions, parse=parse_export_options)
def export(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle's folder or URL.")],
    dest: Annotated[
        str,
        typer.Argument(
            metavar="DEST", help="A folder; NAME.mlpackage; or for stablehlo NAME.mlir or .mlirbc."
        ),
    ],
    options: ExportOptions,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a bundle in another format, checked against its reference values."""
    from hloflow.cli.display import showing_progress
    from hloflow.tasks.export import exporter as exporting

    with showing_progress():
        made = exporting.export(bundle, dest, options)
    emit(json, made.model_dump(mode="json"), _export_lines(made))


def _export_lines(made: ExportSummary) -> list[str]:
    if made.up_to_date:
        unchecked = ", and its outputs were never checked" * (made.validation != "passed")
        return [f"{short_path(made.dest)} is up to date{unchecked}"]
    rows = [("checked", made.checked)]
    if made.worst_share is not None:
        rows.append(("worst error", f"{made.worst_share:.0%} of its bound"))
    if made.ops_before is not None:
        rows.append(("ops", f"{made.ops_before} before, {made.ops_after} after optimising"))
    title = f"Exported {made.function} to {short_path(made.dest)} ({format_size(made.bytes)})"
    return [title, *columns([*rows, *(("note", note) for note in made.notes)])]


@with_options(
    "checkpoint",
    "mapping",
    "leave_out",
    "entry",
    "input_shape",
    "batch",
    "seq_len",
    "inputs",
    "seed",
)
def ops(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A bundle or a source.")],
    options: Options,
    target: Annotated[
        str | None, typer.Option(metavar="T", help="Compile with XLA for this. Default: cpu.")
    ] = None,
    compiler: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Or with your own: 'their-compiler {input}'."),
    ] = None,
    function: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the main function.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option("--timeout", "--compile-timeout", metavar="SECONDS", help="For one op."),
    ] = 60,
    out: Annotated[
        str, typer.Option(metavar="FOLDER", help="For failures' modules.")
    ] = "failed-ops",
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compile each distinct op alone, and report those that fail, crash, hang or miscompute."""
    from hloflow.cli.display import showing_progress
    from hloflow.tasks.ops.trials import OpsFailedError, Request, try_ops

    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout can't be {timeout:g}", "Give a number of seconds above 0.")
    with showing_progress():
        report = try_ops(path, options, Request(function, target, compiler, timeout, out))
    document, failed = report.model_dump(mode="json"), [op for op in report.ops if op.module]
    if not failed or not json:
        emit(json, document, _ops_lines(report))
    if failed:
        total = sum(len(op.variants) for op in report.ops)
        raise OpsFailedError(
            f"{len(failed)} of {total} distinct ops failed: {some(op.name for op in failed)}",
            f"Each is a module of its own in {out}.",
            **document,
        )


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
