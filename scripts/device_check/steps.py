"""The steps of the device check. Each runs in its own process, in the check's working folder."""

from __future__ import annotations

import json
import logging
import os
import platform
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hloflow.runtime.runner import LoadedBundle

Result = dict[str, Any]

_NEEDED = (
    *("jax", "torch", "transformers", "safetensors"),
    *("blake3", "google_crc32c", "platformdirs", "psutil", "pydantic", "xxhash"),
)
_PROMPT, _ROUNDS = (5, 17, 40, 8), 5


def describe(name: str, users_folder: str, *chosen: str) -> Result:
    """The target, its device and the versions, once it is clear that the check can run."""
    if missing := [module for module in _NEEDED if not find_spec(module)]:
        fix = "Install what is missing, or pass its wheels with --wheels; see docs/gpu-check.md."
        return {"error": f"this Python lacks {', '.join(missing)}\n  {fix}", "explained": True}
    from hloflow.runtime import xla
    from hloflow.runtime.targets.target import CPU, TARGETS, find_target
    from hloflow.runtime.targets.toolkit import versions
    from hloflow.spec.errors import InputError
    from scripts.device_check.kinds import KINDS

    if unknown := [kind for kind in chosen if kind not in KINDS]:
        raise InputError(f"there is no kind {unknown[0]}", f"The kinds are: {', '.join(KINDS)}.")
    os.chdir(users_folder)  # The target may be a file's path.
    wanted = [find_target(name)] if name else [t for t in TARGETS.values() if t != CPU]
    present = [target for target in wanted if xla.devices_of(target)]
    if not present:
        cause, fix = next(filter(None, map(xla.why_absent, wanted)), ("JAX sees none", ""))
        raise InputError(
            f"this machine has no device for {wanted[0].name if name else 'any target'}: {cause}",
            fix or "Run this on a machine with a GPU or TPU, or try it with --target cpu.",
        )
    target = min(present, key=lambda each: xla.unlikeness(each, xla.devices_of(each)[0]))
    target.require_compiler()
    device = xla.devices_of(target)[0]
    return {
        "target": target.name,
        "spelling": target.spelling,
        "kinds": list(dict.fromkeys(chosen or KINDS)),
        "device": {
            "kind": device.device_kind,
            "memory_bytes": xla.memory_limit(device),
            "platform": device.client.platform_version,
        },
        "versions": {"python": platform.python_version(), **versions(), **target.build().versions},
    }


def make(target: str, *kinds: str) -> Result:
    """Convert each kind, with the device hidden."""
    return {kind: _guarded(_make, target, kind) for kind in kinds}


def _make(target: str, name: str) -> Result:
    from scripts.device_check.conversion import convert
    from scripts.device_check.kinds import KINDS

    kind, started = KINDS[name], time.perf_counter()
    source = kind.source(Path(f"{name}-source").resolve())
    summary = convert(source, name, target=target, **kind.options)
    if kind.times_decode:
        whole = {**kind.options, "stages": 1, "target": "none", "no_validate": True}
        convert(source, f"{name}-whole", **whole)
    return {"programs": summary.programs, "convert_seconds": _since(started)}


def validate(target: str, kind: str) -> Result:
    """Load the stored executables on the device, and compare with the source's values."""
    from hloflow.runtime.check.chain import validate_stored
    from hloflow.storage.bundle.reader import Bundle
    from scripts.device_check.kinds import KINDS

    bundle = Bundle.open(kind)
    stored = [each.program for each in bundle.manifest.executables]
    result: Result = {
        "stored": len(stored),
        "compiled_on_device": len(bundle.manifest.compiled_on_device),
        "load_seconds": _time_to_ready(target, kind, executables=True),
    }
    bundle.verify_for_validation()
    report = validate_stored(bundle, None, None, target, True)
    result |= {"stored_run": len(report.executables_run), "worst_share": report.worst_share}
    if len(report.executables_run) != len(stored):
        result["error"] = f"only {len(report.executables_run)} of {len(stored)} executables ran"
    elif KINDS[kind].times_decode:
        result["decode"] = _time_decode(target, kind)
    return result


def compile_on_device(target: str, kind: str) -> Result:
    """The same programs with no stored executable: from an empty cache, and then from that."""
    return {
        name: _time_to_ready(target, kind, executables=False)
        for name in ("compile_seconds", "cached_seconds")
    }


def _time_to_ready(target: str, kind: str, *, executables: bool) -> float:
    """For the programs that have a stored executable, once the device and its compiler are up."""
    import jax

    from hloflow.runtime import load, xla
    from hloflow.runtime.targets.target import find_target

    loaded = load(kind, target=target, executables=executables)
    device = xla.devices_of(find_target(target))[0]
    jax.jit(lambda x: x + 1)(jax.device_put(1.0, device)).block_until_ready()
    started = time.perf_counter()
    for each in loaded.manifest.executables:
        loaded.executable(each.program)
    return _since(started)


def _time_decode(target: str, kind: str) -> Result:
    """Greedy decoding by our stages, and by the whole model as one program. They take turns."""
    from hloflow.runtime import load

    staged = load(kind, target=target)
    whole = load(f"{kind}-whole", target=target, executables=False)
    rounds = [(_decode(staged), _decode(whole)) for _ in range(_ROUNDS + 1)][1:]
    ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
    return {
        "stages": len(staged.manifest.functions["decode"].stages),
        "step_ms": round(1000 * ours, 3),
        "whole_program_step_ms": round(1000 * theirs, 3),
        "ratio": round(ours / theirs, 2),
    }


def _decode(loaded: LoadedBundle) -> float:
    """Seconds a token, from the first new one to the last."""
    from hloflow.runtime.generate import session

    times = [time.perf_counter() for _ in session.greedy(loaded, _PROMPT, None)]
    return (times[-1] - times[0]) / (len(times) - 1)


def _since(started: float) -> float:
    return round(time.perf_counter() - started, 3)


def _guarded(step: Callable[..., Result], *words: str) -> Result:
    try:
        return step(*words)
    except Exception as error:
        if hasattr(error, "exit_code"):  # One of ours, which says what to do.
            return {"error": str(error), "explained": True}
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


if __name__ == "__main__":
    logging.basicConfig(format="warning: %(message)s")
    answer, step, *words = sys.argv[1:]
    steps: dict[str, Callable[..., Result]] = {
        "describe": describe,
        "make": make,
        "validate": validate,
        "compile": compile_on_device,
    }
    Path(answer).write_text(json.dumps(_guarded(steps[step], *words)))
