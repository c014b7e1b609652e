"""Finding which values an integer input may take, from what the program does with it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir, stacks
from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Op, Value
from hloflow.spec.signature import Content

_VIEWS = op_names("broadcast_in_dim dynamic_broadcast_in_dim convert reshape")
_MOVES = op_names(
    "dynamic_reshape dynamic_slice real_dynamic_slice gather pad reverse slice transpose"
)
_FIRST_OPERAND_PASSES = _VIEWS | _MOVES | {"sdy.sharding_constraint"}
_ANY_OPERAND_PASSES = op_names("clamp concatenate maximum minimum")
_SCALINGS = op_names("multiply divide dot dot_general complex")
_ANGLES = op_names("sine cosine")


def index_limit(argument: Value) -> int | None:
    """The size of the smallest table that `argument` indexes, if it indexes any."""
    uses = (use for value in _reached(argument) for use in edits.users(value))
    limits = (limit for op, position in uses for limit in _limits(op, position))
    # An index into an axis that is taken whole is clamped to 0, whatever it is.
    return min((limit for limit in limits if limit > 1), default=None)


def content_of(argument: Value) -> Content | None:
    """Positions become angles. Segment ids are compared with each other, to mask the attention."""
    scaled = _reached(argument, _SCALINGS)
    if any(op.name in _ANGLES for value in scaled for op, _ in edits.users(value)):
        return "positions"
    own = _reached(argument)
    compared = (op for value in own for op, _ in edits.users(value) if _is_equality(op))
    return "segments" if any(own.issuperset(op.operands) for op in compared) else None


def _reached(argument: Value, through: Collection[str] = ()) -> set[Value]:
    """The values that are the argument, rearranged or passed `through` those ops."""
    pending, seen = [argument], {argument}
    while pending:
        for op, position in edits.users(pending.pop()):
            onward = op.results if op.name in through else _passed_on(op, position)
            reached = [value for value in onward if value not in seen]
            seen.update(reached)
            pending += reached
    return seen


def _is_equality(op: Op) -> bool:
    return op.name == "stablehlo.compare" and "EQ" in str(op.attributes["comparison_direction"])


def _passed_on(op: Op, position: int) -> list[Value]:
    name = op.name
    if name == "stablehlo.while":
        return [stacks.loop_body(op).arguments[position]]
    if name == "stablehlo.optimization_barrier":
        return [op.results[position]]
    passes = (
        name in _ANY_OPERAND_PASSES
        or (name in _FIRST_OPERAND_PASSES and not position)
        or (name == "stablehlo.select" and position > 0)
        or mlir.call_target(op) == "Sharding"
    )
    return list(op.results) if passes else []


def _limits(op: Op, position: int) -> Iterator[int]:
    if op.name in ("stablehlo.gather", "stablehlo.dynamic_gather") and position == 1:
        numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
        sizes = list(op.attributes["slice_sizes"]) if op.name == "stablehlo.gather" else None
        for axis in numbers.start_index_map:
            yield op.operands[0].type.shape[axis] - (sizes[axis] if sizes else 1) + 1
    elif op.name == "stablehlo.dynamic_slice" and position > 0:
        yield op.operands[0].type.shape[position - 1] - op.result.type.shape[position - 1] + 1
    elif op.name == "stablehlo.dynamic_update_slice" and position > 1:
        yield op.result.type.shape[position - 2] - op.operands[1].type.shape[position - 2] + 1
    elif _is_equality(op):
        other = edits.producer(op.operands[1 - position])
        while other is not None and other.name in _VIEWS:
            other = edits.producer(other.operands[0])
        if other is not None and other.name == "stablehlo.iota":
            yield other.result.type.shape[other.attributes["iota_dimension"].value]
