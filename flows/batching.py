"""Many jobs on one cluster. Each that has work to do is a run of `convert`."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import httpx
from prefect import Flow
from prefect.exceptions import CancelledRun

from hloflow.flows import artifacts, release
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.step import StoppedError
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.conversion import convert
from hloflow.flows.declaration import Location, flow
from hloflow.flows.exporting import export
from hloflow.flows.results import Result, concluded, unfinished
from hloflow.flows.schedules import read_jobs
from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.options import Options
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations import markdown
from hloflow.tasks.operations.batch.agenda import is_due, queues, releases, settle
from hloflow.tasks.operations.batch.jobs import BatchJob
from hloflow.tasks.operations.batch.outcomes import Outcome, require_success, tally
from hloflow.tasks.operations.series.promotion import promote_jobs
from hloflow.tasks.steps.dest.attempts import forget_failure

T = TypeVar("T")

_ATTEMPTS = 3


@flow("batch", "jobs")
def batch(jobs: Location, overrides: Options = Options()) -> list[Outcome]:  # noqa: B008
    """Run the jobs of a job file, but for those that are up to date or still being written.

    Args:
        jobs: A job file's path or URL.
        overrides: Options that win over the file's, where they differ from their defaults.
    """
    known: dict[str, Outcome] = {}

    def failed(error: BaseException) -> Result:
        ended = [f"jobs that had ended: {tally(list(known.values()))}"] if known else []
        if isinstance(error, HloflowError) and "jobs" in error.details:
            ended = [tally([Outcome(**each) for each in error.details["jobs"]])]
        return Result(unfinished(error, *ended))

    return concluded(
        batch,
        lambda: _batch(jobs, overrides, known),
        lambda outcomes: Result(f"Done: {tally(outcomes)}"),
        failed,
    )


def _batch(jobs: str, overrides: Options, known: dict[str, Outcome]) -> list[Outcome]:
    """Each job's outcome is added to `known`, by its dest, as soon as there is one."""
    job_file, entries = read_jobs(jobs, overrides)
    settled = list(map(settle, entries))
    outcomes = list(filter(None, settled))
    known.update((each.dest, each) for each in outcomes)
    if len(outcomes) < len(entries) or is_due(entries, outcomes):
        with artifacts.progress_bars(), connect(job_file.cluster) as workers:
            outcomes = _batch_on(workers, entries, settled, known)
    artifacts.artifact("jobs", jobs, markdown.of_batch, outcomes)
    require_success(outcomes)
    return outcomes


def _batch_on(
    workers: Workers,
    entries: list[BatchJob],
    settled: list[Outcome | None],
    known: dict[str, Outcome],
) -> list[Outcome]:
    """Names move after all the conversions, so each bundle is compared with the one before it."""
    if pending := [entry for entry, old in zip(entries, settled, strict=True) if not old]:
        _side_by_side(workers, pending, known)
    outcomes = [old or known[entry.dest] for entry, old in zip(entries, settled, strict=True)]
    places = {entry.dest: index for index, entry in enumerate(entries) if not entry.unmatched}
    jobs = releases(entries, outcomes)
    good = {dest: entries[places[dest]].options for job in jobs for dest in job.dests}
    for dest, decided in promote_jobs(good, release.measurer(workers)).items():
        entry, outcome = entries[places[dest]], outcomes[places[dest]]
        if isinstance(decided, HloflowError):
            outcomes[places[dest]] = entry.failure(decided, outcome.seconds)
        else:
            artifacts.promotions(decided, fresh=outcome.status == "converted")
            known[dest] = outcomes[places[dest]] = outcome.after_promoting(decided)
    for job in jobs:
        index = places[job.dests[-1]]
        try:
            outcomes[index] = outcomes[index].after_pruning(release.prune(job))
        except HloflowError as error:
            outcomes[index] = entries[index].failure(error)
    return outcomes


def _side_by_side(workers: Workers, entries: list[BatchJob], known: dict[str, Outcome]) -> None:
    """Threads only wait here. Dask starts a task once a worker has the memory for it."""

    def in_turn(queue: list[BatchJob]) -> None:
        for entry in queue:
            if not workers.halted.is_set():
                known[entry.dest] = _run(entry)

    progress.report("jobs", total=len(entries), unit="jobs")
    progress.report("jobs")
    with ThreadPoolExecutor(workers.jobs_at_once()) as pool:
        try:
            started = [pool.submit(copy_context().run, in_turn, each) for each in queues(entries)]
            for queue in started:
                queue.result()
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
        # The progress of many jobs at once would be unreadable.
        with progress.listening(lambda _: None):
            summary = _child_run(convert, entry.source, entry.dest, entry.converting)
            exported = [_child_run(export, entry.dest, e.dest, e.options) for e in entry.exports]
    except (StoppedError, CancelledRun):  # The batch was stopped, so the job hasn't failed.
        raise StoppedError from None
    except Exception as error:
        return entry.failed_attempt(error, round(time.monotonic() - start, 2))
    finally:
        progress.report("jobs", 1)
    seconds = round(time.monotonic() - start, 2)
    if entry.exports:  # An export may be what failed last time.
        forget_failure(entry.dest)
    news = [f"exported to {each.format}" for each in exported if not each.up_to_date]
    if summary.up_to_date and not news:
        return entry.outcome("skipped", "up to date", seconds=seconds)
    detail = ", ".join([f"validation {summary.validation.status}", *news])
    return entry.outcome("converted", detail, seconds=seconds, exports=tuple(exported))
