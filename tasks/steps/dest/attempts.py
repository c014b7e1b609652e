"""The record of the last failed attempt at a DEST, which `hloflow list` shows."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime

from hloflow.spec.errors import HloflowError
from hloflow.spec.options import Options
from hloflow.spec.series import Attempt
from hloflow.storage.bundle.ledger import failure_folder, split
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned
from hloflow.tasks.base.locate.training import step_of
from hloflow.tasks.steps.dest.guards import remove_if_empty


def record_failure(source: str, options: Options, dest: str, error: str) -> None:
    """An error in writing the record is never raised, since it would hide the job's own."""
    with suppress(HloflowError):
        attempt = Attempt(
            source=source,
            step=step_of(source, options, dest),
            finished=datetime.now(UTC),
            labels=options.labels,
            error=error,
        )
        files.write_bytes(f"{failure_folder(dest)}.json", attempt.model_dump_json().encode())


def forget_failure(dest: str) -> None:
    """Its record goes last, so that nothing is left which no list shows."""
    attempts, name = split(folder := failure_folder(dest))
    with suppress(HloflowError):
        if files.stat(f"{folder}.json") or files.list_files(folder):
            Owned.private(folder).clear()
            Owned.private(attempts).remove(f"{name}.json")
            remove_if_empty(attempts, split(attempts)[0])
