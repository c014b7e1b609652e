"""Descriptions of GPUs, which let XLA's CUDA compiler work with none present.

The figures are those of openxla/xla, `xla/backends/gpu/target_config/specs`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    memory_bytes: int
    target_config: str
    """The text of XLA's `GpuTargetConfigProto`."""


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
    return Gpu(int(device["device_memory_size"]), "\n".join(lines))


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
