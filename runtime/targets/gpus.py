"""Descriptions of GPUs, which let XLA's CUDA compiler work with none present.

The figures are those of openxla/xla, `xla/backends/gpu/target_config/specs`. It has no L4, L40S or
A10G, so theirs are the limits of their compute capabilities and the figures of their data sheets.
"""

from __future__ import annotations

from hloflow.runtime.targets.gpu_descriptions import Gpu
from hloflow.spec.sizes import MIB

USABLE_SHARE = 0.95
"""Of a GPU's memory. The rest is left to the driver, cuBLAS and NCCL."""


def _describe(name: str, major: int, minor: int = 0, **device: float) -> Gpu:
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
        f"  cuda_compute_capability {{ major: {major} minor: {minor}{extension} }}",
        "}",
        'platform_name: "CUDA"',
        "dnn_version_info { major: 9 minor: 10 }",
        f'device_description_str: "{name}"',
    ]
    return Gpu(name, int(device["device_memory_size"]), (major, minor), "\n".join(lines))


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
A100_40GB = _describe(
    "NVIDIA A100-SXM4-40GB",
    major=8,
    core_count=108,
    fpus_per_core=64,
    shared_memory_per_core=167936,
    shared_memory_per_block_optin=166912,
    memory_bandwidth=1555200000000,
    l2_cache_size=41943040,
    clock_rate_ghz=1.41,
    device_memory_size=42298834944,
)
A10G = _describe(
    "NVIDIA A10G",
    major=8,
    minor=6,
    core_count=80,
    fpus_per_core=128,
    threads_per_core_limit=1536,
    shared_memory_per_core=102400,
    shared_memory_per_block_optin=101376,
    memory_bandwidth=600000000000,
    l2_cache_size=6 * MIB,
    clock_rate_ghz=1.71,
    device_memory_size=22_587 * MIB,
)
L4 = _describe(
    "NVIDIA L4",
    major=8,
    minor=9,
    core_count=58,
    fpus_per_core=128,
    threads_per_core_limit=1536,
    shared_memory_per_core=102400,
    shared_memory_per_block_optin=101376,
    memory_bandwidth=300000000000,
    l2_cache_size=48 * MIB,
    clock_rate_ghz=2.04,
    device_memory_size=22_559 * MIB,
)
L40S = _describe(
    "NVIDIA L40S",
    major=8,
    minor=9,
    core_count=142,
    fpus_per_core=128,
    threads_per_core_limit=1536,
    shared_memory_per_core=102400,
    shared_memory_per_block_optin=101376,
    memory_bandwidth=864000000000,
    l2_cache_size=96 * MIB,
    clock_rate_ghz=2.52,
    device_memory_size=45_457 * MIB,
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
