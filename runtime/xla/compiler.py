"""From programs to executables, and from stored bytes back to them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError

from hloflow.ir import effects, jax_internals, mlir
from hloflow.ir.rewrite import (
    attention,
    edges,
    experts,
    few_tokens,
    half_products,
    one_token,
    packed_products,
    precision,
)
from hloflow.ir.shard import shardings
from hloflow.runtime.compile_cache import Built
from hloflow.runtime.targets.target import CPU, Target
from hloflow.runtime.xla.devices import Device, described_devices, devices_of
from hloflow.runtime.xla.loaded import Loaded
from hloflow.runtime.xla.relay import Relay, relay_for
from hloflow.spec.errors import InputError, OverfullError, first_line
from hloflow.spec.manifest import Memory, Products

XlaError = JaxRuntimeError

_UNKNOWN_CALL = re.compile(
    r"(?:custom call to|Custom emitter for|[Cc]ustom call target|handler registered for)"
    r" '?([\w.$-]+)"
)
_CUDNN_CALL = re.compile(r'"__cudnn\$\w+"')
_NEEDS_DEVICE = "its cuDNN calls, such as convolutions, get their algorithms on the device"
_CPU_RENDEZVOUS_SECONDS = 1800
"""Virtual devices share a few cores, and XLA aborts if one keeps the rest waiting for 40 s."""


def _options(target: Target, devices: Sequence[Device], **overrides: object) -> Any:
    if target.platform == "cuda":
        # Triton's matmuls can't be tuned without the device; cuBLASLt picks its kernel at run time.
        overrides.setdefault("xla_gpu_enable_triton_gemm", False)
        # To merge two products, XLA would copy both weights into one array at every call.
        overrides["xla_gpu_dot_merger_threshold_mb"] = 0
    if target.platform == "cpu" and len(devices) > 1:
        overrides["xla_cpu_collective_call_terminate_timeout_seconds"] = _CPU_RENDEZVOUS_SECONDS
    options = jax_internals.compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([[device.id for device in devices]]),
        env_options_overrides=overrides,
        detailed_logging=False,
    )
    if target.platform != "cuda":  # An executable keeps its options, and this is a local path.
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = ""
    return options


def _speed_up(module: mlir.Module, platform: str) -> None:
    experts.speed_up(module, platform)
    if shardings.partitions(module) > 1:  # The others would reshape or slice what is split.
        return
    attention.speed_up(module, cpu=platform == "cpu")
    packed_products.speed_up(module, platform)
    one_token.speed_up(module, platform)
    few_tokens.speed_up(module, platform)


def _compile(
    program: bytes,
    target: Target,
    devices: Sequence[Device] | None,
    *,
    stock: bool = False,
    hosted: bool = True,
    products: Products = "full",
    **overrides: Any,
) -> tuple[Any, Sequence[Device], Relay | None]:
    """With no devices given, for as many as the program needs: virtual CPUs, or stand-ins.

    If `stock`, no op is rewritten for speed. Unless `hosted`, host calls stay as they are written.
    """
    if b"lapack_" in program:
        jax_internals.register_lapack()
    with mlir.parsed(program) as module:
        count, present = shardings.partitions(module), bool(devices) or target.platform == "cpu"
        if not devices:
            devices = (
                devices_of(CPU, count)[:count] if present else described_devices(target, count)
            )
        if target.gpu and not present:
            # CUB's sort needs scratch space that only the device can tell, so XLA's own is used.
            overrides["xla_gpu_enable_cub_radix_sort"] = False
        if target.platform != "cpu":
            precision.settle(module, products)
        options = _options(target, devices, **overrides)
        if not stock:
            half_products.speed_up(module, target.platform)
        if count > 1:
            options.executable_build_options.use_shardy_partitioner = shardings.uses_shardy(module)
            if not stock and shardings.uses_shardy(module):
                _speed_up(module, target.platform)
        elif not stock:
            _speed_up(module, target.platform)
        relay = None
        if target.platform == "cpu":
            relay = relay_for(module) if hosted and effects.may_have_effects(program) else None
            edges.return_tokens_as_arrays(module)
        client = devices[0].client
        build = client.compile_and_load if present else client.compile
        handlers = [relay.handlers] if relay else []
        made = build(module, jax_internals.DeviceList(tuple(devices)), options, *handlers)
        return made, devices, relay


def compile_and_load(
    program: bytes, target: Target, devices: Sequence[Device], products: Products = "full"
) -> Loaded:
    """Compile for devices that are present."""
    return Loaded(*_compile(program, target, devices, products=products))


def load_on_cpu(module: bytes, *, exact_rounding: bool = False, stock: bool = True) -> Loaded:
    """By default on `stock` XLA, with no rewriting.

    XLA may skip the rounding between fused half-precision ops; `exact_rounding` forbids that.
    """
    overrides: dict[str, Any] = {"xla_allow_excess_precision": False} if exact_rounding else {}
    return Loaded(*_compile(module, CPU, None, stock=stock, **overrides))


def compile_as_written(module: bytes, target: Target, **overrides: Any) -> None:
    """With no help from us for its host calls, for devices that need not be present."""
    _compile(module, target, None, stock=True, hosted=False, **overrides)


@functools.lru_cache(maxsize=1024)
def load_as_written(module: bytes, target: Target, **overrides: Any) -> Loaded:
    device = devices_of(target)[:1]
    return Loaded(*_compile(module, target, device, stock=True, hosted=False, **overrides))


def build_ahead(program: bytes, target: Target, products: Products = "full") -> Built:
    """For devices that need not be present. Nothing is kept of one that they would refuse."""
    made = _compile(program, target, None, products=products)[0]
    if target.gpu and _CUDNN_CALL.search(_hlo(made)):
        return Built(b"", _memory(made), _NEEDS_DEVICE)
    return serialised(made)


def serialised(executable: Any) -> Built:
    return Built(bytes(executable.serialize()), _memory(executable))


def _memory(executable: Any) -> Memory:
    figures = executable.get_compiled_memory_stats()
    return Memory(
        argument_bytes=figures.argument_size_in_bytes,
        output_bytes=figures.output_size_in_bytes,
        temporary_bytes=figures.temp_size_in_bytes,
        code_bytes=figures.generated_code_size_in_bytes,
        alias_bytes=figures.alias_size_in_bytes,
    )


def _hlo(executable: Any) -> str:
    return str(executable.hlo_modules()[0].to_string())


def optimised_hlo(program: bytes, target: Target, products: Products = "full") -> str:
    """What each device runs, with its collectives, as the target's compiler leaves it."""
    return _hlo(_compile(program, target, None, products=products)[0])


