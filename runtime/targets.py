"""The devices that we compile for. Importing this loads no compiler."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from hloflow.runtime.gpus import H100, Gpu
from hloflow.spec.errors import InputError, did_you_mean, missing_extra
from hloflow.spec.manifest import Build
from hloflow.spec.sizes import GIB

NO_TARGET = "none"
"""`--target none` keeps only the portable programs."""

_COMPILER_PACKAGES = {
    "cpu": (),
    "tpu": ("libtpu",),
    "cuda": ("jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12"),
}
# Only these can end up in generated code; the rest of a CPU's flags vary harmlessly.
_CODE_FEATURES = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "gfni", "asimd", "sve", "bf16")


@dataclass(frozen=True)
class Target:
    """One kind of device."""

    name: str
    platform: Literal["cpu", "tpu", "cuda"]
    device_kinds: tuple[str, ...] = ()
    """What JAX calls the real device: its `device_kind` holds one of these."""
    memory_bytes: int | None = None
    topology: str = ""
    """libtpu's name for the TPU generation."""
    gpu: Gpu | None = None

    @property
    def folder(self) -> str:
        """Its folder under `executables/`. Windows and some object stores refuse a colon."""
        return self.name.replace(":", "-")

    @property
    def installed(self) -> bool:
        return all(map(installed_version, _COMPILER_PACKAGES[self.platform]))

    def require_compiler(self) -> None:
        if not self.installed:
            raise missing_extra(self.platform, f"compiling for {self.name}")

    def build(self) -> Build:
        """What an executable made on this machine is built with and for."""
        packages = ("jax", "jaxlib", *_COMPILER_PACKAGES[self.platform])
        versions = {name: found for name in packages if (found := installed_version(name))}
        if self.platform == "cpu":
            host = f"{platform.system()} {platform.machine()}"
            return Build(versions=versions, device=host, features=_cpu_features())
        return Build(versions=versions, device=self.device_kinds[0])

    def mismatch(self, built: Build) -> str | None:
        """Why an executable built so can't be loaded here, if it can't."""
        here = self.build()
        for name, version in built.versions.items():
            # The assembler is needed only to compile, and CUDA's plugin follows jaxlib.
            if name in ("jaxlib", "libtpu") and here.versions.get(name) != version:
                return f"{name} {version} built it and {here.versions.get(name)} is installed"
        if built.device != here.device:
            return f"it was built for {built.device} and this is {here.device}"
        if lacking := sorted(set(built.features) - set(here.features)):
            return f"it may use {', '.join(lacking)}, which this CPU lacks"
        return None


CPU = Target("cpu", "cpu")
TARGETS = {
    target.name: target
    for target in (
        CPU,
        Target("tpu:v5e", "tpu", ("TPU v5 lite", "TPU v5e"), int(15.75 * GIB), topology="v5e"),
        Target("cuda:h100", "cuda", ("H100",), H100.memory_bytes, gpu=H100),
    )
}


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        hint = did_you_mean(name.lower(), TARGETS, cutoff=0)
        raise InputError(f"there is no target {name}", f"{hint} Known: {', '.join(TARGETS)}.")
    return TARGETS[name.lower()]


def find_targets(names: list[str]) -> tuple[Target, ...]:
    return tuple(dict.fromkeys(find_target(name) for name in names if name != NO_TARGET))


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _cpu_features() -> tuple[str, ...]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "").split()
    return tuple(sorted(flag for flag in flags if flag.startswith(_CODE_FEATURES)))
