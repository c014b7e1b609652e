"""Which of this machine's devices run a bundle, and whether they can hold all its weights."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from dataclasses import dataclass

import psutil

from hloflow.runtime import xla
from hloflow.runtime.targets import CPU, Target, target_in
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.spec.manifest import Manifest

logger = logging.getLogger("hloflow")

_SHARE_OF_FREE_RAM = 0.57


@dataclass(frozen=True)
class Hosting:
    target: Target
    groups: tuple[tuple[xla.Device, ...], ...]
    """The devices of each group of the layout. Groups share devices where there are too few."""


def find_hosting(manifest: Manifest, name: str | None) -> Hosting:
    """The named target; by default an accelerator that the bundle is for, or else the CPU."""
    layout = manifest.layout
    targets = [target_in(manifest, n) for n in (manifest.targets if name is None else [name])]
    if name is None:
        targets = [*(target for target in targets if target != CPU), CPU]
    for target in targets:
        devices = xla.devices_of(target, layout.devices)
        if len(devices) >= layout.tensor_parallel:
            return Hosting(target, _grouped(devices, manifest, target))
        if devices:
            shortage = (
                f"the bundle's stages are each split over {layout.tensor_parallel} devices, and "
                f"this machine has {len(devices)} of {target.name}"
            )
            if name is not None:
                raise DoesNotFitError(shortage, "Convert it with a smaller --tensor-parallel.")
            logger.warning("%s, so they aren't used.", shortage)
    raise InputError(
        f"this machine has no {targets[0].name} device that JAX can see",
        "Run this on a machine that has one, or leave the target out to use the CPU.",
    )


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


def weights_fit(manifest: Manifest, hosting: Hosting) -> bool:
    """Whether every device can keep its weights, beside the largest stage's temporaries."""
    held: dict[xla.Device, dict[tuple[str, int | None], int]] = defaultdict(dict)
    for name, function in manifest.functions.items():
        for position, stage in enumerate(function.stages):
            first = hosting.groups[manifest.layout.group_of(name, position)][0]
            for operand in (a for a in stage.arguments if a.kind == "weight"):
                weight = manifest.weights[operand.name]
                parts = math.prod(weight.split or ())
                parts *= 1 if operand.index is None else weight.shape[0]
                held[first][operand.name, operand.index] = weight.nbytes // parts
    ours = (e.memory for e in manifest.executables if e.target == hosting.target.name)
    scratch = max((memory.temporary_bytes for memory in ours), default=0)
    loads = {device: sum(sizes.values()) for device, sizes in held.items()}
    if hosting.target == CPU:  # Virtual devices share one memory.
        needed = (sum(loads.values()) + scratch) * manifest.layout.tensor_parallel
        return bool(needed < _SHARE_OF_FREE_RAM * psutil.virtual_memory().available)
    return all(
        load + scratch <= (xla.memory_limit(device) or hosting.target.memory_bytes or 0)
        for device, load in loads.items()
    )
