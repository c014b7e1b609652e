"""Descriptions of GPUs, which let XLA's CUDA compiler work with none present.

The figures are those of openxla/xla, `xla/backends/gpu/target_config/specs`. It has no L4, L40S or
A10G, so theirs are the limits of their compute capabilities and the figures of their data sheets.
"""

from __future__ import annotations

from hloflow.runtime.targets.gpu_descriptions import Gpu
from hloflow.spec.sizes import MIB

USABLE_SHARE = 0.95
"""Of a GPU's memory. The rest is left to the driver, cuBLAS and NCCL."""


# By compute capability: a core's f32 units, threads, shared memory, and a block's share of that.
_CORES = {
    (8, 0): (64, 2048, 167936, 166912),
    (8, 6): (128, 1536, 102400, 101376),
    (8, 9): (128, 1536, 102400, 101376),
    (9, 0): (128, 2048, 233472, 232448),
    (10, 0): (128, 2048, 233472, 232448),
}


def _describe(
    name: str, capability: tuple[int, int], cores: int, ghz: float, l2: int, memory: int, speed: int
) -> Gpu:
    """`speed` is the memory's, in MB/s."""
    (major, minor), (fpus, threads, shared, per_block) = capability, _CORES[capability]
    # With fewer fields than these the compiler aborts its process.
    fields = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "shared_memory_per_block": 49152,
        "threads_per_core_limit": threads,
        "block_dim_limit_x": 2147483647,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "core_count": cores,
        "fpus_per_core": fpus,
        "shared_memory_per_core": shared,
        "shared_memory_per_block_optin": per_block,
        "memory_bandwidth": speed * 10**6,
        "l2_cache_size": l2,
        "clock_rate_ghz": ghz,
        "device_memory_size": memory,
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
    return Gpu(name, memory, capability, "\n".join(lines))


A100 = _describe("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41, 40 * MIB, 85100068864, 2_039_040)
A100_40GB = _describe("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1.41, 40 * MIB, 42298834944, 1_555_200)
A10G = _describe("NVIDIA A10G", (8, 6), 80, 1.71, 6 * MIB, 22_587 * MIB, 600_000)
L4 = _describe("NVIDIA L4", (8, 9), 58, 2.04, 48 * MIB, 22_559 * MIB, 300_000)
L40S = _describe("NVIDIA L40S", (8, 9), 142, 2.52, 96 * MIB, 45_457 * MIB, 864_000)
H100 = _describe("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 50 * MIB, 84942979072, 3_352_320)
H200 = _describe("NVIDIA H200", (9, 0), 132, 1.98, 50 * MIB, 151397597184, 4_800_000)
B200 = _describe("NVIDIA B200", (10, 0), 148, 1.965, 132644864, 191502876672, 7_672_320)
