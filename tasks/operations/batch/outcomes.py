"""What happened to each job of a batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from hloflow.spec.errors import HloflowError, InputError, ValidationError, some
from hloflow.spec.export import ExportSummary
from hloflow.spec.series import Promotion
from hloflow.spec.signature import Record


class Outcome(Record):
    source: str
    dest: str
    status: Literal["converted", "skipped", "waiting", "refused", "failed"]
    """`refused` is a bundle that is published, and too much worse or behind its name's step."""
    detail: str = ""
    """Why it waits, or its error."""
    seconds: float = 0.0
    exit_code: int = 0
    """What `convert` would have ended with."""
    occupied: bool = False
    """It failed because DEST holds something else."""
    exports: tuple[ExportSummary, ...] = ()
    promotions: tuple[Promotion, ...] = ()
    pruned: tuple[str, ...] = ()
    """What its `[[job]]` pruned. A glob's last match has that."""

    def after_promoting(self, decided: Sequence[Promotion]) -> Outcome:
        """What an earlier run decided isn't reported again, unless the name is stalled."""
        fresh = self.status == "converted"
        news = [p for p in decided if fresh or p.stalled or p.status in ("promoted", "refused")]
        told = self.replace(
            promotions=tuple(news), detail="; ".join([self.detail, *map(str, news)])
        )
        if any(each.stalled or each.status == "refused" for each in news):
            return told.replace(status="refused", exit_code=ValidationError.exit_code)
        return told

    def after_pruning(self, pruned: Sequence[str]) -> Outcome:
        names = some(dest.rpartition("/")[2] for dest in pruned)
        detail = f"{self.detail}; pruned {names}" if pruned else self.detail
        return self.replace(pruned=tuple(pruned), detail=detail)


def tally(outcomes: Sequence[Outcome]) -> str:
    """How many jobs ended in each way, and where names have moved."""
    counts = Counter(outcome.status for outcome in outcomes)
    made = (each for outcome in outcomes for each in outcome.promotions)
    moved = {(p.bundle.rpartition("/")[0], p.name): p for p in made if p.status == "promoted"}
    total = ", ".join(f"{number} {status}" for status, number in counts.items())
    return "; ".join([total, *(f"{p.name} now points to {p.bundle}" for p in moved.values())])


class SomeFailedError(HloflowError):
    exit_code = 5


def require_success(outcomes: Sequence[Outcome]) -> None:
    """Raise, with every outcome among the details, if any job failed."""
    if failed := [outcome for outcome in outcomes if outcome.exit_code]:
        # An occupied DEST is bad usage in a batch too, and no rerun fixes it.
        kind = InputError if all(outcome.occupied for outcome in failed) else SomeFailedError
        refused = ", or were refused promotion" * any(each.status == "refused" for each in failed)
        raise kind(
            f"{len(failed)} of {len(outcomes)} jobs failed{refused}",
            *(f"{each.source}: {each.detail}".replace("\n", "\n  ") for each in failed),
            jobs=[outcome.model_dump(mode="json") for outcome in outcomes],
        )
