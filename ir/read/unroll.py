"""Giving each layer of a stacked model its own ops.

JAX's scan is one `while` over weights stacked by layer. As it stands it is one stage that needs
every layer's weights at once; unrolled, it is the same small program again and again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxlib.mlir import ir

from hloflow.ir import constants, edits, limits, mlir, scalars, stacks
from hloflow.ir.mlir import Op, Value
from hloflow.spec import dtypes
from hloflow.spec.sizes import MIB

SMALL_STACK_BYTES = 64 * MIB
LONG_LOOP = 128
"""More trips than this, over stacks that are small, are steps in time and not layers."""

_MOST_TRIPS = 10_000

Counters = list[int | None]
"""What a loop carries into one trip, where that is a known integer."""


class Origin(NamedTuple):
    """Of a value that no input affects."""

    weights: frozenset[str]
    computed_by: str | None = None
    """The first op on the way that does more than rearrange them."""


@dataclass(frozen=True)
class WholeLoop:
    """A loop that takes slices of weights, and that can't be given those slices alone."""

    weights: frozenset[str]
    reason: str


@dataclass
class Unrolled:
    loops: set[str] = field(default_factory=set)
    """By probe. The loop at position `j` in the body of `L` is `L.j`."""
    counters: set[Value] = field(default_factory=set)
    """The integers that differ from trip to trip, and are known."""
    sliced: set[str] = field(default_factory=set)
    """The weights of which the trips take parts."""
    whole: list[WholeLoop] = field(default_factory=list)


def number_bodies(main: Op) -> None:
    """Give each op in a loop its position as a probe, before any edit can move it."""
    for loop in mlir.find(main, "stablehlo.while"):
        for position, op in enumerate(mlir.operations(stacks.loop_body(loop))[:-1]):
            op.attributes[edits.PROBE] = ir.StringAttr.get(str(position))


def unroll(main: Op, weights: Mapping[Value, str]) -> Unrolled:
    """Unroll the loops over stacked weights, and then those inside them.

    The copy of a body's op `j` in trip `i` of the loop `L` has the probe `L.i.j`.
    """
    origins = {value: Origin(frozenset([name])) for value, name in weights.items()}
    unrolled, pending = Unrolled(), mlir.operations(mlir.body(main))[::-1]
    room = limits.MAX_OPS - sum(1 for _ in mlir.walk(main))
    while pending:
        op = pending.pop()
        if op.name == stacks.BARRIER and (
            edits.trip_of(op) or any(v in origins for v in op.operands)
        ):
            edits.replace(op, list(op.operands))  # It only keeps a backward pass from reusing them.
        elif op.name != "stablehlo.while":
            _follow(op, origins)
        elif trips := _trips(op, origins, room, unrolled):
            room -= len(trips) * sum(1 for _ in mlir.walk(op))
            name, *place = op.attributes[edits.PROBE].value.split(".")
            unrolled.loops.add(".".join([name, *place[1::2]]))
            pending += reversed(_expand(op, trips, unrolled.counters))
    return unrolled


def _follow(op: Op, origins: dict[Value, Origin]) -> None:
    """Note the results of an op that no input affects."""
    operands = list(op.operands)
    if op.name == stacks.BARRIER:
        pairs = zip(op.results, operands, strict=True)
        origins.update({made: origins[taken] for made, taken in pairs if taken in origins})
    elif not operands:
        origins.update(dict.fromkeys(op.results, Origin(frozenset())))
    elif operands[0] not in origins:
        return
    elif op.name in stacks.SLICES or stacks.rearranges(op):
        origins[op.result] = origins[operands[0]]
    elif all(value in origins for value in operands):
        own = [origins[value] for value in operands]
        earlier = (each.computed_by for each in own if each.weights and each.computed_by)
        origin = Origin(frozenset[str]().union(*(e.weights for e in own)), next(earlier, op.name))
        origins.update(dict.fromkeys(op.results, origin))


def _slices(
    loop: Op, origins: dict[Value, Origin], counting: set[Value]
) -> Iterator[tuple[Origin, int]]:
    """The weights of which a loop's trips each take their own part, and the bytes of each."""
    body = stacks.loop_body(loop)
    for argument, start in zip(body.arguments, loop.operands, strict=True):
        if start in origins:
            origins[argument] = origins[start]
        if scalars.is_integer_scalar(start.type):
            counting.add(argument)
    for op in mlir.operations(body):
        if op.name == "stablehlo.while":
            yield from _slices(op, origins, counting)
            continue
        _follow(op, origins)
        counted = not counting.isdisjoint(op.operands)
        if counted and op.name in scalars.ARITHMETIC:
            counting.add(op.result)
        elif counted and op.name in ("stablehlo.dynamic_slice", "stablehlo.gather"):
            origin, typed = origins.get(op.operands[0]), mlir.static_type(op.operands[0].type)
            if origin and origin.weights and typed:
                if op.name == "stablehlo.gather" or not stacks.indexed_axes(op):
                    origin = origin._replace(computed_by=origin.computed_by or op.name)
                yield origin, dtypes.byte_size(*typed)


