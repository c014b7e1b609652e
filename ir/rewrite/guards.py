"""A program can't raise an error, so for inputs that it must refuse it gives NaN instead."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Module, Value
from hloflow.spec import dtypes

_GROWING = op_names("add subtract multiply")


def refuse_inputs(
    module: Module, limits: Mapping[int, int], reports: int, spared: Collection[int]
) -> None:
    """Give no answer if an argument is outside 0 to its limit, or a report isn't 0.

    The last so many results are `reports`, and are dropped. The `spared` ones stay as they are.
    """
    block = mlir.main_block(module)
    end = edits.terminator(block)
    count = len(end.operands) - reports
    with ir.InsertionPoint(end), end.location:
        faults = [_compare(report, "NE", 0) for report in list(end.operands)[count:]]
        for position, limit in limits.items():
            given = block.arguments[position]
            narrow = mlir.element_of(given) not in ("i64", "ui64", "ui32") and limit < 2**31
            values = edits.convert(given, "int32" if narrow else "int64")
            faults += [_compare(values, "LT", 0), _compare(values, "GE", limit)]
        results = _unless(faults, list(end.operands)[:count], spared)
    edits.set_returned(block, results)
    edits.refresh_signature(
        mlir.main(module), results=edits.result_attributes(mlir.main(module))[:count]
    )


def refuse_overflow(module: Module, unbounded: Collection[int], spared: Collection[int]) -> None:
    """Give no answer if 64-bit arithmetic on the `unbounded` arguments leaves int32's range."""
    block = mlir.main_block(module)
    end = edits.terminator(block)
    with ir.InsertionPoint(end), end.location:
        estimates = list(_estimates(block, {block.arguments[position] for position in unbounded}))
        faults = [_compare(stablehlo.abs(value), "GE", 2**31) for value in estimates]
        results = _unless(faults, list(end.operands), spared)
    edits.set_returned(block, results)


def _estimates(block: ir.Block, unbounded: set[Value]) -> Iterator[Value]:
    """Each 64-bit integer that may be larger than what it is made from, computed in f32."""
    for op in mlir.operations(block):
        if unbounded.isdisjoint(edits.free_values(op)):
            continue
        unbounded.update(op.results)
        if len(op.results) != 1 or not str(op.result.type).endswith("i64>"):
            continue
        if op.name in _GROWING:
            operands = [edits.convert(operand, "float32") for operand in op.operands]
            yield edits.remade(op, operands[0].type, operands)
        elif op.name == "stablehlo.convert" and "f" in mlir.element_of(op.operands[0]):
            yield edits.convert(op.operands[0], "float32")


def _unless(faults: Sequence[Value], results: list[Value], spared: Collection[int]) -> list[Value]:
    if not faults:
        return results
    failed = _compare(functools.reduce(stablehlo.maximum, map(_any, faults)), "GT", 0)
    return [
        result if position in spared or mlir.is_token(result.type) else _blank(result, failed)
        for position, result in enumerate(results)
    ]


def _blank(result: Value, failed: Value) -> Value:
    """If `failed`: NaN, false, or an integer at the far end of its range."""
    dtype = dtypes.BY_MLIR[mlir.element_of(result)]
    if dtype.inexact:
        factor = stablehlo.select(failed, _scalar("0x7FC00000", "f32"), _scalar("1.0", "f32"))
        return stablehlo.multiply(result, _spread(edits.convert(factor, dtype.name), result))
    far = {"int": -(2 ** (min(dtype.bits, 32) - 1)), "uint": 2 ** min(dtype.bits, 31) - 1}
    return stablehlo.select(
        _spread(failed, result), edits.full(result, far.get(dtype.kind, 0)), result
    )


def _scalar(text: str, element: str) -> Value:
    return stablehlo.constant(ir.Attribute.parse(f"dense<{text}> : tensor<{element}>"))


def _spread(scalar: Value, like: Value) -> Value:
    return stablehlo.broadcast_in_dim(mlir.reshaped_type(scalar, mlir.shape_of(like)), scalar, [])


def _compare(values: Value, direction: str, number: int) -> Value:
    element = mlir.element_of(values)
    other = _spread(_scalar(f"{number}.0" if element == "f32" else str(number), element), values)
    return stablehlo.compare(values, other, stablehlo.ComparisonDirectionAttr.get(direction))


def _any(truths: Value) -> Value:
    """1 or 0, as an int32, which every format can reduce."""
    ones, scalar = edits.convert(truths, "int32"), mlir.tensor_type("int32", [])
    if not (axes := list(range(len(mlir.shape_of(ones))))):
        return ones
    op = stablehlo.ReduceOp([scalar], [ones], [edits.number(0)], axes)
    with ir.InsertionPoint(body := op.body.blocks.append(scalar, scalar)):
        stablehlo.return_([stablehlo.maximum(*body.arguments)])
    return op.result
