"""Compiling, loading and calling executables."""

from hloflow.runtime.xla.compiler import (
    XlaError,
    build_ahead,
    compile_and_load,
    compile_errors,
    load_executable,
    load_on_cpu,
    optimised_hlo,
    serialised,
)
from hloflow.runtime.xla.devices import (
    Device,
    devices_of,
    is_left_out,
    memory_in_use,
    memory_limit,
    unlikeness,
    why_absent,
)
from hloflow.runtime.xla.loaded import (
    Buffer,
    DeviceArray,
    Loaded,
    OnTrial,
    to_device,
    to_host,
    wait_for,
)
from hloflow.runtime.xla.rows import with_row

__all__ = [
    "Buffer",
    "Device",
    "DeviceArray",
    "Loaded",
    "OnTrial",
    "XlaError",
    "build_ahead",
    "compile_and_load",
    "compile_errors",
    "devices_of",
    "is_left_out",
    "load_executable",
    "load_on_cpu",
    "memory_in_use",
    "memory_limit",
    "optimised_hlo",
    "serialised",
    "to_device",
    "to_host",
    "unlikeness",
    "wait_for",
    "why_absent",
    "with_row",
]
