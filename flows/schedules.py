"""A job file's jobs, once its schedules have passed Prefect's own reading of cron."""

from __future__ import annotations

import zoneinfo

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.job_file import JobFile
from hloflow.spec.options import Options
from hloflow.tasks.batch.jobs import BatchJob, expand, folder_of, read_job_file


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
    return job_file, expand(job_file, folder_of(path))
