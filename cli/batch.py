"""`batch` and `serve`."""

from __future__ import annotations

import dataclasses
import sys
import time
from collections import Counter
from typing import Annotated, Any

import typer

from hloflow.cli.display import showing_progress
from hloflow.cli.flags import argument, command
from hloflow.cli.output import Output, columns, short_path
from hloflow.spec.errors import HloflowError
from hloflow.spec.options import CLUSTER_OPTIONS, Options


@command("overwrite", "memory_limit", *CLUSTER_OPTIONS)
def batch(
    jobs: Annotated[str, argument("JOBS.toml", "A job file's path or URL.")],
    options: Options,
) -> Output:
    """Run the jobs of a file on one cluster. Flags win over the file's options."""
    started = time.monotonic()
    from hloflow.flows.launch import run_batch

    try:
        with showing_progress():
            outcomes = [outcome.model_dump(mode="json") for outcome in run_batch(jobs, options)]
    except HloflowError as error:
        if "jobs" in error.details:
            return Output({}, _table(error.details["jobs"]), error)
        raise
    elapsed = round(time.monotonic() - started, 2)
    return Output(
        {"status": "passed", "jobs": outcomes, "total_seconds": elapsed}, _table(outcomes)
    )


def _table(outcomes: list[dict[str, Any]]) -> list[str]:
    rows = (
        (
            outcome["status"],
            short_path(outcome["source"]),
            short_path(outcome["dest"]),
            f"{outcome['seconds']:.1f} s" if outcome["seconds"] else "",
            outcome["detail"].partition("\n")[0],
        )
        for outcome in outcomes
    )
    tally = Counter(outcome["status"] for outcome in outcomes)
    total = ", ".join(f"{number} {status}" for status, number in tally.items())
    return [*columns([("status", "source", "dest", "time", ""), *rows], indent=""), total]


@command("memory_limit", *CLUSTER_OPTIONS)
def serve(
    options: Options,
    jobs: Annotated[str | None, argument("[JOBS.toml]", "Jobs, and their schedules.")] = None,
    port: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=65535,
            help="Of the local server, unless PREFECT_API_URL is set.",
        ),
    ] = 4200,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Of the deployments. By default, the file's."),
    ] = None,
    json: bool = False,
) -> None:
    """Register the convert, batch and validate deployments, and run them until interrupted."""
    from hloflow.flows import deployments

    def ready(found: deployments.Service) -> None:
        rows = ((each, "; ".join(at) or "on request") for each, at in found.deployments.items())
        title = f"Serving at {found.ui_url}"
        login = found.password_file and f"Log in with the password in {found.password_file}"
        lines = filter(None, [title, *columns(rows), login, "Ctrl-C stops it."])
        Output(dataclasses.asdict(found), lines).show(json)
        sys.stdout.flush()

    deployments.serve(jobs, name, port, options, ready)
