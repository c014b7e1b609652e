"""Compiling, loading and calling executables. The only file that uses XLA's private APIs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import compiler, xla_bridge
from jax.experimental import topologies
from jaxlib import _jax, xla_client

from hloflow.ir import mlir, tokens
from hloflow.runtime.targets import CPU, Target
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.spec.manifest import Memory

Device = Any
Buffer = Any
XlaError = _jax.JaxRuntimeError

_LIBTPU_ENVIRONMENT = {
    # Otherwise libtpu asks a cloud metadata address which TPU it has.
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}
_UNKNOWN_CALL = re.compile(
    r"(?:custom call to|Custom emitter for|[Cc]ustom call target|handler registered for) '?([\w.$-]+)"
)
_ACCELERATOR_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/accel0", "/dev/vfio/0")


@functools.cache
def _choose_platforms() -> None:
    """Keep JAX from probing for absent accelerators: libtpu's probe asks a metadata address."""
    if xla_bridge.backends_are_initialized():
        return
    if not jax.config.jax_platforms and not any(map(os.path.exists, _ACCELERATOR_FILES)):
        jax.config.update("jax_platforms", "cpu")
    if jax.config.jax_platforms == "cpu":
        # Loading the CUDA plugin is slow and noisy, so it waits until we compile for CUDA.
        xla_bridge._plugins_registered = True


@functools.cache
def _load_cuda_plugin() -> None:
    if not xla_client.pjrt_plugin_loaded("cuda"):
        xla_bridge.discover_pjrt_plugins()


def devices_of(target: Target) -> list[Device]:
    """The target's devices on this machine: often none."""
    _choose_platforms()
    try:
        found = jax.local_devices(backend=target.platform)
    except RuntimeError:
        return []
    kinds = target.device_kinds
    return [d for d in found if not kinds or any(kind in d.device_kind for kind in kinds)]


@functools.cache
def _described_devices(target: Target) -> list[Device]:
    """Stand-ins for the target's devices, which can only be compiled for."""
    _choose_platforms()
    if target.gpu:
        _load_cuda_plugin()
        described = topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=target.gpu.target_config
        )
    else:
        for name, value in _LIBTPU_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        described = topologies.get_topology_desc(
            f"{target.topology}:1x1", platform="tpu", chips_per_host_bounds=[1, 1, 1]
        )
    return list(described.devices)


def _options(target: Target, devices: Sequence[Device], **overrides: object) -> Any:
    if target.platform == "cuda":
        # Triton's matmuls can't be tuned without the device; cuBLASLt picks its kernel at run time.
        overrides["xla_gpu_enable_triton_gemm"] = False
    return compiler.get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([[device.id for device in devices]]),
        env_options_overrides=overrides,
        detailed_logging=False,
    )


@dataclass(frozen=True)
class Loaded:
    """An executable on its device."""

    executable: Any
    device: Device

    def __call__(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        results = self.executable.execute_sharded(list(arguments))
        return [shards[0] for shards in results.disassemble_into_single_device_arrays()]

    def on_host(self, arguments: Sequence[Array]) -> list[Array]:
        """Call it with NumPy arrays, for NumPy arrays."""
        return [to_host(out) for out in self([to_device(a, self.device) for a in arguments])]


def to_device(array: Array | Buffer, device: Device) -> Buffer:
    """On a CPU, an array that is aligned to 64 bytes is shared and not copied."""
    with jax.enable_x64(True):  # Otherwise 64-bit types are silently narrowed.
        return jax.device_put(array, device)


def to_host(buffer: Buffer) -> Array:
    """A token comes back as an empty bool array, which is also how one goes in."""
    try:
        return np.asarray(buffer)
    except XlaError as error:
        if "token-shape" not in str(error):
            raise
        return np.zeros(0, bool)


def compile_and_load(program: bytes, target: Target, device: Device, **overrides: object) -> Loaded:
    """Compile for a device that is present."""
    options = _options(target, [device], **overrides)
    if b"lapack_" in program:
        _register_lapack()
    with mlir.context():
        module = mlir.parse(program)
        if target.platform == "cpu":
            tokens.return_tokens_as_arrays(module)
        made = device.client.compile_and_load(module, _jax.DeviceList((device,)), options)
    return Loaded(made, device)


def compile_for_host(
    module: bytes, *, exact_rounding: bool = False
) -> Callable[[Sequence[Array]], list[Array]]:
    """A module as a function of NumPy arrays, on stock XLA.

    XLA may skip the rounding between fused half-precision ops; `exact_rounding` forbids that.
    """
    overrides = {"xla_allow_excess_precision": False} if exact_rounding else {}
    return compile_and_load(module, CPU, devices_of(CPU)[0], **overrides).on_host


def compile_ahead(program: bytes, target: Target) -> tuple[bytes, Memory]:
    """A serialised executable for a device that need not be present, and its memory figures."""
    if target.platform == "cpu":
        made = compile_and_load(program, target, devices_of(CPU)[0]).executable
    else:
        devices = _described_devices(target)[:1]
        options = _options(target, devices)
        with mlir.context():
            made = devices[0].client.compile(
                mlir.parse(program), _jax.DeviceList(tuple(devices)), options
            )
    figures = made.get_compiled_memory_stats()
    return bytes(made.serialize()), Memory(
        argument_bytes=figures.argument_size_in_bytes,
        output_bytes=figures.output_size_in_bytes,
        temporary_bytes=figures.temp_size_in_bytes,
        code_bytes=figures.generated_code_size_in_bytes,
        alias_bytes=figures.alias_size_in_bytes,
    )


def load_executable(raw: bytes, target: Target, device: Device) -> Loaded:
    """Load machine code. The caller has checked its digest: a damaged one can kill the process."""
    if b"lapack_" in raw:
        _register_lapack()
    made = device.client.deserialize_executable(raw, _jax.DeviceList((device,)), None)
    return Loaded(made, device)


@functools.cache
def _register_lapack() -> None:
    """JAX binds its linear algebra kernels only when it lowers a call to one, which we never do."""
    from jaxlib.cpu import _lapack

    _lapack.initialize()


def wait_for(buffers: Sequence[Buffer]) -> None:
    for buffer in buffers:
        buffer.block_until_ready()


def memory_limit(device: Device) -> int | None:
    """What an accelerator can hold. None for a CPU."""
    limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
    return limit


@contextmanager
def compile_errors(target: Target, what: str) -> Iterator[None]:
    """Turn the compiler's refusals into errors for users."""
    try:
        yield
    except XlaError as error:
        text = str(error)
        cause = text.splitlines()[0][:400]
        if "RESOURCE_EXHAUSTED" in cause:
            raise DoesNotFitError(
                f"{what} doesn't fit on {target.name}: {cause}",
                "Cut it smaller with --stages, or lower --batch or --seq-len.",
            ) from None
        if lacking := _UNKNOWN_CALL.search(text):
            raise InputError(
                f"{what} has the custom call {lacking[1]}, which {target.name} lacks",
                "Choose the --target that the module was exported for, with --no-validate if that",
                "is an accelerator, or export it again without the call.",
            ) from None
        raise InputError(
            f"XLA can't compile {what} for {target.name}: {cause}",
            "Export the module for this platform, or choose another --target.",
        ) from None
