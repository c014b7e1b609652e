"""What a run of a batch has to do: which jobs need work, in what order, and what follows them."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from hloflow.spec.errors import HloflowError
from hloflow.spec.options import ZEROS
from hloflow.storage.bundle.reader import is_bundle
from hloflow.storage.fs import files, globs
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate.training import step_of
from hloflow.tasks.operations.batch.admission import require_usable, seconds_to_settle
from hloflow.tasks.operations.batch.jobs import BatchJob
from hloflow.tasks.operations.batch.outcomes import Outcome
from hloflow.tasks.operations.batch.readiness import (
    GRACE_SECONDS,
    ends_in_zeros,
    lagging,
    unfinished,
)
from hloflow.tasks.operations.export.exporter import is_exported
from hloflow.tasks.operations.series.pruning import finish_pruning, was_pruned
from hloflow.tasks.operations.series.release import Release
from hloflow.tasks.steps.dest.attempts import forget_failure
from hloflow.tasks.steps.publish.freshness import done_by_fingerprint


def settle(entry: BatchJob) -> Outcome | None:
    """The outcome of a job that needs no cluster: it is up to date, must wait, or is refused."""
    try:
        if entry.unmatched:
            return entry.outcome("waiting", globs.why_unmatched(*entry.unmatched))
        weights = entry.options.checkpoint
        # A folder that is named outright and holds no model is a mistake, and isn't waited for.
        cause = unfinished(entry.source, needs_weights=not weights, needs_config=entry.from_glob)
        if cause := cause or (weights and unfinished(weights, needs_config=False)):
            return entry.outcome("waiting", cause)
        job, dest = Job.prepare(entry.source, entry.options), files.destination(entry.dest)
        if was_pruned(dest, job.source, lambda: job.modified(dest)):
            return entry.outcome("skipped", "it was pruned")
        finish_pruning(dest)
        done = done_by_fingerprint(job, dest, quick=True)
        if done and all(is_exported(entry.dest, e.dest, e.options) for e in entry.exports):
            forget_failure(dest)
            return entry.outcome("skipped", "up to date")
        if not done and (cause := _unsettled(entry, job, dest)):
            return entry.outcome("waiting", cause)
        require_usable(job, dest)
    except HloflowError as error:
        return entry.failed_attempt(error)
    return None


def _unsettled(entry: BatchJob, job: Job, dest: str) -> str | None:
    if wait := seconds_to_settle(job, dest):
        return f"it must stay as it is for {math.ceil(wait)} s more"
    read = job.files_read(dest) if ZEROS not in job.options.allow else {}
    roles = ("checkpoint", "base", *([] if is_bundle(job.source) else ["source"]))
    if cause := ends_in_zeros(file for name, file in read.items() if name.startswith(roles)):
        return cause
    if entry.before and abs(time.time() - job.modified(dest)) < GRACE_SECONDS:
        return lagging(entry.source, entry.before)
    return None


def queues(entries: Sequence[BatchJob]) -> list[list[BatchJob]]:
    """The jobs of one queue run in turn, and queues side by side.

    Bundles with no step may be ranked by when they were published. So where a name is to point to
    the newest, they are converted in the order in which their sources were saved.
    """
    alone, in_turn = [], defaultdict(list)
    for entry in entries:
        saved = None
        with suppress(HloflowError):  # Its conversion will report the error.
            ranked = entry.from_glob and entry.options.promote
            if ranked and step_of(entry.source, entry.options, entry.dest) is None:
                saved = Job.prepare(entry.source, entry.options).modified(entry.dest)
        if saved is None:
            alone.append([entry])
        else:
            in_turn[entry.where].append((saved, entry))
    ordered = (sorted(pairs, key=lambda pair: pair[0]) for pairs in in_turn.values())
    return [*([entry for _, entry in pairs] for pairs in ordered), *alone]


def releases(entries: Sequence[BatchJob], outcomes: Sequence[Outcome]) -> list[Release]:
    """For each `[[job]]` that promotes or prunes, its bundles that are in order."""
    tables, every = defaultdict(list), {dest for entry in entries for dest in entry.dests}
    for entry, outcome in zip(entries, outcomes, strict=True):
        tables[entry.where].append((entry, outcome))
    found = []
    for pairs in tables.values():
        good = [entry for entry, outcome in pairs if outcome.status in ("converted", "skipped")]
        if good and (good[0].options.promote or good[0].options.keep):
            others = every - {entry.dest for entry, _ in pairs}
            found.append(Release([entry.dest for entry in good], good[0].options, others))
    return found


def is_due(entries: Sequence[BatchJob], outcomes: Sequence[Outcome]) -> bool:
    """Whether a name is to be moved or a bundle pruned, though nothing is to be converted."""
    try:
        return any(each.is_due() for each in releases(entries, outcomes))
    # Running it then fails only this job, where raising here would stop them all.
    except HloflowError:
        return True
