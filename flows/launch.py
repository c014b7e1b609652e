"""Running a flow from the command line, with a server and a cluster that start side by side."""

from __future__ import annotations

import atexit
import gc
import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hloflow.flows.schedules import read_jobs
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.spec.series import Promotion
from hloflow.storage.fs import files
from hloflow.tasks.base.process import progress
from hloflow.tasks.base.process.child import VERBOSE_VARIABLE
from hloflow.tasks.base.process.memory import sized_for, uncollected
from hloflow.tasks.operations.batch.admission import admit
from hloflow.tasks.operations.batch.agenda import is_due, settle
from hloflow.tasks.operations.batch.outcomes import Outcome, require_success
from hloflow.tasks.operations.series.release import is_finished, standing


def run_convert(source: str, dest: str, options: Options) -> Summary:
    # What the flow would refuse or skip at once isn't worth starting a server for.
    job, dest, done = admit(source, dest, options)
    if done and is_finished(job, done):
        return standing(done, job.options)
    options = sized_for(job.source, job.options)
    with _services(options):
        from hloflow.flows.conversion import convert

        return convert(job.source, dest, options)


def run_batch(jobs: str, overrides: Options) -> list[Outcome]:
    _quieten_prefect()
    job_file, entries = read_jobs(jobs, overrides)
    outcomes = list(filter(None, itertools.takewhile(bool, map(settle, entries))))
    if len(outcomes) < len(entries) or is_due(entries, outcomes):
        with _services(job_file.cluster):
            from hloflow.flows.batching import batch

            return batch(files.absolute(jobs), overrides)
    require_success(outcomes)
    return outcomes


def announce(promotion: Promotion) -> None:
    """Report a manual promotion to the Prefect server, if one is configured."""
    _quieten_prefect()
    from hloflow.flows.server import configured_server

    if configured_server():
        from hloflow.flows import artifacts

        artifacts.promotions([promotion], fresh=True)


def _quieten_prefect() -> None:
    """It reads these as it is imported."""
    if not os.environ.get(VERBOSE_VARIABLE):
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        os.environ["PREFECT_LOGGING_INTERNAL_LEVEL"] = "CRITICAL"


@contextmanager
def _services(options: Options) -> Iterator[None]:
    _quieten_prefect()
    from hloflow.flows.server import prefect_server

    # Otherwise Python's exit would scan all the objects that Prefect imported.
    atexit.register(gc.freeze)
    with ExitStack() as running:
        with progress.aside("start", "Prefect and Dask"), uncollected():
            server = running.enter_context(prefect_server(local=options.local_cluster))
            from hloflow.flows.cluster.start import scheduler

            if not os.environ.get(VERBOSE_VARIABLE):
                for name in ("distributed", "distributed.client"):  # Each has a level of its own.
                    logging.getLogger(name).setLevel(logging.CRITICAL)
            running.enter_context(scheduler(options, dashboard=server.process is None))
            import hloflow.flows.conversion  # noqa: F401  (slow, so done while the server starts)

        with progress.aside("start", "waiting for the Prefect server"):
            server.wait()
        yield
