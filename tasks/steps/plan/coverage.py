"""What validation runs: each distinct program in depth, and each layer once. Pure.

`docs/validation-coverage.md` gives the argument that this catches what running everything would.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hloflow.runtime.check.alike import find_alike, without
from hloflow.spec.generation import IDS, LOGITS, MASK, short_function
from hloflow.spec.signature import Record
from hloflow.spec.wiring import StagedFunction, as_checked
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Reference
from hloflow.tasks.steps.plan.spans import LARGEST_BYTES, Span, divide, span_bytes

WHOLE, REDUCED = 0, 1
"""The numbers of the routes."""


class Scope(Record):
    """What a validation may not assume. A task that finds an assumption false gives a wider one."""

    thorough: bool = False
    """Whether every layer gets every check."""
    kinds: dict[str, str] = {}  # noqa: RUF012  (pydantic copies it)
    """By layer, what the source says it is, where it disagreed with the bundle."""
    in_order: bool = False
    """Whether each span waits for our values of earlier ones, since the source lacks some."""


@dataclass(frozen=True)
class Route:
    """A way through the model: through all its layers, or through only the first of each kind."""

    functions: Mapping[str, StagedFunction] = field(repr=False)
    left_out: Mapping[str, str]
    """For each layer that it skips, the layer that this is like."""
    spans: tuple[Span, ...]

    @property
    def main_name(self) -> str:
        return next(iter(self.functions))

    @property
    def main(self) -> StagedFunction:
        return self.functions[self.main_name]

    @property
    def legs(self) -> list[int]:
        return sorted({span.leg for span in self.spans})


@dataclass(frozen=True)
class Coverage:
    scope: Scope
    routes: tuple[Route, ...]
    """The last is the one that gets every kind of check."""
    repeated: frozenset[str]
    """The stages that have an earlier one's program, and take the same shared values."""
    short: str | None
    """For a causal language model, the function that takes a short text through every layer."""
    earlier: frozenset[str] = frozenset()
    """The weights that an earlier part of the bundle takes, and so has compared."""

    @property
    def deep(self) -> int:
        return len(self.routes) - 1


def cover(
    every: Mapping[str, StagedFunction],
    weights: Weights[LazyTensor],
    reference: Reference,
    scope: Scope,
    part: int = 0,
    *,
    causal: bool,
    divided: bool = True,
) -> Coverage:
    """For one `part` of the functions. `causal` is whether the source claims to be causal."""
    *before, functions = as_checked(every)[: part + 1]
    earlier = frozenset(name for own in before for each in own.values() for name in each.weights)
    main = next(iter(functions.values()))
    size = math.inf if not divided else LARGEST_BYTES if part else span_bytes(weights.nbytes)

    def route(own: Mapping[str, StagedFunction], left_out: Mapping[str, str]) -> Route:
        return Route(own, left_out, divide(own, weights, reference, size))

    whole = route(functions, {})
    if scope.thorough:
        return Coverage(scope, (whole,), frozenset(), None, earlier)
    if not (alike := find_alike(functions, reference.layers, scope.kinds)):
        repeated = frozenset[str]() if reference.layers else _repeated(main)
        return Coverage(scope, (whole,), repeated, None, earlier)
    text = [s.name for s in main.inputs] == [IDS, MASK] and main.values == {LOGITS: LOGITS}
    short = short_function(functions) if causal and text and main.lengths else None
    reduced = route(without(functions, alike), alike)
    return Coverage(scope, (whole, reduced), frozenset(alike), short, earlier)


def _repeated(function: StagedFunction) -> frozenset[str]:
    shared = [a.name for stage in function.stages for a in stage.arguments if a.kind != "weight"]
    once = {name for name in shared if shared.count(name) == 1}
    first: dict[object, str] = {}
    for stage in function.stages:
        taken = (a.name for a in stage.arguments if a.kind != "weight")
        first.setdefault((stage.program, *(n not in once and n for n in taken)), stage.name)
    return frozenset(stage.name for stage in function.stages) - set(first.values())
