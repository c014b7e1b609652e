"""Reading XLA's description of a GPU, a `GpuTargetConfigProto` as text, for the XLA that is here.

XLA refuses a field that it doesn't know, and each release adds some. So a description is cut down
to the fields of the oldest XLA that we support. The newer ones only refine its cost models.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hloflow.spec.errors import InputError, did_you_mean

MARK = "gpu_device_info"
"""Every description has this field, and no target's name does."""

_HOW = "Pass the text of XLA's GpuTargetConfigProto; docs/targets.md says how to get one."
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|#.*|[{}<>\[\]]|[^\s:,;#{}<>\[\]]+""")
_CLOSERS = {"{": "}", "<": ">", "[": "]"}

_TOP_FIELDS = frozenset(
    {MARK, "platform_name", "dnn_version_info", "runtime_version", "device_description_str"}
)
_SIZES = frozenset(
    {
        *("threads_per_block_limit", "threads_per_warp", "threads_per_core_limit", "core_count"),
        *("shared_memory_per_block", "shared_memory_per_core", "shared_memory_per_block_optin"),
        *("block_dim_limit_x", "block_dim_limit_y", "block_dim_limit_z", "fpus_per_core"),
        *("registers_per_core_limit", "registers_per_block_limit", "clock_rate_ghz"),
        *("memory_bandwidth", "l2_cache_size", "device_memory_size"),
    }
)
_DEVICE_FIELDS = _SIZES | {
    *("name", "model_str", "device_vendor", "platform_version", "cuda_compute_capability"),
    *("thread_dim_limit_x", "thread_dim_limit_y", "thread_dim_limit_z", "device_address_bits"),
    *("scalar_unit_description", "matrix_unit_description", "device_interconnect_info"),
    *("driver_version", "runtime_version", "compile_time_toolkit_version", "dnn_version"),
    *("kernel_mode_driver_version", "cub_version", "pcie_bandwidth", "ecc_enabled"),
}
_INNER_FIELDS = frozenset(
    {
        *("major", "minor", "patch", "feature_extension", "active_links"),
        *("rate_infos", "key", "value", "clock_rate_ghz", "units_per_core", "ops_per_clock"),
    }
)

Fields = list[tuple[str, "str | Fields"]]


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    compute_capability: tuple[int, int]
    """Machine code for one loads on every GPU that has the same, and on no other."""
    target_config: str
    """The description as it was given, which a manifest keeps."""

    def for_compiler(self, cuda_version: str) -> str:
        """The description that XLA gets. Without CUDA's versions it makes no CUDA graphs."""
        top = _parse(self.target_config)
        device = _message(top, MARK)
        versions = ("driver_version", "runtime_version", "compile_time_toolkit_version")
        device += [(name, f'"{cuda_version}"') for name in versions if name not in dict(device)]
        return _text(top, _TOP_FIELDS)


def parse_description(text: str, origin: str) -> Gpu:
    """A GPU from XLA's device-description file. Comments and indentation don't count."""
    lines = (line.strip() for line in text.splitlines())
    config = "\n".join(line for line in lines if line and not line.startswith("#"))
    try:
        if MARK not in config:
            raise ValueError(f"it has no {MARK}")
        top = _parse(config)
        device = _message(top, MARK)
        capability = _message(device, "cuda_compute_capability")
        given = dict(device).keys()
        for name in given - _DEVICE_FIELDS:
            if meant := did_you_mean(name, _SIZES - given, cutoff=0.85):
                raise InputError(f"the description in {origin} has no field {name}", meant)
        return Gpu(
            _scalar(top, "device_description_str", r'"(.+)"'),
            int(_scalar(device, "device_memory_size", r"([1-9]\d*)")),
            (
                int(_scalar(capability, "major", r"(\d+)")),
                int(_scalar([("minor", "0"), *capability], "minor", r"(\d+)")),
            ),
            config,
        )
    except ValueError as cause:
        raise InputError(f"{origin} doesn't describe an NVIDIA GPU: {cause}", _HOW) from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply to describe a GPU", _HOW) from None


def _parse(text: str) -> Fields:
    return _fields((t for t in _TOKEN.findall(text) if not t.startswith("#")), closer=None)


def _fields(tokens: Iterator[str], closer: str | None) -> Fields:
    fields: Fields = []
    while (name := next(tokens, None)) != closer:
        if name is None or not name.isidentifier():
            raise ValueError(f"it has {name} where a field should be" if name else "it ends early")
        first = next(tokens, "")
        listed = iter(lambda: next(tokens, ""), "]") if first == "[" else [first]
        for token in listed:
            if not token:
                raise ValueError("it ends early")
            fields.append((name, _fields(tokens, _CLOSERS[token]) if token in _CLOSERS else token))
    return fields


def _message(fields: Fields, name: str) -> Fields:
    found = dict(fields).get(name)
    if not isinstance(found, list):
        raise ValueError(f"it has no {name}")
    return found


def _scalar(fields: Fields, name: str, pattern: str) -> str:
    found = dict(fields).get(name)
    if not isinstance(found, str) or not (match := re.fullmatch(pattern, found)):
        raise ValueError(f"it has no {name}")
    return match[1]


def _text(fields: Fields, known: frozenset[str]) -> str:
    return "\n".join(
        f"{name}: {value}"
        if isinstance(value, str)
        else f"{name} {{\n{_text(value, _DEVICE_FIELDS if name == MARK else _INNER_FIELDS)}\n}}"
        for name, value in fields
        if name in known
    )
