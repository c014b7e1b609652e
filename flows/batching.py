"""Many jobs on one cluster. Each that has work to do is a run of `convert`."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import httpx
from prefect import Flow

from hloflow.flows import artifacts
from hloflow.flows.cluster.connection import connect
from hloflow.flows.conversion import convert
from hloflow.flows.declaration import Location, flow, scrub_stored_parameters
from hloflow.flows.exporting import export
from hloflow.flows.schedules import require_valid_schedules
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.tasks import markdown
from hloflow.tasks.batch.jobs import BatchJob, expand, folder_of, read_job_file, settle
from hloflow.tasks.batch.outcomes import Outcome, require_success
from hloflow.tasks.process import progress

T = TypeVar("T")

_ATTEMPTS = 3


@flow("batch", "jobs")
def batch(jobs: Location, overrides: Options = Options()) -> list[Outcome]:  # noqa: B008
    """Run the jobs of a job file, but for those that are up to date or still being written.

    Args:
        jobs: A job file's path or URL.
        overrides: Options that win over the file's, where they differ from their defaults.
    """
    scrub_stored_parameters()
    job_file = read_job_file(jobs, overrides.model_dump(exclude_defaults=True))
    require_valid_schedules(job_file)
    entries = expand(job_file, folder_of(jobs))
    settled = list(map(settle, entries))
    pending = [entry for entry, outcome in zip(entries, settled, strict=True) if not outcome]
    with artifacts.progress_bars():
        converted = iter(_side_by_side(pending, job_file.cluster) if pending else ())
    outcomes = [outcome or next(converted) for outcome in settled]
    artifacts.artifact("jobs", jobs, markdown.of_batch, outcomes)
    require_success(outcomes)
    return outcomes


def _side_by_side(entries: list[BatchJob], cluster: Options) -> list[Outcome]:
    """Threads only wait here. Dask starts a task once a worker has the memory for it."""
    progress.report("jobs", total=len(entries), unit="jobs")
    progress.report("jobs")
    with connect(cluster) as workers, ThreadPoolExecutor(workers.jobs_at_once()) as pool:
        try:
            started = [pool.submit(copy_context().run, _run, entry) for entry in entries]
            return [job.result() for job in started]
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            workers.halt()
            raise


def _child_run(child: Flow[..., T], *arguments: object) -> T:
    """A run of its own where someone can look at it. Recording one costs more than a tiny job."""
    if not artifacts.watched():
        return child.fn(*arguments)
    for _ in range(_ATTEMPTS):
        try:
            return child(*arguments)
        except httpx.HTTPStatusError as refusal:
            # A busy SQLite outlasts the client's own retries now and then. Finished work is kept.
            if not refusal.response.is_server_error:
                raise
            status = refusal.response.status_code
    raise InputError(
        f"the Prefect server keeps answering HTTP {status}",
        "Run the batch again. A server on SQLite does this under load: use PostgreSQL.",
    )


def _run(entry: BatchJob) -> Outcome:
    start = time.monotonic()
    try:
        with progress.listening(lambda _: None):  # Many jobs' steps would be one jumble.
            summary = _child_run(convert, entry.source, entry.dest, entry.options)
            exported = [_child_run(export, entry.dest, e.dest, e.options) for e in entry.exports]
    except Exception as error:
        return entry.failure(error, round(time.monotonic() - start, 2))
    finally:
        progress.report("jobs", 1)
    seconds = round(time.monotonic() - start, 2)
    news = [f"exported to {each.format}" for each in exported if not each.up_to_date]
    if summary.up_to_date and not news:
        return entry.outcome("skipped", "up to date", seconds=seconds)
    detail = ", ".join([f"validation {summary.validation.status}", *news])
    return entry.outcome("converted", detail, seconds=seconds, exports=tuple(exported))
