"""What happened to each job of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.export import ExportSummary
from hloflow.spec.signature import Record


class Outcome(Record):
    source: str
    dest: str
    status: Literal["converted", "skipped", "waiting", "failed"]
    detail: str = ""
    """Why it waits, or its error."""
    seconds: float = 0.0
    exit_code: int = 0
    """What `convert` would have ended with."""
    occupied: bool = False
    """It failed because DEST holds something else."""
    exports: tuple[ExportSummary, ...] = ()


class SomeFailedError(HloflowError):
    exit_code = 5


def require_success(outcomes: Sequence[Outcome]) -> None:
    """Raise, with every outcome among the details, if any job failed."""
    if failed := [outcome for outcome in outcomes if outcome.status == "failed"]:
        # A taken DEST is bad usage in a batch too, and no rerun mends it.
        kind = InputError if all(outcome.occupied for outcome in failed) else SomeFailedError
        raise kind(
            f"{len(failed)} of {len(outcomes)} jobs failed",
            *(f"{each.source}: {each.detail}".replace("\n", "\n  ") for each in failed),
            jobs=[outcome.model_dump(mode="json") for outcome in outcomes],
        )
