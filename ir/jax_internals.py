"""Every private name of JAX and jaxlib that we use, so that a new release breaks only this file."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from jax._src import compiler, config, hardware_utils, xla_bridge
from jax._src.interpreters import mlir
from jax._src.sharding_impls import GSPMDSharding
from jaxlib import _jax, xla_client

# From 0.11, `make_ir_context` reuses a context, and a reused one renames resources.
make_ir_context = getattr(mlir, "_create_ir_context", mlir.make_ir_context)
serialize_portable_artifact = _jax.mlir.serialize_portable_artifact
refine_polymorphic_shapes = _jax.mlir.refine_polymorphic_shapes
mhlo_to_stablehlo = _jax.mlir.mhlo_to_stablehlo
hlo_to_stablehlo = _jax.mlir.hlo_to_stablehlo

compile_options = compiler.get_compile_options
ArrayImpl = _jax.ArrayImpl
DeviceList = _jax.DeviceList
make_cpu_client = xla_client.make_cpu_client
backends_are_initialized = xla_bridge.backends_are_initialized


@contextmanager
def self_contained() -> Iterator[None]:
    """A context for lowering to a module that holds its constants, and no path of this machine."""
    # From 0.12, JAX makes arguments of large constants and keeps their values to itself.
    embedded = getattr(config, "embedded_constants_max_bytes", nullcontext)
    with config.traceback_in_locations_limit(0), embedded(-1):
        yield


@functools.cache
def tpu_chips() -> int:
    """How many JAX finds on the PCI bus, without loading libtpu."""
    return int(hardware_utils.num_available_tpu_chips_and_device_id()[0])


def skip_plugins() -> None:
    """Keep JAX from loading the installed plugins when it starts."""
    xla_bridge._plugins_registered = True


def load_plugins(platform: str) -> None:
    if not xla_client.pjrt_plugin_loaded(platform):
        xla_bridge.discover_pjrt_plugins()


@contextmanager
def start_up_complaints() -> Iterator[list[str]]:
    """Collect the causes of what JAX would log as it starts, such as a plugin's traceback."""
    causes: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if record.exc_info:
            causes.append(str(record.exc_info[1]))
        elif "Falling back" not in record.getMessage() and "failed to" not in record.getMessage():
            return True
        return False

    xla_bridge.logger.addFilter(collect)
    try:
        yield causes
    finally:
        xla_bridge.logger.removeFilter(collect)


def backend_error(platform: str) -> str | None:
    """Why a platform whose plugin loaded didn't start."""
    error: str | None = xla_bridge._backend_errors.get(platform)
    return error


@functools.cache
def register_lapack() -> None:
    """JAX binds its linear algebra kernels only when it lowers a call to one, which we never do."""
    from jaxlib.cpu import _lapack

    _lapack.initialize()


def sharding(devices: tuple[Any, ...], proto: Any | None) -> Any:
    """From an executable's description of an argument or result. With none, it is replicated."""
    if proto is None:
        return GSPMDSharding.get_replicated(devices)
    return GSPMDSharding(devices, xla_client.HloSharding.from_proto(proto))


def tile_counts(split: Any) -> list[int]:
    """The parts along each dimension of what `sharding` gave, or none if it is replicated."""
    tiling = split._hlo_sharding
    return [] if tiling.is_replicated() else list(tiling.tile_assignment_dimensions())
