"""A job file's schedules, judged by Prefect's own reading of cron."""

from __future__ import annotations

import zoneinfo

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.job_file import JobFile


def require_valid_schedules(job_file: JobFile) -> None:
    """`batch` asks too, since it is how a file is tried before it is served."""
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
