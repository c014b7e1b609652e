"""Many jobs on one cluster. Each that has work to do is a run of `convert`."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import httpx
from prefect import Flow

from hloflow.flows import artifacts, release
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.conversion import convert
from hloflow.flows.declaration import Location, ended, flow, begin_run
from hloflow.flows.exporting import export
from hloflow.flows.schedules import read_jobs
from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.options import Options
from hloflow.tasks import markdown
from hloflow.tasks.batch.agenda import is_due, queues, releases, settle
from hloflow.tasks.batch.jobs import BatchJob
from hloflow.tasks.batch.outcomes import Outcome, require_success, tally
from hloflow.tasks.dest.attempts import forget_failure
from hloflow.tasks.process import progress
from hloflow.tasks.series.promotion import promote_jobs

T = TypeVar("T")

_ATTEMPTS = 3


@flow("batch", "jobs")
def batch(jobs: Location, overrides: Options = Options()) -> list[Outcome]:  # noqa: B008
    """Run the jobs of a job file, but for those that are up to date or still being written.

    Args:
        jobs: A job file's path or URL.
        overrides: Options that win over the file's, where they differ from their defaults.
    """
    begin_run()
    job_file, entries = read_jobs(jobs, overrides)
    settled = list(map(settle, entries))
    outcomes = list(filter(None, settled))
    if len(outcomes) < len(entries) or is_due(entries, outcomes):
        with artifacts.progress_bars(), connect(job_file.cluster) as workers:
            outcomes = _batch_on(workers, entries, settled)
    artifacts.artifact("jobs", jobs, markdown.of_batch, outcomes)
    require_success(outcomes)
    return ended(batch, outcomes, tally(outcomes))


def _batch_on(
    workers: Workers, entries: list[BatchJob], settled: list[Outcome | None]
) -> list[Outcome]:
    """Names move after all the conversions, so each bundle meets the baseline before it."""
    pending = [entry for entry, outcome in zip(entries, settled, strict=True) if not outcome]
    converted = _side_by_side(workers, pending) if pending else {}
    outcomes = [old or converted[entry.dest] for entry, old in zip(entries, settled, strict=True)]
    places = {entry.dest: index for index, entry in enumerate(entries) if not entry.unmatched}
    jobs = releases(entries, outcomes)
    good = {dest: entries[places[dest]].options for job in jobs for dest in job.dests}
    for dest, decided in promote_jobs(good, release.measurer(workers)).items():
        entry, outcome = entries[places[dest]], outcomes[places[dest]]
        if isinstance(decided, HloflowError):
            outcomes[places[dest]] = entry.failure(decided, outcome.seconds)
        else:
            artifacts.promotions(decided, fresh=outcome.status == "converted")
            outcomes[places[dest]] = outcome.after_promoting(decided)
    for job in jobs:
        index = places[job.dests[-1]]
        try:
            outcomes[index] = outcomes[index].after_pruning(release.prune(job))
        except HloflowError as error:
            outcomes[index] = entries[index].failure(error)
    return outcomes


def _side_by_side(workers: Workers, entries: list[BatchJob]) -> dict[str, Outcome]:
    """Threads only wait here. Dask starts a task once a worker has the memory for it."""
    progress.report("jobs", total=len(entries), unit="jobs")
    progress.report("jobs")
    with ThreadPoolExecutor(workers.jobs_at_once()) as pool:
        try:
            started = [pool.submit(copy_context().run, _in_turn, each) for each in queues(entries)]
            return {outcome.dest: outcome for queue in started for outcome in queue.result()}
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


def _in_turn(entries: list[BatchJob]) -> list[Outcome]:
    return list(map(_run, entries))


def _run(entry: BatchJob) -> Outcome:
    start = time.monotonic()
    try:
        with progress.listening(lambda _: None):  # Many jobs' steps would be one jumble.
            summary = _child_run(convert, entry.source, entry.dest, entry.converting)
            exported = [_child_run(export, entry.dest, e.dest, e.options) for e in entry.exports]
    except Exception as error:
        return entry.failed_attempt(error, round(time.monotonic() - start, 2))
    finally:
        progress.report("jobs", 1)
    seconds = round(time.monotonic() - start, 2)
    if entry.exports:  # It may have been one of them that failed last time.
        forget_failure(entry.dest)
    news = [f"exported to {each.format}" for each in exported if not each.up_to_date]
    if summary.up_to_date and not news:
        return entry.outcome("skipped", "up to date", seconds=seconds)
    detail = ", ".join([f"validation {summary.validation.status}", *news])
    return entry.outcome("converted", detail, seconds=seconds, exports=tuple(exported))
