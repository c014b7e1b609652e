"""The devices that we compile for. Importing this loads no compiler."""

from __future__ import annotations

import functools
import math
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hloflow.runtime.targets import gpus, toolkit, tpus
from hloflow.runtime.targets.gpu_descriptions import MARK, Gpu, parse_description
from hloflow.runtime.targets.toolkit import installed_version
from hloflow.spec import digests
from hloflow.spec.errors import (
    InputError,
    OverfullError,
    did_you_mean,
    missing_extra,
)
from hloflow.spec.manifest import Build, Manifest, Products
from hloflow.spec.sizes import MIB, format_size
from hloflow.spec.text_files import decode_text
from hloflow.storage.fs import files

NO_TARGET = "none"
"""`--target none` keeps only the portable programs."""

# Only these can end up in generated code; the rest of a CPU's flags vary harmlessly.
_CODE_FEATURES = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "gfni", "asimd", "sve", "bf16")
_GPUS_PER_HOST = 8
_DEV = Path("/dev")
_DRIVER_FILES = {
    "cuda": ("nvidiactl", "dxg"),
    "tpu": ("accel[0-9]*", "vfio/[0-9]*", "vfio/devices/*"),
}
_TF32_MANTISSA_BITS, _BF16_MANTISSA_BITS = 10, 7
_DESCRIPTION_FILE = re.compile(
    r"(?:cuda:)?(.*/.*|.*\.(?:txtpb|pbtxt|textproto|txt))", re.IGNORECASE
)


@dataclass(frozen=True)
class Target:
    """One kind of device."""

    name: str
    platform: Literal["cpu", "tpu", "cuda"]
    device_kinds: tuple[str, ...] = ()
    """What JAX calls the real TPU. A GPU's one entry only labels its executables."""
    memory_bytes: int | None = None
    """What programs may use of one device."""
    tpu: tpus.Tpu | None = None
    gpu: Gpu | None = None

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

    def matches(self, device: Any) -> bool:
        """Whether its executables load on one of JAX's devices of its platform."""
        if self.gpu:
            numbers = re.findall(r"\d+", device.compute_capability)
            return tuple(map(int, numbers)) == self.gpu.compute_capability
        return not self.tpu or device.device_kind in self.device_kinds

    @property
    def product_bits(self) -> int | None:
        """The bits of an f32 operand's mantissa that its default precision keeps, if not all."""
        if self.gpu:
            return _TF32_MANTISSA_BITS if self.gpu.compute_capability >= (8, 0) else None
        return _BF16_MANTISSA_BITS if self.tpu else None

    @property
    def folder(self) -> str:
        """Its folder under `executables/`. Windows and some object stores refuse a colon."""
        return self.name.replace(":", "-")

    @property
    def installed(self) -> bool:
        if self.gpu:
            return toolkit.cuda().can_compile
        return not self.tpu or bool(installed_version("libtpu"))

    @property
    def extra(self) -> str:
        """Ours that installs an accelerator's compiler."""
        return toolkit.cuda().extra if self.gpu else self.platform

    def require_compiler(self) -> None:
        if not self.installed:
            raise missing_extra(self.extra, f"compiling for {self.name}")

    def overfull(self, what: str, needed: int, present: int | None = None) -> OverfullError:
        """The error for one stage that needs more than a device has, or than the one `present`."""
        capacity = present or self.memory_bytes or 0
        return OverfullError(
            f"{what} doesn't fit on {self.name}: it needs {format_size(needed)} and a device has "
            f"{format_size(capacity)}, which is {format_size(needed - capacity)} short",
            "Split it with --tensor-parallel or --stages, or lower --batch or --seq-len.",
            target=self.name,
            needed_bytes=needed,
            available_bytes=capacity,
            shortfall_bytes=needed - capacity,
        )

    def build(self, products: Products = "full") -> Build:
        """What an executable made on this machine is built with and for."""
        packages = ("jax", "jaxlib", "libtpu") if self.tpu else ("jax", "jaxlib")
        found = {name: installed_version(name) for name in packages}
        found |= toolkit.cuda().versions() if self.gpu else {}
        versions = {name: version for name, version in found.items() if version}
        if self.platform == "cpu":
            host = f"{platform.system()} {platform.machine()}"
            return Build(versions=versions, device=host, features=_cpu_features())
        return Build(versions=versions, device=self.device_kinds[0], products=products)

    def mismatch(self, built: Build) -> str | None:
        """Why an executable built so can't be loaded here, if it can't."""
        here = self.build()
        for name, version in built.versions.items():
            # The assembler is needed only to compile.
            loads_it = name in ("jaxlib", "libtpu") or name.endswith("-pjrt")
            if loads_it and (ours := here.versions.get(name)) != version:
                return f"{name} {version} built it and {ours or 'no version of that'} is installed"
        if built.device != here.device:
            return f"it was built for {built.device} and this is {here.device}"
        if lacking := sorted(set(built.features) - set(here.features)):
            return f"it may use {', '.join(lacking)}, which this CPU lacks"
        return None


def _gpu_target(name: str, kind: str, gpu: Gpu) -> Target:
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
        _gpu_target("cuda:a10g", "A10G", gpus.A10G),
        _gpu_target("cuda:l4", "L4", gpus.L4),
        _gpu_target("cuda:l40s", "L40S", gpus.L40S),
        _gpu_target("cuda:a100-40gb", "A100 40GB", gpus.A100_40GB),
        _gpu_target("cuda:a100", "A100", gpus.A100),
        _gpu_target("cuda:h100", "H100", gpus.H100),
        _gpu_target("cuda:h200", "H200", gpus.H200),
        _gpu_target("cuda:b200", "B200", gpus.B200),
    )
}


def _described(text: str, origin: str) -> Target:
    gpu = parse_description(text, origin)
    words = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower().removeprefix("nvidia")).strip("-")[:40]
    return _gpu_target(
        f"cuda:{words}-{digests.digest(gpu.target_config.encode())[:8]}", gpu.name, gpu
    )


def description_file(name: str) -> str | None:
    """The path in a target that is given as a GPU's description file."""
    inline = MARK in name and "{" in name
    path = None if inline else _DESCRIPTION_FILE.fullmatch(name)
    return path[1] if path else None


def find_target(name: str) -> Target:
    """By name, or as `cuda:` and the path or the text of a GPU's description."""
    if name.lower() in TARGETS:
        return TARGETS[name.lower()]
    if path := description_file(name):
        file = files.require(files.absolute(path))
        return _described(decode_text(files.read_bytes(file.url, length=MIB), file.url), file.url)
    if MARK in name:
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


def has_driver(platform: str) -> bool:
    """Whether this machine has a file that a GPU or a TPU is opened by. Only JAX can tell more."""
    return any(any(_DEV.glob(pattern)) for pattern in _DRIVER_FILES.get(platform, ()))


def may_have_accelerator() -> bool:
    return any(map(has_driver, _DRIVER_FILES))


def cpu_facts() -> dict[str, str]:
    """What Linux says of the first core."""
    cpuinfo = Path("/proc/cpuinfo")
    described = cpuinfo.read_text().partition("\n\n")[0] if cpuinfo.exists() else ""
    return dict(re.findall(r"^(.*?)\s*: (.*)", described, re.MULTILINE))


@functools.cache
def _cpu_features() -> tuple[str, ...]:
    facts = cpu_facts()
    flags = facts.get("flags", facts.get("Features", "")).split()
    return tuple(sorted(flag for flag in flags if flag.startswith(_CODE_FEATURES)))
