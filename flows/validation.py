"""Validating published bundles again, on the cluster."""

from __future__ import annotations

import functools
from typing import Any

from hloflow.flows import artifacts, steps
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.step import Step
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.declaration import Location, begin_run, flow
from hloflow.runtime.targets.target import CPU, find_target
from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks import markdown
from hloflow.tasks.job import locate
from hloflow.tasks.quality.against import validate_against
from hloflow.tasks.validate.published import find_bundles


@flow("validate", "bundle")
def validate(
    bundle: Location,
    against: Location = "",
    target: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    scheduler: str | None = None,
    no_executables: bool = False,
    eval_text: Location = "",
    max_kl: float | None = None,
) -> list[Report]:
    """Check published bundles' files and numbers. It never changes them.

    Args:
        bundle: A bundle's folder or URL, or a glob that matches several.
        against: A source to take fresh reference values from. By default, the stored ones.
        target: The device to run on. Any but cpu needs a worker that has one.
        rtol: Replace the tolerance rule with this relative one.
        atol: Replace the tolerance rule with this absolute one.
        scheduler: Run on this Dask scheduler and not on a local cluster.
        no_executables: Compile from the portable programs, and run none of the stored machine code.
        eval_text: Also compare the bundle's predictions of this text with those of `against`.
        max_kl: Fail if their mean KL divergence is above this. By default, the bundle's own limit.
    """
    begin_run()
    if (eval_text or max_kl is not None) and not against:
        raise InputError("eval_text and max_kl need against", "Give the bundle's source there.")
    urls, target = find_bundles(bundle), find_target(target).name
    given = Options(rtol=rtol, atol=atol, eval_text=eval_text or None, max_kl=max_kl)
    source = files.absolute(against) if against else None
    if against and not against.endswith(".py"):  # Each bundle knows its factory in such a file.
        source, given = locate(against, given)
    options = Options(
        target=[target], require_device=True, scheduler=scheduler, workers=None if source else 1
    )
    reports, failures = [], []
    with artifacts.progress_bars(), connect(options) as workers:
        workers.require_reach([*urls, *filter(None, [source])], None)
        workers.find_devices(options, 1)
        for url in urls:
            try:
                with artifacts.failed_validation(url, source):
                    reports.append(
                        _validate(workers, url, source, target, given, not no_executables)
                    )
                artifacts.artifact("validation", url, markdown.of_report, reports[-1])
            except HloflowError as failure:  # One bad bundle mustn't hide the state of the rest.
                failures.append(failure)
        if failures:
            raise failures[0]
    return reports


def _validate(
    workers: Workers, url: str, source: str | None, target: str, given: Options, executables: bool
) -> Report:
    if not source:
        return workers.run(steps.validate_published, url, target, given, executables)
    # To name a target is to insist that its stored executables suit the worker.
    named, bundle = None if target == CPU.name else target, Bundle.open(url)
    known: dict[object, Step[..., Any]] = {
        s.function: s for s in (steps.read_source, steps.evaluate)
    }

    def run(function: object, *arguments: object) -> Any:
        return workers.run(known[function], *arguments)

    with workers.stopping_on_failure():
        crew = functools.partial(steps.crew, workers)
        report = validate_against(bundle, source, given, named, executables, run, crew)
    if report.quality:
        artifacts.artifact("quality", url, markdown.of_quality, report.quality)
    return report
