"""After converting: promote if the baseline allows it, tell Prefect, and prune."""

from __future__ import annotations

import functools

from hloflow.flows import artifacts, steps
from hloflow.flows.cluster.workers import Workers
from hloflow.spec.errors import StorageError, some
from hloflow.spec.manifest import Quality
from hloflow.spec.report import Summary
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.text.documents import lacks_quality, read_eval_text
from hloflow.tasks.operations.series.baseline import MeasureQuality
from hloflow.tasks.operations.series.promotion import promote_job
from hloflow.tasks.operations.series.release import Release, of_conversion, promoted


def measurer(workers: Workers) -> MeasureQuality:
    @functools.cache
    def measure(url: str, text: str, window: int | None = None) -> Quality:
        """A bundle that has no figures for this very text is run on it, and isn't changed."""
        bundle, read = Bundle.open(url), read_eval_text(text)
        known = bundle.manifest.quality
        if known and known.text == read.digest and window in (None, known.window):
            return known
        return workers.run(steps.evaluate, bundle, read, window)

    return measure


def prune(release: Release) -> list[str]:
    prunings = list(release.prunings())
    if failed := [fate for each in prunings for fate in each.failed]:
        raise StorageError(
            f"couldn't prune {some(fate.dest for fate in failed)}: {failed[0].reason}",
            "The job's own bundles are published. Its next run prunes again.",
        )
    return [fate.dest for each in prunings for fate in each.removed if fate.verdict != "failed"]


def release(workers: Workers, summary: Summary, job: Job) -> Summary:
    """For one conversion."""
    measure, text = measurer(workers), job.options.eval_text
    if text and lacks_quality(summary.quality, job.options):
        warning = "the perplexity isn't stored in the bundle; pass --overwrite for that."
        summary = summary.replace(
            quality=measure(summary.dest, text), warnings=(*summary.warnings, warning)
        )
    promotions = promote_job(summary.dest, job.options, measure)
    artifacts.promotions(promotions, fresh=not summary.up_to_date)
    pruned = prune(of_conversion(job, summary.dest))
    return promoted(summary.replace(pruned=tuple(pruned)), promotions)
