"""Dividing a function's stages into spans, each of which one worker checks. Pure arithmetic."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hloflow.spec.generation import LOGITS, decode_turns, steps
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.sizes import GIB, KIB
from hloflow.spec.wiring import Stage, StagedFunction
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Reference

LARGEST_BYTES, SMALLEST_BYTES = 2 * GIB, 32 * KIB
"""Of a span's weights, unless one stage has more. Each span costs three of Prefect's task runs."""


@dataclass(frozen=True)
class Span:
    name: str
    stages: range
    steps: Mapping[str, range]
    """The stages of each step that are checked with them, since they take the same weights."""
    nbytes: int
    weights: tuple[str, ...]
    """Those whose checksums the reference takes here. Each weight is in one span."""
    leg: int
    """The first span of those that the reference runs in one go with this one."""
    has_outputs: bool
    """Whether it makes or takes an output, which the reference gives only at its end."""
    makers: frozenset[int]
    """The earlier spans that make a value that it takes."""
    inner_makers: frozenset[int]
    """Those of them whose value the reference can't report, such as a mask."""


def span_bytes(total: int) -> int:
    """Even a small model has several spans, so that it takes the path that a large one takes."""
    return min(max(total // 2, SMALLEST_BYTES), LARGEST_BYTES)


def divide(
    functions: Mapping[str, StagedFunction],
    weights: Weights[LazyTensor],
    reference: Reference,
    most_bytes: float,
) -> tuple[Span, ...]:
    """The main function's stages. A language model's other functions are checked along with it."""
    stages = (main := next(iter(functions.values()))).stages
    turns = {step.name: decode_turns(functions, step.name)[0] for step in steps(functions)}
    bound, starts, held = {n for name in turns for n in _bound_together(functions, name)}, [0], 0
    for number, stage in enumerate(stages):
        size = weights.bytes_of(stage.arguments)
        if held and held + size > most_bytes and number not in bound:
            starts, held = [*starts, number], 0
        held += size

    def span_of(number: int) -> int:
        return bisect.bisect_right(starts, number) - 1

    made = {s.name: (n, s) for n, stage in enumerate(stages) for s in stage.outputs}
    decoded = {
        (name, spec.name): (turn, spec)
        for name in turns
        for turn, stage in zip(turns[name], functions[name].stages, strict=True)
        for spec in stage.outputs
    }
    results = set(main.results)
    owners = _owners(stages, weights, [span_of(number) for number in range(len(stages))])
    stops, spans, leg = _stops(main, reference), [], 0
    for index, (first, end) in enumerate(zip(starts, [*starts[1:], len(stages)], strict=True)):
        own = {
            name: range(bisect.bisect_left(due, first), bisect.bisect_left(due, end))
            for name, due in turns.items()
        }
        taken = [made[name] for stage in stages[first:end] for name in stage.takes]
        steps_here = ((name, functions[name].stages[n]) for name in own for n in own[name])
        taken_to_decode = [decoded[name, value] for name, s in steps_here for value in s.takes]
        inner = [(n, s) for n, s in taken if s.name.startswith("%") or s.dtype == TOKEN]
        inner += [
            (n, spec)
            for n, spec in taken_to_decode
            if spec.name.startswith("%") or not _is_part_of(spec.shape, made.get(spec.name))
        ]
        names = {name for stage in stages[first:end] for name in stage.makes}
        leg = index if first in stops else leg
        spans.append(
            Span(
                name=" to ".join(dict.fromkeys((stages[first].name, stages[end - 1].name))),
                stages=range(first, end),
                steps=own,
                nbytes=sum(weights.bytes_of(stage.arguments) for stage in stages[first:end]),
                weights=tuple(name for name, owner in owners.items() if owner == index),
                leg=leg,
                has_outputs=not results.isdisjoint([*names, *(spec.name for _, spec in taken)]),
                makers=frozenset(span_of(n) for n, _ in taken + taken_to_decode if n < first),
                inner_makers=frozenset(span_of(n) for n, _ in inner if n < first),
            )
        )
    return tuple(spans)


def _is_part_of(shape: tuple[int | None, ...], whole: tuple[int, TensorSpec] | None) -> bool:
    """Whether it is a row for each of some tokens, of a value that has one for each of all."""
    return whole is not None and len(shape) == 3 and shape[::2] == whole[1].shape[::2]


def _bound_together(functions: Mapping[str, StagedFunction], step: str) -> Iterator[int]:
    """The stages that can't begin a span, since a part of the cache or the logits is still held."""
    forward, (turns, last_use) = next(iter(functions.values())), decode_turns(functions, step)
    last_use[forward.values[LOGITS]] = len(forward.stages) - 1
    for number, stage in enumerate(forward.stages):
        for spec in stage.outputs:
            yield from range(number + 1, last_use.get(spec.name, 0) + 1)
    yield from range(turns[-1] + 1, len(forward.stages))


def _owners(
    stages: tuple[Stage, ...], weights: Weights[LazyTensor], spans: list[int]
) -> dict[str, int]:
    """A weight goes with its first use. Those that are stacked by layer are dealt round."""
    owners: dict[str, int] = {}
    for span, stage in zip(spans, stages, strict=True):
        for operand in stage.weights.values():
            stacked = operand.index is not None
            for name in operand.names:
                owners.setdefault(name, len(owners) % (spans[-1] + 1) if stacked else span)
    return dict.fromkeys(weights, spans[-1]) | owners


def _stops(function: StagedFunction, reference: Reference) -> set[int]:
    """The stages in front of which the reference can stop, for another worker to go on.

    One that runs layers hands on only a hidden state. Anything else that crosses there must come
    from in front of the layers, as masks do, so that the next worker makes it again.
    """
    if not reference.resumes or reference.unpacked_bytes:
        return set()
    stages = function.stages
    ends = {f"{layer}:{end}" for layer in reference.layers for end in ("in", "out")}
    last_use = {name: number for number, stage in enumerate(stages) for name in stage.takes}
    last_use |= dict.fromkeys(function.results, len(stages))
    stops, crossing, settled = set(), set[str](), set[str]()
    for number, stage in enumerate(stages[:-1]):
        made = set(stage.makes)
        first_layer = bool(reference.layers) and f"{reference.layers[0]}:in" in made
        if settled.issuperset(stage.takes) and (first_layer or not stage.weights):
            settled |= made - ends
        crossing = {name for name in crossing | made if last_use.get(name, 0) > number} - settled
        if not reference.layers:
            stops |= {number + 1} if any(not name.startswith("%") for name in made) else set()
        elif len(crossing) == 1 and crossing <= made & ends:
            stops.add(number + 1)
    return stops
