"""How far two bundles are apart: their weights, and what each stage gives for one input."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError, first_line
from hloflow.spec.options import Options
from hloflow.spec.signature import TOKEN, Record
from hloflow.spec.wiring import Stage
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.weights import ModelWeights, StoredPacked, StoredTensor
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.steps.validate.cases import sample_inputs

_ELEMENTS = 1 << 20


class Gap(Record):
    distance: float | None
    """The L2 norm of B - A, over that of the larger. None where only one has numbers."""
    max_abs: float | None


class LayerDistance(Record):
    name: str
    """A stage of A's main function."""
    weights: float | None = None
    """The distance of all the weights that it takes, together."""
    outputs: float | None = None
    """The largest distance among its outputs, when both bundles run the same input."""


class Distances(Record):
    weights: dict[str, Gap]
    """For those that differ, and have one shape."""
    layers: tuple[LayerDistance, ...]
    outputs: dict[str, Gap]
    """Of the main function."""
    notes: tuple[str, ...]


@dataclass
class _Sums:
    apart: float = 0
    a: float = 0
    b: float = 0
    most: float = 0

    def add(self, a: Array, b: Array) -> _Sums:
        wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
        for start in range(0, a.size, _ELEMENTS):
            x, y = (side.reshape(-1)[start : start + _ELEMENTS].astype(wide) for side in (a, b))
            if not (np.isfinite(x) & np.isfinite(y)).all():  # Equal ones, as in masks, don't count.
                same = ~np.isfinite(x) & ((x == y) | (np.isnan(x) & np.isnan(y)))
                x[same] = y[same] = 0
            with np.errstate(all="ignore"):
                gap = x - y
                apart, of_a, of_b = (float(np.vdot(each, each).real) for each in (gap, x, y))
                self.merge(_Sums(apart, of_a, of_b, float(np.abs(gap).max())))
        return self

    def merge(self, other: _Sums) -> None:
        self.apart, self.a, self.b = self.apart + other.apart, self.a + other.a, self.b + other.b
        self.most = max(self.most, other.most)

    @property
    def gap(self) -> Gap:
        if not math.isfinite(self.apart + self.a + self.b):
            return Gap(distance=None, max_abs=None)
        return Gap(distance=math.sqrt(self.apart / (max(self.a, self.b) or 1)), max_abs=self.most)


def _arrays(tensor: LazyTensor) -> Iterator[Array]:
    return (np.frombuffer(chunk, dtypes.named(tensor.dtype).numpy) for chunk in tensor.chunks())


def _between(a: LazyTensor, b: LazyTensor) -> _Sums:
    """A few MiB at a time. Two stores, or two types, cut their chunks in different places."""
    sums, others, rest = _Sums(), _arrays(b), np.empty(0)
    for own in _arrays(a):
        while len(own):
            rest = rest if len(rest) else next(others)
            count = min(len(own), len(rest))
            sums.add(own[:count], rest[:count])
            own, rest = own[count:], rest[count:]
    next(others, None)  # A tensor is checked as it ends.
    return sums


def _identity(tensor: StoredTensor | StoredPacked) -> list[str]:
    parts = tensor.parts.values() if isinstance(tensor, StoredPacked) else [tensor]
    return [part.record.checksum for part in parts]


def measure(a: Bundle, b: Bundle) -> Distances:
    one, other = ModelWeights(a), ModelWeights(b)
    alike = [name for name in one if name in other and one[name].shape == other[name].shape]
    changed = {name for name in alike if _identity(one[name]) != _identity(other[name])}
    stages = a.manifest.main.stages
    whole = a.manifest.part_owners
    every = {s.name: {whole.get(name, name) for name in s.weight_names} for s in stages}
    taken = {stage: names.intersection(alike) for stage, names in every.items()}
    # A layer's distance is relative to all its weights, so those that are the same count too.
    needed = changed.union(*(names for names in taken.values() if names & changed))
    sums, total = {}, sum(one[name].nbytes for name in needed)
    with progress.aside("compare", total=total, unit="bytes") as advance:
        for name in filter(needed.__contains__, alike):
            sums[name] = _between(one[name], other[name])
            advance(one[name].nbytes)
    try:
        by_stage, outputs = child.call(_run_both, a, b, doing="running both bundles")
        notes = []
    except InputError as error:
        by_stage, outputs, notes = {}, {}, [f"outputs aren't compared: {first_line(error)}"]

    def layer(stage: Stage) -> LayerDistance:
        together = _Sums()
        for name in taken[stage.name] & sums.keys():
            together.merge(sums[name])
        complete = taken[stage.name] and taken[stage.name] == every[stage.name]
        weights = together.gap.distance if complete else None
        return LayerDistance(name=stage.name, weights=weights, outputs=by_stage.get(stage.name))

    gaps = {name: sums[name].gap for name in alike if name in changed}
    return Distances(
        weights=gaps, layers=tuple(map(layer, stages)), outputs=outputs, notes=tuple(notes)
    )


def _run_both(a: Bundle, b: Bundle) -> tuple[dict[str, float | None], dict[str, Gap]]:
    """From the portable programs, so neither bundle's machine code is trusted."""
    from hloflow.runtime import arguments
    from hloflow.runtime.runner import LoadedBundle, Observer

    (ours, first), (theirs, second) = (next(iter(s.manifest.functions.items())) for s in (a, b))
    if [(s.name, s.shape) for s in first.inputs] != [(s.name, s.shape) for s in second.inputs]:
        raise InputError("the bundles take different inputs")
    arguments.require_static(first.inputs)
    specs = tuple(spec for spec in first.inputs if spec.dtype != TOKEN)
    inputs, seen = sample_inputs(specs, Options(), -1), dict[str, Arrays]()
    found: dict[str, list[Gap]] = defaultdict(list)

    def keep(stage: Stage, made: Arrays) -> None:
        seen[stage.name] = {name: np.array(value) for name, value in made.items()}
        advance(1)

    def compare(stage: Stage, made: Arrays) -> None:
        found[stage.name] += _gaps(seen.pop(stage.name, {}), made).values()
        advance(1)

    def run(bundle: Bundle, function: str, observer: Observer) -> Arrays:
        loaded = LoadedBundle(bundle, target="cpu", executables=False, resident=False)
        return loaded.run_stored(inputs, function, observer)

    count = len(first.stages) + len(second.stages)
    with progress.aside("run", total=count, unit="stages") as advance:
        outputs = _gaps(run(a, ours, keep), run(b, theirs, compare))
    return {name: _largest(gaps) for name, gaps in found.items()}, outputs


def _gaps(a: Arrays, b: Arrays) -> dict[str, Gap]:
    alike = (name for name in a if name in b and a[name].shape == b[name].shape and a[name].size)
    return {name: _Sums().add(a[name], b[name]).gap for name in alike}


def _largest(gaps: Sequence[Gap]) -> float | None:
    distances = [gap.distance for gap in gaps if gap.distance is not None]
    return max(distances) if distances and len(distances) == len(gaps) else None
