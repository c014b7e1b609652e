"""What follows a job's conversions: their names move, oldest step first, and then they prune."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from hloflow.spec.errors import StorageError, ValidationError
from hloflow.spec.manifest import Quality
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.spec.series import Promotion
from hloflow.storage.bundle import ledger
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.text.documents import lacks_quality
from hloflow.tasks.operations.series import promotion
from hloflow.tasks.operations.series.baseline import baseline_url
from hloflow.tasks.operations.series.listing import entries_in
from hloflow.tasks.operations.series.pruning import Pruning, prune


@dataclass(frozen=True)
class Release:
    """The bundles that one job stands for: a single DEST, or all that a glob has matched."""

    dests: Sequence[str]
    options: Options
    others: Collection[str] = ()
    """The dests of other jobs, which this one neither counts nor deletes."""
    fresh: Collection[str] = ()
    """Those that a command has just named, and that so stay."""

    def prunings(self, *, dry_run: bool = False) -> Iterator[Pruning]:
        folders = dict.fromkeys(ledger.split(dest)[0] for dest in self.dests)
        for folder in folders if self.options.keep else ():
            there = [e for e in entries_in(folder, deep=False) if e.dest not in self.others]
            series = {entry.series for entry in there if entry.dest in self.dests}
            own = (entry for entry in there if entry.series in series)
            spared = dict.fromkeys(self.fresh, "the job has just made or read it")
            if self.options.baseline:
                spared[baseline_url(folder, self.options)] = "it is the baseline"
            yield prune(own, self.options.keep or 1, dry_run=dry_run, spared=spared)

    def is_due(self) -> bool:
        """Whether anything is left to do, though every bundle is up to date."""
        return any(promotion.is_due(dest, self.options) for dest in self.dests) or any(
            each.removed for each in self.prunings(dry_run=True)
        )


def of_conversion(job: Job, dest: str) -> Release:
    return Release([dest], job.options, fresh=[dest, job.source])


def is_finished(job: Job, done: Summary) -> bool:
    """Whether nothing is left to do for a bundle that is up to date."""
    return (
        not lacks_quality(done.quality, job.options) and not of_conversion(job, done.dest).is_due()
    )


def standing(summary: Summary, options: Options) -> Summary:
    """The summary with each name's status, for a bundle on which nothing is left to decide."""

    def unmeasured(url: str, text: str, window: int | None = None) -> Quality:
        raise StorageError(f"the names beside {url} have just changed", "Run this again.")

    return promoted(summary, promotion.promote_job(summary.dest, options, unmeasured))


def promoted(summary: Summary, promotions: tuple[Promotion, ...]) -> Summary:
    """A conversion whose promotion is refused fails, however often it is run."""
    if refused := [p for p in promotions if p.stalled or p.status in ("refused", "held")]:
        raise ValidationError(
            f"{summary.dest} is published, but {refused[0]}",
            "" if refused[0].stalled else "To use this bundle all the same, run `hloflow promote`.",
            **summary.replace(promotions=promotions).model_dump(mode="json"),
        )
    return summary.replace(promotions=promotions)
