"""Validating published bundles again, on the cluster."""

from __future__ import annotations

from hloflow.flows import artifacts, steps
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.watch import ClusterError
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.declaration import Location, flow
from hloflow.flows.results import Result, concluded, unfinished
from hloflow.flows.schedules import Signers
from hloflow.runtime.targets.target import CPU, find_target
from hloflow.spec.errors import HloflowError, InputError, IntegrityError, first_line, some
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.signature import PublicKey
from hloflow.storage.fs import files
from hloflow.tasks.base.job import locate
from hloflow.tasks.operations import markdown
from hloflow.tasks.operations.audit.against import validate_against
from hloflow.tasks.steps.validate.published import find_bundles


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
    key: Location = "",
    signed_by_jobs: Location = "",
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
        key: Refuse a bundle, before running any of it, unless this public key signed all of it.
        signed_by_jobs: A job file. In place of `key`, require the signature that its jobs give.
    """
    found: dict[str, Report | HloflowError | None] = {}

    def work() -> list[Report]:
        if (eval_text or max_kl is not None) and not against:
            raise InputError("eval_text and max_kl need against", "Give the bundle's source there.")
        signers = Signers([PublicKey.read(key)] if key else [])
        if signed_by_jobs and not key:
            signers = Signers.of_jobs(signed_by_jobs)
        found.update(dict.fromkeys(urls := find_bundles(bundle)))
        device = find_target(target).name
        given = Options(rtol=rtol, atol=atol, eval_text=eval_text or None, max_kl=max_kl)
        source = files.absolute(against) if against else None
        if against and not against.endswith(".py"):  # Each bundle knows its factory in such a file.
            source, given = locate(against, given)
        options = Options(
            target=[device], require_device=True, scheduler=scheduler, workers=None if source else 1
        )
        with artifacts.progress_bars(), connect(options) as workers:
            workers.require_reach([*urls, *filter(None, [source])], None)
            workers.find_devices(options, 1)
            for url in urls:
                try:
                    with artifacts.failed_validation(url, source):
                        opened = Bundle.open(url)
                        run_stored = _is_trusted(workers, opened, signers) and not no_executables
                        found[url] = _validate(workers, opened, source, device, given, run_stored)
                    artifacts.artifact("validation", url, markdown.of_report, found[url])
                except ClusterError:
                    raise
                except HloflowError as failure:  # One bad bundle mustn't hide the rest's state.
                    found[url] = failure
            if failures := [each for each in found.values() if isinstance(each, HloflowError)]:
                raise failures[0]
        return [each for each in found.values() if isinstance(each, Report)]

    return concluded(validate, work, lambda _: _result(found), lambda e: _result(found, e))


def _result(
    found: dict[str, Report | HloflowError | None], error: BaseException | None = None
) -> Result:
    """A bundle with neither a report nor an error wasn't reached."""
    bad = {url: first_line(each) for url, each in found.items() if isinstance(each, HloflowError)}
    good = [url for url, each in found.items() if isinstance(each, Report)]
    said = [f"{len(bad)} of {len(found)} bundles didn't pass: {some(bad)}"] if bad else []
    said += [f"{len(good)} of {len(found)} bundles passed validation"] if found else []
    rest = {url: "passed" if url in good else "not checked" for url in found if url not in bad}
    detail = "\n".join(f"- {markdown.text(f'{url}: {s}')}" for url, s in (bad | rest).items())
    if error is None or error in found.values():
        return Result(f"{'Failed' if bad else 'Passed'}: {'; '.join(said)}", detail=detail)
    return Result(unfinished(error, *said), detail=detail)


def _is_trusted(workers: Workers, bundle: Bundle, signers: Signers) -> bool:
    """Whether its stored machine code may run. It raises if a required signature is missing."""
    try:
        if signers.keys:
            workers.run(steps.check_signature, bundle, signers.keys)
    except IntegrityError:
        if not signers.exempts(bundle.root):
            raise
        return False
    return True


def _validate(
    workers: Workers,
    bundle: Bundle,
    source: str | None,
    target: str,
    given: Options,
    executables: bool,
) -> Report:
    if not source:
        return workers.run(steps.validate_published, bundle, target, given, executables)
    # If a target is named, its stored executables must suit the worker.
    named = None if target == CPU.name else target
    with workers.stopping_on_failure():
        report = validate_against(
            bundle,
            source,
            given,
            named,
            executables,
            read=lambda *arguments: workers.run(steps.read_source, *arguments),
            evaluate=lambda *arguments: workers.run(steps.evaluate, *arguments),
            executor=steps.OnWorkers(workers),
        )
    if report.quality:
        artifacts.artifact("quality", bundle.root, markdown.of_quality, report.quality)
    return report
