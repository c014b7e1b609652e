"""Compiling, loading and calling executables. The only package that uses XLA's private APIs."""

from hloflow.runtime.xla.compiling import (
    XlaError,
    compile_ahead,
    compile_and_load,
    compile_errors,
    compile_for_host,
    load_executable,
    optimised_hlo,
)
from hloflow.runtime.xla.devices import Device, devices_of, memory_limit
from hloflow.runtime.xla.loaded import Buffer, Loaded, to_device, to_host, wait_for

__all__ = [
    "Buffer",
    "Device",
    "Loaded",
    "XlaError",
    "compile_ahead",
    "compile_and_load",
    "compile_errors",
    "compile_for_host",
    "devices_of",
    "load_executable",
    "memory_limit",
    "optimised_hlo",
    "to_device",
    "to_host",
    "wait_for",
]
