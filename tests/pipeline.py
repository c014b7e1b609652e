"""The `convert` flow's own steps and order, run in this process with no server or cluster."""

import functools
from contextlib import nullcontext
from pathlib import Path

from hloflow.spec.options import Options
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.reference.references import reference_for
from hloflow.tasks.steps.publish.freshness import done_by_fingerprint


class InThisProcess:
    """Stands in for the workers. `tamper` may change the model that is read, as a bug would."""

    memory_limit = 1 << 60
    local = True

    def __init__(self, tamper):
        self._tamper = tamper

    def run(self, step, *arguments):
        result = step.function(*arguments)
        return self._tamper(result) if step.name == "read" else result

    def submit(self, step, *arguments):
        return self.submit_after((), step, *arguments)

    def submit_after(self, needs, step, *arguments):
        return functools.cache(lambda: self.run(step, *arguments, *[need() for need in needs]))

    def share(self, value, on_source):
        return lambda: value

    def results(self, started):
        return [each() for each in started]

    def stopping_on_failure(self):
        return nullcontext()

    def find_devices(self, options, needed):
        return []


def job_for(source, **options):
    plain = {k: str(v) if isinstance(v, Path) else v for k, v in options.items()}
    return Job.prepare(str(source), Options(**plain))


def plan_for(source, **options):
    from hloflow.flows import steps

    job = job_for(source, **options)
    return steps.plan.function(steps.read.function(job, weightless=True), job)


def convert_directly(source, dest, *, tamper=lambda model: model, **options):
    from prefect import settings

    from hloflow.flows.conversion import convert_on

    job, dest = job_for(source, **options), files.destination(str(dest))
    unwatched = settings.temporary_settings({settings.PREFECT_LOGGING_TO_API_ENABLED: False})
    with unwatched, progress.timed() as timeline:
        workers = InThisProcess(tamper)
        return done_by_fingerprint(job, dest) or convert_on(workers, job, dest, timeline)


def oracle_of(model):
    return reference_for(model).start()


def tree(folder, *parts):
    """The bytes of every file below some of a folder's parts, or all of it."""
    paths = (p for part in parts or ["."] for p in (Path(folder) / part).rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.is_file()}


def reseal(bundle, **changes):
    """Change a manifest as its maker could have, so that its digest holds."""
    manifest = bundle.manifest.model_copy(update=changes)
    Path(bundle.root, "manifest.json").write_bytes(manifest.encode())
