"""Devices: those that are present, virtual CPUs, and stand-ins that can only be compiled for."""

from __future__ import annotations

import functools
import os
from typing import Any

import jax
from jax._src import xla_bridge
from jax.experimental import topologies
from jaxlib import xla_client

from hloflow.runtime.gpus import USABLE_SHARE
from hloflow.runtime.targets import Target, may_have_accelerator

Device = Any

_LIBTPU_ENVIRONMENT = {
    # Otherwise libtpu asks a cloud metadata address which TPU it has.
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


@functools.cache
def _choose_platforms() -> None:
    """Keep JAX from probing for absent accelerators: libtpu's probe asks a metadata address."""
    if xla_bridge.backends_are_initialized():
        return
    if not jax.config.jax_platforms and not may_have_accelerator():
        jax.config.update("jax_platforms", "cpu")
    if jax.config.jax_platforms == "cpu":
        # Loading the CUDA plugin is slow and noisy, so it waits until we compile for CUDA.
        xla_bridge._plugins_registered = True
    elif "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        # JAX takes three quarters of a GPU by default, and layouts are planned for more.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))


@functools.cache
def _load_cuda_plugin() -> None:
    if not xla_client.pjrt_plugin_loaded("cuda"):
        xla_bridge.discover_pjrt_plugins()


def devices_of(target: Target, wanted: int = 1) -> list[Device]:
    """The target's devices on this machine: often none. A CPU has as many as are wanted."""
    _choose_platforms()
    try:
        found = jax.local_devices(backend=target.platform)
    except RuntimeError:
        return []
    if target.platform == "cpu" and len(found) < wanted:
        return _virtual_cpus(max(1 << (wanted - 1).bit_length(), 8))
    return [device for device in found if target.matches(device.device_kind)]


@functools.cache
def _virtual_cpus(count: int) -> list[Device]:
    """From a client of our own: JAX's has its count fixed once anything has used it."""
    return list(xla_client.make_cpu_client(num_devices=count).local_devices())


@functools.cache
def described_devices(target: Target, count: int) -> list[Device]:
    _choose_platforms()
    if target.gpu:
        _load_cuda_plugin()
        described = topologies.get_topology_desc(
            platform="cuda", topology=f"1x1x{count}", target_config=target.gpu.target_config
        )
    else:
        assert target.tpu
        for name, value in _LIBTPU_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        name, settings = target.tpu.topology(count)
        described = topologies.get_topology_desc(name, platform="tpu", **settings)
    return list(described.devices)[:count]


def memory_limit(device: Device) -> int | None:
    """What an accelerator can hold. None for a CPU."""
    limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
    return limit
