"""Descriptions of GPUs, which let XLA's CUDA compiler work with none present.

The figures are those of openxla/xla, `xla/backends/gpu/target_config/specs`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from hloflow.spec.errors import InputError

USABLE_SHARE = 0.95
"""Of a GPU's memory. The rest is left to the driver, cuBLAS and NCCL."""

MARK = "gpu_device_info"
"""Every description has this field, and no target's name does."""

_REQUIRED = {
    MARK: rf"({MARK})\s*:?\s*\{{",
    "cuda_compute_capability": r"(cuda_compute_capability)\s*:?\s*\{",
    "device_memory_size": r"device_memory_size\s*:\s*([1-9]\d*)",
    "device_description_str": r'device_description_str\s*:\s*"([^"]+)"',
}


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    target_config: str
    """The text of XLA's `GpuTargetConfigProto`."""


def parse_description(text: str, origin: str) -> Gpu:
    """A GPU from XLA's device-description file. Comments and indentation don't count."""
    lines = (line.strip() for line in text.splitlines())
    config = "\n".join(line for line in lines if line and not line.startswith("#"))
    found = {}
    for field, pattern in _REQUIRED.items():
        if not (match := re.search(pattern, config)):
            raise InputError(
                f"{origin} doesn't describe an NVIDIA GPU: it has no {field}",
                "Pass the text of XLA's GpuTargetConfigProto; docs/targets.md says how to get one.",
            )
        found[field] = match[1]
    return Gpu(found["device_description_str"], int(found["device_memory_size"]), config)


def _describe(name: str, major: int, **device: float) -> Gpu:
    # With fewer fields than these the compiler aborts its process.
    fields = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "shared_memory_per_block": 49152,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2147483647,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        **device,
    }
    extension = " feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    lines = [
        "gpu_device_info {",
        *(f"  {key}: {value}" for key, value in fields.items()),
        f"  cuda_compute_capability {{ major: {major}{extension} }}",
        "}",
        'platform_name: "CUDA"',
        "dnn_version_info { major: 9 minor: 10 }",
        f'device_description_str: "{name}"',
    ]
    return Gpu(name, int(device["device_memory_size"]), "\n".join(lines))


A100 = _describe(
    "NVIDIA A100-SXM4-80GB",
    major=8,
    core_count=108,
    fpus_per_core=64,
    shared_memory_per_core=167936,
    shared_memory_per_block_optin=166912,
    memory_bandwidth=2039040000000,
    l2_cache_size=41943040,
    clock_rate_ghz=1.41,
    device_memory_size=85100068864,
)
H100 = _describe(
    "NVIDIA H100 80GB HBM3",
    major=9,
    core_count=132,
    fpus_per_core=128,
    shared_memory_per_core=233472,
    shared_memory_per_block_optin=232448,
    memory_bandwidth=3352320000000,
    l2_cache_size=52428800,
    clock_rate_ghz=1.98,
    device_memory_size=84942979072,
)
H200 = _describe(
    "NVIDIA H200",
    major=9,
    core_count=132,
    fpus_per_core=128,
    shared_memory_per_core=233472,
    shared_memory_per_block_optin=232448,
    memory_bandwidth=4800000000000,
    l2_cache_size=52428800,
    clock_rate_ghz=1.98,
    device_memory_size=151397597184,
)
B200 = _describe(
    "NVIDIA B200",
    major=10,
    core_count=148,
    fpus_per_core=128,
    shared_memory_per_core=233472,
    shared_memory_per_block_optin=232448,
    memory_bandwidth=7672320000000,
    l2_cache_size=132644864,
    clock_rate_ghz=1.965,
    device_memory_size=191502876672,
)
