"""Small edits and questions that the passes over a source's module share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import mlir
from hloflow.ir.mlir import Module, Op, Type, Value
from hloflow.ir.scan.skeleton import Shape
from hloflow.spec import dtypes

PROBE = "hloflow.probe"
CONTROL_FLOW = ("stablehlo.while", "stablehlo.if", "stablehlo.case")
"""The ops whose regions may use any value from outside."""

Attributes = dict[str, Any]


def producer(value: Value) -> Op | None:
    """The op whose result `value` is; None for a block's argument."""
    return None if isinstance(value, ir.BlockArgument) else value.owner.operation


def users(value: Value) -> list[tuple[Op, int]]:
    return [(use.owner.operation, use.operand_number) for use in value.uses]


def is_used(value: Value) -> bool:
    return next(iter(value.uses), None) is not None


def terminator(block: Any) -> Op:
    return block.operations[-1].operation


def static_type(value_type: Type) -> tuple[str, Shape] | None:
    """The element type and shape of a plain tensor type whose dimensions are all known."""
    if not isinstance(value_type, ir.RankedTensorType) or not value_type.has_static_shape:
        return None
    dtype = dtypes.BY_MLIR.get(str(value_type.element_type))
    return (dtype.name, tuple(value_type.shape)) if dtype and not value_type.encoding else None


def insert(before: Op, name: str, results: Sequence[Type], operands: Sequence[Value]) -> Op:
    made = ir.Operation.create(
        name, list(results), list(operands), loc=before.location, ip=ir.InsertionPoint(before)
    )
    return made.operation


def new_token(before: Op, after: Sequence[Value] = ()) -> Value:
    return insert(before, "stablehlo.after_all", [mlir.token_type()], after).result


def replace(op: Op, values: Sequence[Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def with_nested(op: Op) -> Iterator[Op]:
    yield op
    if len(op.regions):
        yield from mlir.walk(op)


def free_values(op: Op) -> list[Value]:
    """What `op` uses from outside itself: its operands, and what its regions capture."""
    if not len(op.regions):
        return list(op.operands)
    used: dict[Value, None] = {}
    inner: set[Value] = set()
    for nested in with_nested(op):
        used.update(dict.fromkeys(nested.operands))
        inner.update(nested.results)
        for region in nested.regions:
            for block in region.blocks:
                inner.update(block.arguments)
    return [value for value in used if value not in inner]


def clone(op: Op, point: Any, values: dict[Value, Value]) -> Op:
    """Copy `op` to an insertion point, renaming by `values`, to which its results are added."""
    copy = op.clone(ip=point).operation
    for nested in with_nested(copy):
        operands = nested.operands
        for index, operand in enumerate(operands):
            if operand in values:
                operands[index] = values[operand]
    values.update(zip(op.results, copy.results, strict=True))
    return copy


def module_of(ops: Iterable[Op], taken: Iterable[Value], returned: Iterable[Value]) -> Module:
    """A module whose `main` runs copies of these ops."""
    module = ir.Module.parse("func.func public @main() { return }")
    main = mlir.functions(module)[mlir.ENTRY]
    block = mlir.body(main)
    end = terminator(block)
    values = {value: block.add_argument(value.type, ir.Location.unknown()) for value in taken}
    for op in ops:
        copy = clone(op, ir.InsertionPoint(end), values)
        if PROBE in copy.attributes:
            del copy.attributes[PROBE]
    insert(end, "func.return", [], [values[value] for value in returned])
    end.erase()
    refresh_signature(main)
    return module


def _attributes(function: Op, key: str, count: int) -> list[Attributes]:
    if key not in function.attributes:
        return [{} for _ in range(count)]
    return [{named.name: named.attr for named in entry} for entry in function.attributes[key]]


def argument_attributes(function: Op) -> list[Attributes]:
    return _attributes(
        function, "arg_attrs", len(function.attributes["function_type"].value.inputs)
    )


def result_attributes(function: Op) -> list[Attributes]:
    count = len(function.attributes["function_type"].value.results)
    return _attributes(function, "res_attrs", count)


def refresh_signature(
    function: Op,
    arguments: Sequence[Attributes] | None = None,
    results: Sequence[Attributes] | None = None,
) -> None:
    """Make a function's type that of its body. Arguments past `arguments` get no attributes."""
    block = mlir.body(function)
    padded = list(argument_attributes(function) if arguments is None else arguments)
    padded += [{}] * (len(block.arguments) - len(padded))
    for key, listed in (("arg_attrs", padded), ("res_attrs", results)):
        if listed is not None and any(listed):
            function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(a) for a in listed])
        elif listed is not None and key in function.attributes:
            del function.attributes[key]
    returned = [value.type for value in terminator(block).operands]
    mlir.set_signature(function, [argument.type for argument in block.arguments], returned)


def name_in(location: Any) -> str | None:
    """The name that a location gives, if any."""
    for _ in range(16):
        if isinstance(location, ir.NameLoc):
            try:
                return str(location.name_str) or None
            except UnicodeDecodeError:
                return None
        if isinstance(location, ir.CallSiteLoc):
            location = location.callee
        elif isinstance(location, ir.FusedLoc) and location.locations:
            location = location.locations[-1]
        else:
            break
    return None