def load_executable(
    raw: bytes, target: Target, devices: Sequence[Device], program: bytes | None = None
) -> Loaded:
    """Load machine code. The caller has checked its digest: a damaged one can kill the process.

    One that calls its host needs the `program` that it was compiled from.
    """
    if b"lapack_" in raw:
        jax_internals.register_lapack()
    # The options move it from the first devices, which it was compiled for, to these.
    first = [device.id for device in devices] == list(range(len(devices)))
    options = None if first else _options(target, devices)
    relay = None
    if program and target.platform == "cpu" and effects.may_have_effects(program):
        with mlir.context():
            relay = relay_for(mlir.parse(program))
    handlers = [relay.handlers] if relay else []
    load = devices[0].client.deserialize_executable
    made = load(raw, jax_internals.DeviceList(tuple(devices)), options, *handlers)
    return Loaded(made, devices, relay, raw)


@contextmanager
def compile_errors(target: Target, what: str) -> Iterator[None]:
    """Turn the compiler's refusals into errors for users."""
    try:
        yield
    except XlaError as error:
        text = str(error)
        cause = first_line(error)[:400]
        if "RESOURCE_EXHAUSTED" in cause:
            raise OverfullError(
                f"{what} doesn't fit on {target.name}: {cause}",
                "Split it with --tensor-parallel or --stages, or lower --batch or --seq-len.",
            ) from None
        if "GpuTargetConfigProto" in cause:
            raise InputError(
                f"XLA can't read the description of {target.name}",
                "It must be a GpuTargetConfigProto as text, with a fitting value in each field.",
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
