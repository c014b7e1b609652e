"""The step itself: which weights one task takes, and the record of what they were made from."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hloflow.runtime.targets.target import cpu_facts
from hloflow.spec.dtypes import Array
from hloflow.spec.manifest import Quantised
from hloflow.spec.sizes import GIB
from hloflow.storage.bundle.shards import pack
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.steps.quantise.codes import is_written, original_checksum, write_codes
from hloflow.tasks.steps.quantise.quantising import Calibration, Quantising
from hloflow.tasks.steps.quantise.rounding import ErrorFeedback

_MOST_THREADS = 4
"""Each holds a band of a weight, and more would only wait for Python's lock."""


@dataclass(frozen=True)
class Share:
    """One task's weights. Calibration runs the whole model, so it has them all."""

    quantising: Quantising
    names: Sequence[str]


def shares(quantising: Quantising) -> list[Share]:
    own = {name: quantising.weights[name] for name in quantising.packings}
    progress.report("quantise", total=sum(each.nbytes for each in own.values()), unit="bytes")
    groups = [own] if quantising.calibration else pack(own, GIB)
    return [Share(quantising, list(group)) for group in groups]


def quantise_share(share: Share, confirm_owner: Callable[[], None]) -> Quantised:
    """Choose the codes of some weights, and leave them for streaming and for the reference."""
    confirm_owner()
    if calibration := share.quantising.calibration:
        return child.call(_calibrated, share, calibration, doing="calibrating")
    _plainly(share, share.names)
    return _record(share)


def merge_records(records: Sequence[Quantised]) -> Quantised:
    """The manifest's record, from those of all the shares."""
    progress.report("quantise", finished=True)
    originals = {name: checksum for each in records for name, checksum in each.originals.items()}
    return records[0].replace(originals=originals)


def _calibrated(share: Share, calibration: Calibration) -> Quantised:
    from threadpoolctl import threadpool_limits

    from hloflow.tasks.steps.quantise.calibration import Moments, calibrate

    done: set[str] = set()

    def finish(groups: list[tuple[list[str], Moments]]) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            started = []
            # A weight that is used twice is calibrated with its first input.
            for names, moments in groups:
                fresh = [name for name in dict.fromkeys(names) if name not in done]
                done.update(fresh)
                started.append((fresh, pool.submit(_write_missing, share, fresh, moments)))
            for names, writing in started:
                writing.result()
                _report(share, names)

    if not all(is_written(share.quantising, name) for name in share.names):
        with threadpool_limits(1, "blas"):  # With more, its sums would depend on their number.
            calibrate(share.quantising, finish)
    _plainly(share, [name for name in share.names if name not in done])
    return _record(share).replace(calibration_tokens=len(calibration.tokens), cpu=_cpu())


def _plainly(share: Share, names: Iterable[str]) -> None:
    for name in names:
        _write_missing(share, [name], ())
        _report(share, [name])


def _write_missing(share: Share, names: Iterable[str], moments: Sequence[Array]) -> None:
    waiting = [name for name in names if not is_written(share.quantising, name)]
    feedback = ErrorFeedback.of(moments) if waiting and moments else None
    for name in waiting:
        write_codes(share.quantising, name, feedback)


def _report(share: Share, names: Iterable[str]) -> None:
    progress.report("quantise", sum(share.quantising.weights[name].nbytes for name in names))


def _record(share: Share) -> Quantised:
    return Quantised(originals={n: original_checksum(share.quantising, n) for n in share.names})


def _cpu() -> str:
    facts = cpu_facts()
    numbers = (f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts)
    return ", ".join([facts.get("model name", platform.machine()), *numbers])
