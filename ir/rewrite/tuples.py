"""Taking tuples out of a function's signature, and out of its body where they are only built."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import editing, mlir
from hloflow.ir.mlir import Op, Type, Value


def _members(tuple_type: Type) -> list[Type]:
    return [tuple_type.get_type(index) for index in range(tuple_type.num_types)]


def unpack(before: Op, value: Value) -> list[Value]:
    """A tuple's leaves, in order, or else the value itself."""
    if not isinstance(value.type, ir.TupleType):
        return [value]
    leaves: list[Value] = []
    for index in range(value.type.num_types):
        member = [value.type.get_type(index)]
        element = editing.insert(before, "stablehlo.get_tuple_element", member, [value])
        element.attributes["index"] = ir.Attribute.parse(f"{index} : i32")
        leaves += unpack(before, element.result)
    return leaves


def flatten_signature(function: Op) -> None:
    """Replace each tuple argument and result by its leaves, in order."""
    block = mlir.body(function)
    last = editing.terminator(block)
    old = list(block.arguments)
    if not any(isinstance(value.type, ir.TupleType) for value in (*old, *last.operands)):
        return
    first = block.operations[0].operation
    arguments: list[editing.Attributes] = []
    results: list[editing.Attributes] = []

    def take(value_type: Type, location: Any, attributes: editing.Attributes) -> Value:
        if not isinstance(value_type, ir.TupleType):
            arguments.append(attributes)
            return block.add_argument(value_type, location)
        name = editing.name_in(location)
        leaves = [
            take(member, ir.Location.name(f"{name}[{index}]") if name else location, {})
            for index, member in enumerate(_members(value_type))
        ]
        return editing.insert(first, "stablehlo.tuple", [value_type], leaves).result

    def give(value: Value, attributes: editing.Attributes) -> list[Value]:
        leaves = unpack(last, value)
        results.extend([{}] * len(leaves) if isinstance(value.type, ir.TupleType) else [attributes])
        return leaves

    for argument, attributes in zip(old, editing.argument_attributes(function), strict=True):
        argument.replace_all_uses_with(take(argument.type, argument.location, attributes))
    for _ in old:
        block.erase_argument(0)
    pairs = zip(list(last.operands), editing.result_attributes(function), strict=True)
    returned = [leaf for value, attributes in pairs for leaf in give(value, attributes)]
    editing.insert(last, "func.return", [], returned)
    last.erase()
    editing.refresh_signature(function, arguments, results)
    fold_tuples(function)


def fold_tuples(function: Op) -> None:
    """Use a tuple's member directly where the tuple is built in sight."""
    built = []
    for op in list(mlir.walk(function)):
        if op.name == "stablehlo.tuple":
            built.append(op)
        elif op.name == "stablehlo.get_tuple_element":
            source = editing.producer(op.operands[0])
            if source is not None and source.name == "stablehlo.tuple":
                editing.replace(op, [source.operands[op.attributes["index"].value]])
    for op in reversed(built):
        if not editing.is_used(op.result):
            op.erase()
