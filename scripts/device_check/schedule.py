"""The order of the check: bundles are made side by side, and each is checked once it is there."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import sleep

from processes import (
    HIDDEN,
    POLL_SECONDS,
    SHARED,
    Process,
    Processes,
    Result,
    paused,
)

_CORES_A_CONVERSION, _CORES_A_VALIDATION = 2, 4


def check(
    processes: Processes,
    target: str,
    kinds: dict[str, Result],
    report: Callable[[str, Result, bool], None],
) -> None:
    """`kinds` come in order of importance, as `steps.describe` gives them.

    `report` gets a kind's name, what has just been found, and whether that is all. While a step is
    timed, no other uses the device and the conversions are paused.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    makers = _start_making(processes, target, kinds, max(cores // _CORES_A_CONVERSION, 1))
    # Only one process can open a TPU.
    at_once = 1 if target.startswith("tpu") else max(cores // _CORES_A_VALIDATION, 1)
    left = {name: [*kind["untimed"], *kind["timed"]] for name, kind in kinds.items()}
    unmade, running = dict(makers), dict[str, Process]()

    def record(name: str, found: Result) -> None:
        if done := "error" in found or not left[name]:
            del left[name]
        report(name, found, done)

    while left:
        for name, maker in list(unmade.items()):
            ended = maker.has_ended()
            if found := maker.answer().get(name) or (ended and _failure(maker)):
                del unmade[name]
                record(name, found)
        for name in [name for name, process in running.items() if process.has_ended()]:
            record(name, running.pop(name).result())
        name = next((name for name in left if name not in unmade and name not in running), "")
        timed = bool(name) and left[name][0] in kinds[name]["timed"]
        if timed and not running:
            with paused(makers.values()):
                record(name, processes.start(left[name].pop(0), target, name).result())
        elif name and not timed and len(running) < at_once:
            running[name] = processes.start(left[name].pop(0), target, name, **SHARED)
        else:
            sleep(POLL_SECONDS)


def _start_making(
    processes: Processes, target: str, kinds: dict[str, Result], count: int
) -> dict[str, Process]:
    """A large kind has a process to itself. Small ones share some, to import PyTorch less often."""
    small = [name for name, kind in kinds.items() if not kind["large"]]
    shares = [[name] for name in kinds if name not in small]
    shares += filter(None, (small[first::count] for first in range(count)))
    variables = {**HIDDEN, "HLOFLOW_CACHE_DIR": str(processes.folder / "cache")}
    started = [processes.start("make", target, *share, **variables) for share in shares]
    return {name: maker for share, maker in zip(shares, started, strict=True) for name in share}


def _failure(maker: Process) -> Result:
    found = maker.result()
    return {"error": found["error"], "log": found["log"]}
