"""Small edits and queries that the passes over a source's module share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import mlir
from hloflow.ir.mlir import Module, Op, Type, Value

PROBE = "hloflow.probe"
HOIST, SINK = "hloflow.hoist", "hloflow.sink"
"""Marks for the cutter, on ops that belong to no layer.

A hoisted op runs as soon as its operands exist, and a sunk one only where its result is used.
"""
TRIP = "hloflow.trip"
"""Which trip of which unrolled loop an op is from."""
MARKS = (PROBE, HOIST, SINK, TRIP)
CONTROL_FLOW = ("stablehlo.while", "stablehlo.if", "stablehlo.case")
"""The ops whose regions may use any value from outside."""

Attributes = dict[str, Any]


def producer(value: Value) -> Op | None:
    """The op whose result `value` is; None for a block's argument."""
    return None if isinstance(value, ir.BlockArgument) else value.owner.operation


def trip_of(op: Op) -> str:
    return str(mlir.attribute(op, TRIP) or "")


def users(value: Value) -> list[tuple[Op, int]]:
    return [(use.owner.operation, use.operand_number) for use in value.uses]


def is_used(value: Value) -> bool:
    return next(iter(value.uses), None) is not None


def terminator(block: Any) -> Op:
    return block.operations[-1].operation


def insert(
    before: Op, name: str, results: Sequence[Type], operands: Sequence[Value], /, **attributes: Any
) -> Op:
    """An attribute may be given as its text."""
    given = {k: ir.Attribute.parse(a) if isinstance(a, str) else a for k, a in attributes.items()}
    where = {"loc": before.location, "ip": ir.InsertionPoint(before)}
    return ir.Operation.create(name, list(results), list(operands), given, **where).operation


def change_type(value: Value, new: Type, point: Any, location: Any = None) -> Op:
    """Give a value another type, and its users a conversion to the old one, made at `point`."""
    convert = ir.Operation.create(
        "stablehlo.convert", [value.type], [value], loc=location, ip=point
    )
    value.replace_all_uses_except(convert.result, convert)
    value.set_type(new)
    return convert


def set_returned(block: Any, values: Iterable[Value], name: str = "func.return") -> None:
    end = terminator(block)
    insert(end, name, [], list(values))
    end.erase()


def discard(op: Op, *attributes: str) -> None:
    for name in attributes:
        if name in op.attributes:
            del op.attributes[name]


def rename(module: Module, function: Op, new: str) -> None:
    for user in mlir.functions(module).values():
        ir.SymbolTable.replace_all_symbol_uses(function.attributes["sym_name"].value, new, user)
    function.attributes["sym_name"] = ir.StringAttr.get(new)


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
        inner.update(mlir.defined_by(nested))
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
    block = mlir.main_block(module)
    point = ir.InsertionPoint(terminator(block))
    values = {value: block.add_argument(value.type, ir.Location.unknown()) for value in taken}
    for op in ops:
        discard(clone(op, point, values), PROBE)
    set_returned(block, (values[value] for value in returned))
    refresh_signature(mlir.main(module))
    return module


def _attributes(function: Op, key: str, types: Sequence[Type]) -> list[Attributes]:
    if key not in function.attributes:
        return [{} for _ in types]
    return [{named.name: named.attr for named in entry} for entry in function.attributes[key]]


def argument_attributes(function: Op) -> list[Attributes]:
    return _attributes(function, "arg_attrs", mlir.signature(function).inputs)


def result_attributes(function: Op) -> list[Attributes]:
    return _attributes(function, "res_attrs", mlir.signature(function).results)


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
        elif listed is not None:
            discard(function, key)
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


def remade(op: Op, result: Type, operands: Sequence[Value], **changed: Any) -> Value:
    """An op of the same kind and attributes, on other operands."""
    attributes = {name: op.attributes[name] for name in op.attributes}
    return ir.Operation.create(op.name, [result], list(operands), attributes | changed).result


def reshape(value: Value, shape: Sequence[int]) -> Value:
    return stablehlo.reshape(mlir.reshaped_type(value, shape), value)


def convert(value: Value, dtype: str) -> Value:
    wanted = mlir.tensor_type(dtype, mlir.shape_of(value))
    return value if value.type == wanted else stablehlo.convert(wanted, value)


def number(value: int) -> Value:
    return stablehlo.constant(ir.Attribute.parse(f"dense<{value}> : tensor<i32>"))


def full(like: Value, value: int) -> Value:
    one = stablehlo.convert(mlir.reshaped_type(like, []), number(value))
    return stablehlo.broadcast_in_dim(like.type, one, [])


def at(value: Value, index: Sequence[Value]) -> Value:
    """`value[index]`"""
    rest = mlir.shape_of(value)[len(index) :]
    starts = [*index, *(number(0) for _ in rest)]
    return reshape(stablehlo.dynamic_slice(value, starts, [1] * len(index) + rest), rest)


def loop(first: Value, end: Value, value: Value, step: Callable[[Value, Value], Value]) -> Value:
    """`value` after a `step` for each number from `first` up to `end`."""
    types = [first.type, value.type]
    op = stablehlo.WhileOp(types, [first, value])
    with ir.InsertionPoint(test := op.cond.blocks.append(*types)):
        below = stablehlo.ComparisonDirectionAttr.get("LT")
        stablehlo.return_([stablehlo.compare(test.arguments[0], end, below)])
    with ir.InsertionPoint(body := op.body.blocks.append(*types)):
        stablehlo.return_([stablehlo.add(body.arguments[0], number(1)), step(*body.arguments)])
    return op.results[1]


def fill(count: int, result: Type, step: Callable[[Value, Value], Value]) -> Value:
    """Zeros of that type, after so many steps."""
    zero = stablehlo.convert(ir.RankedTensorType.get([], result.element_type), number(0))
    return loop(number(0), number(count), stablehlo.broadcast_in_dim(result, zero, []), step)


def made_by(value: Value, name: str) -> Op | None:
    op = producer(value)
    return op if op is not None and op.name == f"stablehlo.{name}" else None
