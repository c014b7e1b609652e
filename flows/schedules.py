"""A job file's jobs, once Prefect has accepted its schedules, and the keys that they sign with."""

from __future__ import annotations

import re
import zoneinfo
from collections.abc import Sequence
from dataclasses import dataclass

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.job_file import PLACEHOLDER, JobFile
from hloflow.spec.options import Options
from hloflow.storage.bundle.signature import PublicKey
from hloflow.storage.fs import globs
from hloflow.tasks.operations.batch.jobs import BatchJob, expand, folder_of, read_job_file


def read_jobs(path: str, overrides: Options) -> tuple[JobFile, list[BatchJob]]:
    """`batch` checks the schedules too, since it is how a file is tried before it is served."""
    job_file = read_job_file(path, overrides.model_dump(exclude_defaults=True))
    for schedule in job_file.schedules:
        from prefect.schedules import Cron  # It is slow to import, and most files have no schedule.

        if schedule.timezone not in (known := zoneinfo.available_timezones()):
            raise InputError(
                f"{schedule.where}: there is no timezone {schedule.timezone}",
                did_you_mean(schedule.timezone, known, cutoff=0),
            )
        try:
            Cron(schedule.cron)
        except ValueError:
            raise InputError(
                f"{schedule.where}: cron can't be {schedule.cron}",
                'It is minute, hour, day, month and weekday: "0 2 * * *" is every night at two.',
            ) from None
        if schedule.key:
            try:
                PublicKey.read(globs.resolve(schedule.key, folder_of(path)))
            except InputError as error:
                raise InputError(f"{schedule.where}: {error}") from None
    return job_file, expand(job_file, folder_of(path))


@dataclass(frozen=True)
class Signers:
    """Whose signature a bundle must have. With no keys, it needs none."""

    keys: Sequence[PublicKey] = ()
    unsigned: Sequence[str] = ()
    """Patterns for the dests of jobs that don't sign, in a job file of which others do."""

    @classmethod
    def of_jobs(cls, path: str) -> Signers:
        job_file, entries = read_jobs(path, Options())
        folder, tables = folder_of(path), job_file.jobs
        # A bundle may outlive its source, so the tables count as well as their matches.
        fixed = (t.options.sign for t in tables if not PLACEHOLDER.search(t.options.sign or ""))
        paths = [globs.resolve(key, folder) for key in fixed if key]
        paths += [each.options.sign for each in entries if each.options.sign and not each.unmatched]
        if not paths:
            raise InputError(
                f"no job of {path} has a key to sign with",
                "Give the public key as key. If the file has changed, restart `hloflow serve`.",
            )
        dests = (globs.resolve(table.dest, folder) for table in tables if not table.options.sign)
        patterns = ["[^/]+".join(map(re.escape, PLACEHOLDER.split(d)[::2])) for d in dests]
        return cls([PublicKey.of_private(each) for each in dict.fromkeys(paths)], patterns)

    def exempts(self, url: str) -> bool:
        return any(re.fullmatch(pattern, url) for pattern in self.unsigned)
