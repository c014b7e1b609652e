"""Whether a worker has room for a plan, and which options would give it enough."""

from __future__ import annotations

import math

from hloflow.spec.errors import DoesNotFitError
from hloflow.spec.options import Options
from hloflow.spec.sizes import GIB, MIB, format_size
from hloflow.tasks.base.process.memory import local_workers, machine_bytes_for, usable_bytes
from hloflow.tasks.steps.plan.projection import Projection

_PROOF = ("reference", "validate")


def memory_refusal(projection: Projection, options: Options) -> DoesNotFitError | None:
    """What `convert` would raise, with the figures that would do."""
    limit = local_workers(options)[1]
    limit = limit if options.local_cluster else options.memory_limit or limit
    try:
        projection.require_memory(limit)
    except DoesNotFitError as error:
        wanted, spelling = _rounded_up(projection.worker_bytes)
        others = {step: n for step, n in projection.task_bytes.items() if step not in _PROOF}
        unproved = projection.replace(task_bytes=others).worker_bytes
        return DoesNotFitError(
            str(error),
            _offer(wanted, f"--memory-limit {spelling}", options),
            f"With --no-validate a worker needs only {format_size(unproved)}."
            * (unproved <= limit),
            **error.details,
            memory_limit_that_fits=wanted,
        )
    return None


def _rounded_up(size: int) -> tuple[int, str]:
    unit, name = (GIB, "GiB") if size > 10 * GIB else (MIB, "MiB")
    number = math.ceil(size / unit)
    return number * unit, f"{number}{name}"


def _offer(wanted: int, flag: str, options: Options) -> str:
    if not options.local_cluster:
        return f"It would fit with {flag}, on workers that have as much."
    if not (workers := usable_bytes() // wanted):
        machine = format_size(machine_bytes_for(wanted))
        return f"It would fit with {flag} on a machine with {machine}, which this one lacks."
    fewer = f" --workers {workers}" * ((options.workers or 0) > workers)
    return f"It would fit with {flag}{fewer}."
