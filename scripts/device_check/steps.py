"""The steps of the device check. They run in the check's working folder.

Each gives its findings as it gets them. Those that time a bundle are in `timing.py`.
"""

from __future__ import annotations

import logging
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from scripts.device_check.processes import Result, write_json

_NEEDED = (
    *("jax", "torch", "transformers", "safetensors"),
    *("blake3", "google_crc32c", "platformdirs", "psutil", "pydantic", "xxhash"),
)


def describe(name: str, users_folder: str, *chosen: str) -> Iterator[Result]:
    """The target, its device and the versions, once it is clear that the check can run."""
    if missing := [module for module in _NEEDED if not find_spec(module)]:
        fix = "Install what is missing, or pass its wheels with --wheels; see docs/gpu-check.md."
        yield {"error": f"this Python lacks {', '.join(missing)}\n  {fix}", "explained": True}
        return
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
    kinds = {name: KINDS[name] for name in chosen or KINDS}
    yield {
        "target": target.name,
        "spelling": target.spelling,
        "kinds": {
            name: {
                "large": kind.source is None,
                "untimed": ["validate" if kind.timed else "loading,validate"],
                "timed": kind.timed,
            }
            for name, kind in kinds.items()
        },
        "device": {
            "kind": device.device_kind,
            "memory_bytes": xla.memory_limit(device),
            "platform": device.client.platform_version,
        },
        "versions": {"python": platform.python_version(), **versions(), **target.build().versions},
    }


def make(target: str, *kinds: str) -> Iterator[Result]:
    """Convert each kind, with the device hidden."""
    for kind in kinds:
        try:
            yield {kind: _make(target, kind)}
        except Exception as error:
            yield {kind: _described(error)}


def _make(target: str, name: str) -> Result:
    from scripts.device_check.conversion import convert
    from scripts.device_check.kinds import KINDS, large_source

    kind, started = KINDS[name], time.perf_counter()
    source = kind.source(Path(f"{name}-source").resolve()) if kind.source else large_source(target)
    summary = convert(source, name, target=target, **kind.options)
    return {
        "programs": summary.programs,
        "convert_seconds": round(time.perf_counter() - started, 1),
    }


def validate(target: str, kind: str) -> Iterator[Result]:
    """Load the stored executables on the device, and compare with the source's values."""
    from hloflow.runtime.check.chain import validate_stored
    from hloflow.storage.bundle.reader import Bundle

    bundle = Bundle.open(kind)
    stored = len(bundle.manifest.executables)
    yield {"stored": stored, "compiled_on_device": len(bundle.manifest.compiled_on_device)}
    bundle.verify_for_validation()
    report = validate_stored(bundle, None, None, target, True)
    yield {"stored_run": len(report.executables_run), "worst_share": report.worst_share}
    if len(report.executables_run) != stored:
        yield {"error": f"only {len(report.executables_run)} of {stored} executables ran"}


def _described(error: Exception) -> Result:
    if hasattr(error, "exit_code"):  # One of ours, which says what to do.
        return {"error": str(error), "explained": True}
    return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def _findings(steps: str, words: list[str]) -> Iterator[Result]:
    own = {"describe": describe, "make": make, "validate": validate}
    try:
        for name in steps.split(","):
            step = own.get(name) or getattr(import_module("scripts.device_check.timing"), name)
            yield from step(*words)
    except Exception as error:
        yield _described(error)


if __name__ == "__main__":
    logging.basicConfig(format="warning: %(message)s")
    answer = Result()
    for found in _findings(sys.argv[2], sys.argv[3:]):
        write_json(Path(sys.argv[1]), answer := answer | found)
        if "error" in found:
            break
