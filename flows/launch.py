"""Running a flow from the command line, with a server and a cluster that start side by side."""

from __future__ import annotations

import logging
import os

from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.storage import files
from hloflow.tasks.child import VERBOSE_VARIABLE
from hloflow.tasks.job import Job
from hloflow.tasks.publish.freshness import done_by_fingerprint


def run_convert(source: str, dest: str, options: Options) -> Summary:
    # What the flow would refuse or skip at once isn't worth starting a server for.
    job, dest = Job.prepare(source, options), files.destination(dest)
    if done := done_by_fingerprint(job, dest):
        return done
    if not os.environ.get(VERBOSE_VARIABLE):
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        os.environ["PREFECT_LOGGING_INTERNAL_LEVEL"] = "CRITICAL"
        os.environ["DASK_LOGGING__DISTRIBUTED"] = "critical"
        logging.getLogger("distributed").setLevel(logging.CRITICAL)

    from hloflow.flows.server import prefect_server

    with prefect_server() as server:
        from hloflow.flows.cluster import scheduler

        with scheduler(options):
            from hloflow.flows.conversion import convert

            server.wait()
            return convert(job.source, dest, job.options)
