"""Taking tuples out of a function's signature, and out of its body where they are only built."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Op, Type, Value


def unpack(before: Op, value: Value) -> list[Value]:
    """A tuple's leaves, in order, or else the value itself."""
    if not mlir.is_tuple(value.type):
        return [value]
    leaves: list[Value] = []
    for number, member in enumerate(mlir.members(value.type)):
        name, index = "stablehlo.get_tuple_element", f"{number} : i32"
        leaves += unpack(before, edits.insert(before, name, [member], [value], index=index).result)
    return leaves


def flatten_signature(function: Op) -> None:
    """Replace each tuple argument and result by its leaves, in order."""
    block = mlir.body(function)
    last = edits.terminator(block)
    old = list(block.arguments)
    if not any(mlir.is_tuple(value.type) for value in (*old, *last.operands)):
        return
    first = block.operations[0].operation
    arguments: list[edits.Attributes] = []
    results: list[edits.Attributes] = []

    def take(value_type: Type, location: Any, attributes: edits.Attributes) -> Value:
        if not mlir.is_tuple(value_type):
            arguments.append(attributes)
            return block.add_argument(value_type, location)
        name = edits.name_in(location)
        leaves = [
            take(member, ir.Location.name(f"{name}[{index}]") if name else location, {})
            for index, member in enumerate(mlir.members(value_type))
        ]
        return edits.insert(first, "stablehlo.tuple", [value_type], leaves).result

    def give(value: Value, attributes: edits.Attributes) -> list[Value]:
        leaves = unpack(last, value)
        results.extend([{}] * len(leaves) if mlir.is_tuple(value.type) else [attributes])
        return leaves

    for argument, attributes in zip(old, edits.argument_attributes(function), strict=True):
        argument.replace_all_uses_with(take(argument.type, argument.location, attributes))
    for _ in old:
        block.erase_argument(0)
    pairs = zip(list(last.operands), edits.result_attributes(function), strict=True)
    edits.set_returned(block, (leaf for pair in pairs for leaf in give(*pair)))
    edits.refresh_signature(function, arguments, results)
    fold_tuples(function)


def fold_tuples(function: Op) -> None:
    """Use a tuple's member directly where the op that builds the tuple is known."""
    for op in mlir.find(function, "stablehlo.get_tuple_element"):
        source = edits.producer(op.operands[0])
        if source is not None and source.name == "stablehlo.tuple":
            edits.replace(op, [source.operands[op.attributes["index"].value]])
    for op in reversed(mlir.find(function, "stablehlo.tuple")):
        if not edits.is_used(op.result):
            op.erase()
