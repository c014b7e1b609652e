"""Which of this machine's devices run a bundle, and whether they can hold all its weights."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU, Target, target_in
from hloflow.spec.errors import DoesNotFitError, HloflowError, InputError
from hloflow.spec.manifest import Manifest

logger = logging.getLogger("hloflow")

_SHARE_OF_FREE_RAM = 0.57
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hosting:
    target: Target
    groups: tuple[tuple[xla.Device, ...], ...]
    """The devices of each group of the layout. Groups share devices where there are too few."""


def find_hosting(manifest: Manifest, name: str | None) -> Hosting:
    """The named target; by default an accelerator that the bundle is for, or else the CPU.

    The CPU never takes the place of an accelerator that is here without a warning.
    """
    if name is not None:
        target = target_in(manifest, name)
        if hosting := _hosting(manifest, target):
            return hosting
        hidden = xla.is_left_out(target)
        raise InputError(
            f"this machine has no {target.name} device that JAX can see",
            "JAX_PLATFORMS leaves it out. Unset that variable."
            if hidden
            else "Run this on a machine that has one, or leave the target out to use the CPU.",
        )
    usable: list[Hosting] = []
    obstacles = []
    for target in (target_in(manifest, each) for each in manifest.targets if each != CPU.name):
        try:
            usable += filter(None, [_hosting(manifest, target)])
        except HloflowError as obstacle:
            obstacles.append(obstacle)
    if usable:
        return min(usable, key=lambda each: xla.unlikeness(each.target, each.groups[0][0]))
    if obstacles:
        logger.warning("the bundle runs on the CPU, since %s", obstacles[0])
    return find_hosting(manifest, CPU.name)


def _hosting(manifest: Manifest, target: Target) -> Hosting | None:
    """None where this machine has no such hardware. Any other obstacle is an error."""
    layout = manifest.layout
    devices = xla.devices_of(target, layout.devices)
    if not devices:
        if why := xla.why_absent(target):
            raise InputError(f"this machine can't run {target.name}: {why[0]}", why[1])
        return None
    if len(devices) < layout.tensor_parallel:
        raise DoesNotFitError(
            f"the bundle's stages are each split over {layout.tensor_parallel} devices, and "
            f"this machine has {len(devices)} of {target.name}",
            "Convert it with a smaller --tensor-parallel.",
        )
    if target != CPU and (figures := manifest.memory_on(target.name)):
        # GPUs that run the same code differ in memory, so the target's own figure won't do.
        needed = max(memory.total_bytes for memory in figures)
        for device in devices[: layout.devices]:
            if needed > (limit := xla.memory_limit(device) or needed):
                stage = f"with this machine's {device.device_kind}, a stage"
                raise target.overfull(stage, needed, limit)
    return Hosting(target, _grouped(devices, manifest, target))


def _grouped(
    devices: list[xla.Device], manifest: Manifest, target: Target
) -> tuple[tuple[xla.Device, ...], ...]:
    layout, size = manifest.layout, manifest.layout.tensor_parallel
    present = min(len(devices) // size, layout.groups)
    if present < layout.groups:
        message = "the bundle is laid out for %d devices of %s and this host has %d; stages share."
        logger.warning(message, layout.devices, target.name, len(devices))
    starts = (group * present // layout.groups * size for group in range(layout.groups))
    return tuple(tuple(devices[start : start + size]) for start in starts)


def free_host_bytes() -> int:
    """In a container, no more than its limit leaves. Cached files can be given up."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(free, int((_CGROUP / "memory.max").read_text()) - int(used.get("anon", 0)))
    return free


def weights_fit(manifest: Manifest, hosting: Hosting) -> bool:
    """Whether every device can keep its weights, beside the largest stage's temporaries."""
    held: dict[xla.Device, dict[tuple[str, int | None], int]] = defaultdict(dict)
    for name, function in manifest.functions.items():
        for position, stage in enumerate(function.stages):
            first = hosting.groups[manifest.layout.group_of(name, position)][0]
            for operand in stage.weights.values():
                weight = manifest.weights[operand.names[0]]
                parts = math.prod(weight.split or ())
                parts *= 1 if operand.index is None else weight.shape[0]
                held[first][operand.name, operand.index] = (
                    weight.nbytes * (operand.count or 1) // parts
                )
    ours = manifest.memory_on(hosting.target.name)
    scratch = max((memory.temporary_bytes for memory in ours), default=0)
    loads = {device: sum(sizes.values()) for device, sizes in held.items()}
    if hosting.target == CPU:  # Virtual devices share one memory.
        needed = (sum(loads.values()) + scratch) * manifest.layout.tensor_parallel
        return bool(needed < _SHARE_OF_FREE_RAM * free_host_bytes())
    return all(
        load + scratch + xla.memory_in_use(device)
        <= (xla.memory_limit(device) or hosting.target.memory_bytes or 0)
        for device, load in loads.items()
    )
