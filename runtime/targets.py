"""The devices that we compile for. Importing this loads no compiler."""

from __future__ import annotations

import functools
import math
import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from hloflow.runtime import gpus, tpus
from hloflow.spec import digests
from hloflow.spec.errors import DoesNotFitError, InputError, did_you_mean, missing_extra
from hloflow.spec.manifest import Build, Manifest
from hloflow.spec.sizes import MIB, format_size
from hloflow.storage import files

NO_TARGET = "none"
"""`--target none` keeps only the portable programs."""

_COMPILER_PACKAGES = {
    "cpu": (),
    "tpu": ("libtpu",),
    "cuda": ("jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12"),
}
# Only these can end up in generated code; the rest of a CPU's flags vary harmlessly.
_CODE_FEATURES = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "gfni", "asimd", "sve", "bf16")
_GPUS_PER_HOST = 8
_ACCELERATOR_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/accel0", "/dev/vfio/0")
_DESCRIPTION_FILE = re.compile(
    r"(?:cuda:)?(.*/.*|.*\.(?:txtpb|pbtxt|textproto|txt))", re.IGNORECASE
)


@dataclass(frozen=True)
class Target:
    """One kind of device."""

    name: str
    platform: Literal["cpu", "tpu", "cuda"]
    device_kinds: tuple[str, ...] = ()
    """What JAX calls the real device, or for a GPU a part of that."""
    memory_bytes: int | None = None
    """What programs may use of one device."""
    tpu: tpus.Tpu | None = None
    gpu: gpus.Gpu | None = None

    @property
    def devices_per_host(self) -> int | None:
        if self.tpu:
            return math.prod(self.tpu.host_chips) * self.tpu.devices_per_chip
        return _GPUS_PER_HOST if self.gpu else None

    @property
    def spelling(self) -> str:
        """What `find_target` takes for it anywhere: a described GPU is spelt as its description."""
        described = self.gpu and self.name not in TARGETS
        return f"cuda:{self.gpu.target_config}" if self.gpu and described else self.name

    def matches(self, device_kind: str) -> bool:
        if self.tpu:  # "TPU v5" is a v5p, and "TPU v5 lite" isn't.
            return device_kind in self.device_kinds
        return not self.device_kinds or any(kind in device_kind for kind in self.device_kinds)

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

    def overfull(self, what: str, needed: int) -> DoesNotFitError:
        """The error for one stage that needs more than a device has."""
        capacity = self.memory_bytes or 0
        return DoesNotFitError(
            f"{what} doesn't fit on {self.name}: it needs {format_size(needed)} and a device has "
            f"{format_size(capacity)}, which is {format_size(needed - capacity)} short",
            "Split it with --tensor-parallel or --stages, or lower --batch or --seq-len.",
            target=self.name,
            needed_bytes=needed,
            available_bytes=capacity,
            shortfall_bytes=needed - capacity,
        )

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


def _gpu_target(name: str, kind: str, gpu: gpus.Gpu) -> Target:
    return Target(name, "cuda", (kind,), int(gpu.memory_bytes * gpus.USABLE_SHARE), gpu=gpu)


CPU = Target("cpu", "cpu")
TARGETS = {
    target.name: target
    for target in (
        CPU,
        # A TPU's memory is libtpu's own limit, rounded down to a MiB.
        Target("tpu:v4", "tpu", ("TPU v4",), 31_484 * MIB, tpus.V4),
        Target("tpu:v5e", "tpu", ("TPU v5 lite", "TPU v5e"), 16_125 * MIB, tpus.V5E),
        Target("tpu:v5p", "tpu", ("TPU v5", "TPU v5p"), 98_040 * MIB, tpus.V5P),
        Target("tpu:v6e", "tpu", ("TPU v6 lite", "TPU v6e"), 31_995 * MIB, tpus.V6E),
        Target("tpu:7x", "tpu", ("TPU7x",), 97_019 * MIB, tpus.V7X),
        _gpu_target("cuda:a100", "A100", gpus.A100),
        _gpu_target("cuda:h100", "H100", gpus.H100),
        _gpu_target("cuda:h200", "H200", gpus.H200),
        _gpu_target("cuda:b200", "B200", gpus.B200),
    )
}


def _described(text: str, origin: str) -> Target:
    gpu = gpus.parse_description(text, origin)
    words = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower().removeprefix("nvidia")).strip("-")[:40]
    return _gpu_target(
        f"cuda:{words}-{digests.digest(gpu.target_config.encode())[:8]}", gpu.name, gpu
    )


def description_file(name: str) -> str | None:
    """The path in a target that is given as a GPU's description file."""
    inline = gpus.MARK in name and "{" in name
    path = None if inline else _DESCRIPTION_FILE.fullmatch(name)
    return path[1] if path else None


def find_target(name: str) -> Target:
    """By name, or as `cuda:` and the path or the text of a GPU's description."""
    if name.lower() in TARGETS:
        return TARGETS[name.lower()]
    if path := description_file(name):
        file = files.require(files.absolute(path))
        text = files.read_bytes(file.url, length=MIB).decode("utf-8-sig", errors="replace")
        return _described(text, file.url)
    if gpus.MARK in name:
        return _described(name.removeprefix("cuda:"), "--target")
    raise InputError(
        f"there is no target {name}",
        f"{did_you_mean(name.lower(), TARGETS, cutoff=0)} Known: {', '.join(TARGETS)}.",
        "Add another GPU with --target cuda:FILE.txtpb, XLA's description of it.",
    )


def target_in(manifest: Manifest, name: str) -> Target:
    """`find_target`, for a name that may be one of the GPUs that a bundle describes."""
    if name in manifest.gpus:
        return _described(manifest.gpus[name], f"the manifest's {name}")
    return find_target(name)


def find_targets(names: list[str]) -> tuple[Target, ...]:
    return tuple(dict.fromkeys(find_target(name) for name in names if name != NO_TARGET))


def may_have_accelerator() -> bool:
    """Whether this machine has a GPU's or a TPU's driver, found without loading it."""
    return any(Path(path).exists() for path in _ACCELERATOR_FILES)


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
