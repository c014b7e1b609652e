"""Validation on a real GPU or TPU, by a worker that has one."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from hloflow.runtime.targets.target import CPU, Target, find_targets, may_have_accelerator
from hloflow.spec.errors import DoesNotFitError, HloflowError, InputError, ValidationError
from hloflow.spec.manifest import PASSED
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.process import child
from hloflow.tasks.steps.dest.draft import Draft

_PROBE_SECONDS = 120

logger = logging.getLogger("hloflow")


def accelerators(options: Options) -> tuple[Target, ...]:
    """The job's targets that only a device of their own can validate."""
    targets = () if options.no_validate else find_targets(options.target)
    return tuple(target for target in targets if target != CPU)


@functools.cache
def devices_here(target: Target) -> int:
    """How many of the target's devices JAX can use on this machine."""
    if not may_have_accelerator():
        return 0
    try:
        doing = f"looking for {target.name}"
        return child.call(_count, target, doing=doing, timeout=_PROBE_SECONDS, accelerators=True)
    except (HloflowError, child.ChildFailure) as error:
        logger.warning("this worker's devices aren't used: %s", error)
        return 0


def _count(target: Target) -> int:
    from hloflow.runtime import xla

    return len(xla.devices_of(target))


def choose_devices(options: Options, needed: int, offered: Mapping[str, int]) -> dict[str, int]:
    """The targets that some worker has `needed` devices of, and how many that worker has."""
    if options.require_device and options.no_validate:
        raise InputError("--require-device validates, and --no-validate doesn't", "Pass only one.")
    wanted = [target.name for target in accelerators(options)]
    chosen = {name: offered[name] for name in wanted if offered.get(name, 0) >= needed}
    if options.require_device and (lacking := [name for name in wanted if name not in chosen]):
        amount = "a device" if needed == 1 else f"{needed} devices"
        raise DoesNotFitError(
            f"no worker has {amount} of {' or '.join(lacking)} that JAX can use",
            "Add a worker that has, or leave --require-device out to publish it compiled, not run.",
        )
    return chosen


def validate_on_device(target: str, draft: Draft) -> Report:
    """Run the target's stored executables on its device, against the source's values."""
    return against_stored(draft.bundle, target, Options(), any_machine=True)


def against_stored(
    bundle: Bundle, target: str, given: Options, executables: bool = True, any_machine: bool = False
) -> Report:
    """The CPU is what is checked when no target is named, so any worker's will do."""
    doing, elsewhere = f"validating on {target}", target != CPU.name
    asked = bundle, given.rtol, given.atol, target, executables, any_machine or not elsewhere
    return child.call(_check, *asked, doing=doing, accelerators=elsewhere)


def _check(*asked: Any) -> Report:
    from hloflow.runtime.check.chain import validate_stored

    return validate_stored(*asked)


def with_devices(draft: Draft, reports: Sequence[Report], options: Options) -> Draft:
    """One validation that includes what ran on devices. It holds the job to --require-device."""
    assert draft.report
    ran = sorted({path for report in (draft.report, *reports) for path in report.executables_run})
    compared = draft.report.comparisons + tuple(
        each.replace(case=f"{each.case} ({report.target})")
        for report in reports
        for each in report.comparisons
    )
    draft = draft.judged(draft.report.replace(executables_run=tuple(ran), comparisons=compared))
    statuses = draft.bundle.manifest.validation.targets
    if options.require_device and (unrun := [t for t in statuses if statuses[t] != PASSED]):
        raise ValidationError(
            f"the stored executables for {unrun[0]} didn't run on its device",
            "They were built with other versions than that worker has. Install the same on all.",
        )
    return draft
