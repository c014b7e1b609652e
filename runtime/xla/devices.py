"""Devices: those that are present, virtual CPUs, and stand-ins that can only be compiled for."""

from __future__ import annotations

import functools
import os
from typing import Any

import jax
from jax.experimental import topologies

from hloflow.ir import jax_internals
from hloflow.runtime.targets import toolkit
from hloflow.runtime.targets.gpus import USABLE_SHARE
from hloflow.runtime.targets.target import Target, has_driver

Device = Any

_LIBTPU_ENVIRONMENT = {
    # Otherwise libtpu asks a cloud metadata address which TPU it has.
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


def _has_hardware(platform: str) -> bool:
    return has_driver(platform) or (platform == "tpu" and jax_internals.tpu_chips() > 0)


@functools.cache
def _choose_platforms() -> None:
    """Keep JAX from probing for absent accelerators: libtpu's probe asks a metadata address."""
    if jax_internals.backends_are_initialized():
        return
    if not jax.config.jax_platforms and not any(map(_has_hardware, ("cuda", "tpu"))):
        jax.config.update("jax_platforms", "cpu")
    if jax.config.jax_platforms == "cpu":
        # Loading the CUDA plugin is slow and noisy, so it waits until we compile for CUDA.
        jax_internals.skip_plugins()
        return
    if not jax_internals.tpu_chips():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        # JAX takes three quarters of a GPU by default, and layouts are planned for more.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))


_complaints: list[str] = []
"""What JAX logged as it started. It is shown only if it explains a missing device."""


def _present(platform: str) -> list[Device]:
    _choose_platforms()
    with jax_internals.start_up_complaints() as said:
        try:
            return list(jax.local_devices(backend=platform))
        except RuntimeError as error:
            if "Unable to initialize" in str(error):
                said.append(str(error))
            return []
        finally:
            _complaints.extend(cause for cause in said if cause and cause not in _complaints)


def devices_of(target: Target, wanted: int = 1) -> list[Device]:
    """The target's devices on this machine: often none. A CPU has as many as are wanted."""
    found = _present(target.platform)
    if target.platform == "cpu" and len(found) < wanted:
        return _virtual_cpus(max(1 << (wanted - 1).bit_length(), 8))
    return [device for device in found if target.matches(device)]


def why_absent(target: Target) -> tuple[str, str] | None:
    """The cause and the fix, where this machine has such hardware and none of the target's."""
    if others := _present(target.platform):
        kind, capability = others[0].device_kind, ""
        if target.gpu:
            capability = ", of compute capability {} and not {}.{}".format(
                others[0].compute_capability, *target.gpu.compute_capability
            )
        fix = "Use a --target for that device: see `hloflow targets`, or describe it in a file."
        return f"its device is {kind}{capability}", fix
    if not _has_hardware(target.platform) or is_left_out(target):
        return None
    cuda, version = toolkit.cuda(), toolkit.installed_version("jax")
    needed, extra = (cuda.plugin, f"cuda{cuda.major}") if target.gpu else ("libtpu", "tpu")
    install = f'pip install "jax[{extra}]=={version}"'
    if not toolkit.installed_version(needed):
        return f"{needed} isn't installed", f"Install what runs programs on it with: {install}"
    said = jax_internals.backend_error(target.platform) or next(iter(_complaints), "no device")
    cause = f"JAX can't start {target.platform} ({' '.join(said.split())[:300]})"
    return cause, f"Check the driver. If a library is missing or old, run: {install}"


def is_left_out(target: Target) -> bool:
    """Whether `JAX_PLATFORMS` keeps JAX from a device whose driver is here."""
    chosen = (jax.config.jax_platforms or target.platform).replace("gpu", "cuda")
    return _has_hardware(target.platform) and target.platform not in chosen.split(",")


@functools.cache
def _virtual_cpus(count: int) -> list[Device]:
    """From a client of our own: JAX's has its count fixed once anything has used it."""
    return list(jax_internals.make_cpu_client(num_devices=count).local_devices())


@functools.cache
def described_devices(target: Target, count: int) -> list[Device]:
    _choose_platforms()
    if target.gpu:
        jax_internals.load_plugins("cuda")
        config = target.gpu.for_compiler(toolkit.cuda().version)
        described = topologies.get_topology_desc(
            platform="cuda", topology=f"1x1x{count}", target_config=config
        )
    else:
        assert target.tpu
        for name, value in _LIBTPU_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        name, settings = target.tpu.topology(count)
        described = topologies.get_topology_desc(name, platform="tpu", **settings)
    return list(described.devices)[:count]


def unlikeness(target: Target, device: Device) -> tuple[bool, int]:
    """A sort key for the targets that a device can run: by its name, and then by its memory."""
    if not target.gpu:
        return False, 0
    gap = (memory_limit(device) or 0) - (target.memory_bytes or 0)
    return device.device_kind != target.gpu.name, abs(gap)


def memory_in_use(device: Device) -> int:
    """On an accelerator, by this process."""
    return int((device.memory_stats() or {}).get("bytes_in_use", 0))


def memory_limit(device: Device) -> int | None:
    """What an accelerator can hold. None for a CPU."""
    limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
    return limit