def _trips(
    loop: Op, origins: dict[Value, Origin], room: int, found: Unrolled
) -> list[Counters] | None:
    """The trips of a loop that is worth unrolling. What keeps one from that is `found` too."""
    sliced = list(_slices(loop, origins, set()))
    if not any(origins[value].weights for value in edits.free_values(loop) if value in origins):
        return None
    followed = [size for origin, size in sliced if not origin.computed_by]
    usual = _MOST_TRIPS if sum(followed) >= SMALL_STACK_BYTES else LONG_LOOP
    # A loop of one trip is only a call, whatever it does with its weights.
    most = min(usual if followed else 1, room // sum(1 for _ in mlir.walk(loop)))
    trips = _counted(loop, most)
    if trips is not None and len(trips) == 1:
        return trips
    if followed and trips != [] and not (trips and len(trips) <= most):
        reason = f"it has more than {most} trips" if trips else "its trips can't be counted"
        names = frozenset[str]().union(*(origin.weights for origin, _ in sliced))
        found.whole.append(WholeLoop(names, reason))
        return None
    for name in dict.fromkeys(origin.computed_by for origin, _ in sliced if origin.computed_by):
        own = (origin.weights for origin, _ in sliced if origin.computed_by == name)
        reason = f"they pass through {name} before a layer is taken from them"
        found.whole.append(WholeLoop(frozenset[str]().union(*own), reason))
    found.sliced.update(*(origin.weights for origin, _ in sliced if not origin.computed_by))
    return trips if followed else None


def _counted(loop: Op, most: int) -> list[Counters] | None:
    """Its trips, up to one more than the `most` that are of use. None if they aren't fixed."""
    condition, body = mlir.body(loop), stacks.loop_body(loop)
    if any(op.name not in scalars.ARITHMETIC for op in mlir.operations(condition)[:-1]):
        return None
    trips: list[Counters] = []
    carried = [scalars.Scalars().value(start) for start in loop.operands]
    arguments = [*condition.arguments, *body.arguments]
    while len(trips) <= max(most, 1):
        known = scalars.Scalars(dict(zip(arguments, carried * 2, strict=True)))
        if not (goes_on := known.value(edits.terminator(condition).operands[0])):
            return None if goes_on is None else trips
        trips.append(carried)
        carried = [known.value(value) for value in edits.terminator(body).operands]
    return trips


def _expand(loop: Op, trips: list[Counters], counters: set[Value]) -> list[Op]:
    """Replace a loop by copies of its body, and give those.

    Whatever one trip would otherwise hold as a constant of its own is marked to be hoisted and
    passed in, so that all the trips are the same program.
    """
    body, name = stacks.loop_body(loop), loop.attributes[edits.PROBE].value
    *ops, last = mlir.operations(body)
    point, carried, made = ir.InsertionPoint(loop), list(loop.operands), []
    changing = [n for n, value in enumerate(body.arguments) if last.operands[n] != value]
    for n in changing:
        start = edits.producer(carried[n])
        if start is not None and start.name in (constants.CONSTANT, "stablehlo.broadcast_in_dim"):
            copy = edits.clone(start, point, {})
            edits.discard(copy, edits.PROBE)
            copy.attributes[edits.HOIST] = ir.UnitAttr.get()
            carried[n] = copy.result
    for trip, known in enumerate(trips):
        for n in (n for n in changing if known[n] is not None):
            counter = constants.insert_constant(loop, f"dense<{known[n]}> : {carried[n].type}")
            counter.attributes[edits.HOIST] = ir.UnitAttr.get()
            counters.add(counter.result)
            carried[n] = counter.result
        values = dict(zip(body.arguments, carried, strict=True))
        for op in ops:
            made.append(copy := edits.clone(op, point, values))
            position = op.attributes[edits.PROBE].value
            copy.attributes[edits.PROBE] = ir.StringAttr.get(f"{name}.{trip}.{position}")
            copy.attributes[edits.TRIP] = ir.StringAttr.get(f"{name}.{trip}")
        carried = [values.get(value, value) for value in last.operands]
    edits.replace(loop, carried)
    return made
