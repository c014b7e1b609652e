"""`batch` and `serve`."""

from __future__ import annotations

import time
from collections import Counter
from typing import Annotated, Any

import typer

from hloflow.cli.flags import Json, Verbose, with_options
from hloflow.cli.output import columns, emit, short_path
from hloflow.spec.errors import HloflowError
from hloflow.spec.options import CLUSTER_OPTIONS, Options


@with_options("overwrite", "memory_limit", *CLUSTER_OPTIONS)
def batch(
    jobs: Annotated[str, typer.Argument(metavar="JOBS.toml", help="A job file's path or URL.")],
    options: Options,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run the jobs of a file on one cluster. Flags win over the file's options."""
    started = time.monotonic()
    from hloflow.cli.display import showing_progress
    from hloflow.flows.launch import run_batch

    try:
        with showing_progress():
            outcomes = [outcome.model_dump(mode="json") for outcome in run_batch(jobs, options)]
    except HloflowError as error:
        if "jobs" in error.details and not json:
            emit(False, {}, _table(error.details["jobs"]))
        raise
    elapsed = round(time.monotonic() - started, 2)
    emit(json, {"status": "passed", "jobs": outcomes, "total_seconds": elapsed}, _table(outcomes))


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
