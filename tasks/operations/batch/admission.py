"""What is decided about one conversion before any service is started for it."""

from __future__ import annotations

import time

from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.storage.bundle.signature import signer
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.process import progress
from hloflow.tasks.base.text.documents import CALIBRATION, read_eval_text, require_separate
from hloflow.tasks.operations.series.promotion import require_promotable
from hloflow.tasks.operations.series.pruning import finish_pruning
from hloflow.tasks.steps.publish.freshness import done_by_fingerprint


def require_readable(job: Job) -> None:
    """Refuse now a text or a key that the job would otherwise read only at its end."""
    if job.options.quantize:
        evaluation = read_eval_text(job.options.eval_text)
        require_separate(read_eval_text(job.options.calibration_text, CALIBRATION), evaluation)
    elif job.options.eval_text:
        read_eval_text(job.options.eval_text)
    if job.options.sign:
        signer(job.options.sign)


def require_usable(job: Job, dest: str) -> None:
    require_readable(job)
    require_promotable(dest, job.options)


def seconds_to_settle(job: Job, dest: str) -> float:
    """How much longer the source must stay unchanged. Files dated in the future are ignored."""
    age = time.time() - job.modified(dest) if job.options.settle else 0
    return max(job.options.settle - age, 0) if age > -job.options.settle else 0


def admit(source: str, dest: str, options: Options) -> tuple[Job, str, Summary | None]:
    """The job once its source has settled, its DEST, and its summary if that is up to date."""
    job, dest = Job.prepare(source, options), files.destination(dest)
    require_usable(job, dest)
    while wait := seconds_to_settle(job, dest):
        with progress.aside("settle", "waiting for the source to stay as it is"):
            time.sleep(wait)
    finish_pruning(dest)
    return job, dest, done_by_fingerprint(job, dest)
