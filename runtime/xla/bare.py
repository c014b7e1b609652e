"""Compiling a module just as it is written, with no help from us for its host calls."""

from __future__ import annotations

import functools

from hloflow.runtime.targets.target import CPU, Target
from hloflow.runtime.xla.compiling import _compile
from hloflow.runtime.xla.devices import devices_of
from hloflow.runtime.xla.loaded import Loaded


def compile_as_written(module: str, target: Target) -> None:
    if target == CPU:
        load_as_written(module, target)
    else:
        _compile(module.encode(), target, None, stock=True, hosted=False)


@functools.lru_cache(maxsize=1024)
def load_as_written(module: str, target: Target) -> Loaded:
    return Loaded(
        *_compile(module.encode(), target, devices_of(target)[:1], stock=True, hosted=False)
    )


def load_unoptimised(module: bytes) -> Loaded:
    """On the CPU, with LLVM's optimisations off."""
    return Loaded(
        *_compile(module, CPU, None, stock=True, hosted=False, xla_backend_optimization_level=0)
    )
