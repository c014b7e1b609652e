"""A half-precision program in f32 that never holds a weight in f32, whatever its width.

Its weights stay as they are stored, and a wide product upcasts a block of one at a time. A block
is still in the CPU's cache when it is multiplied, so this is as fast as having them all in f32.
"""

import math
from collections.abc import Collection, Sequence

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.rewrite import retype
from hloflow.ir.shard.dimensions import Product

BLOCK_ELEMENTS, FEWEST_ROWS = 1 << 20, 256

PASSED_AS = {"bfloat16": "uint16", "float16": "float16"}
"""XLA's CPU back end would upcast a whole bf16 weight before slicing it, so it gets the bits."""

_PRODUCT = """
func.func private @{name}(%other: {other}, %weight: {weight}) -> {result} {{
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %blank = stablehlo.constant dense<0.0> : {result}
  %ended:2 = stablehlo.while(%at = %zero, %made = %blank) : tensor<i32>, {result}
  cond {{
    %size = stablehlo.constant dense<{size}> : tensor<i32>
    %more = stablehlo.compare LT, %at, %size : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  }} do {{
    %narrow = stablehlo.dynamic_slice %weight, {taken}, sizes = {block_shape}
      : ({weight}, {taken_types}) -> {narrow}
    %wide = builtin.unrealized_conversion_cast %narrow : {narrow} to {wide}
    %block = stablehlo.transpose %wide, dims = {order} : ({wide}) -> {turned}
    %part = "stablehlo.dot_general"({operands}) {{{attributes}}} : ({operand_types}) -> {part}
    %more = stablehlo.dynamic_update_slice %made, %part, {put}
      : ({result}, {part}, {put_types}) -> {result}
    %rows = stablehlo.constant dense<{rows}> : tensor<i32>
    %next = stablehlo.add %at, %rows : tensor<i32>
    stablehlo.return %next, %more : tensor<i32>, {result}
  }}
  return %ended#1 : {result}
}}
"""
"""A last block that would overhang is moved back by both slices alike."""


def widen_in_blocks(program: bytes, weights: Collection[int]) -> bytes:
    """The arguments at `weights` are half-precision ones, and are to be `PASSED_AS`."""
    with mlir.parsed(program) as module:
        block = mlir.main_block(module)
        stored = {n: mlir.spec_of("a weight", block.arguments[n].type).dtype for n in weights}
        retype.widen(module)
        for position, dtype in stored.items():
            weight = block.arguments[position]
            narrow = mlir.tensor_type(PASSED_AS[dtype], shape_of(weight))
            cast = edits.change_type(weight, narrow, ir.InsertionPoint.at_block_begin(block))
            _follow(module, cast.result, weight, range(len(shape_of(weight))))
            edits.replace(cast, [_upcast(cast, weight)])
        edits.refresh_signature(mlir.main(module))
        return mlir.to_bytecode(module)


def _upcast(before: Op, narrow: Value) -> Value:
    wide = mlir.tensor_type("float32", shape_of(narrow))
    if element_of(narrow) == "f16":
        return edits.insert(before, "stablehlo.convert", [wide], [narrow]).result
    bits = mlir.tensor_type("uint32", shape_of(narrow))
    half = edits.insert(
        before, "stablehlo.constant", [bits], [], value=f"dense<16> : {bits}"
    ).result
    low = edits.insert(before, "stablehlo.convert", [bits], [narrow]).result
    high = edits.insert(before, "stablehlo.shift_left", [bits], [low, half]).result
    return edits.insert(before, "stablehlo.bitcast_convert", [wide], [high]).result


def _follow(module: Module, wide: Value, narrow: Value, order: Sequence[int]) -> None:
    """`wide` is `narrow`, upcast and transposed by `order`. Its users may do with less."""
    untouched = list(order) == sorted(order)
    for user, side in edits.users(wide):
        if not any(map(edits.is_used, user.results)):
            continue
        if user.name == "stablehlo.convert" and user.result.type == wide.type:
            _follow(module, user.result, narrow, order)
        elif user.name == "stablehlo.transpose":
            _follow(module, user.result, narrow, [order[d] for d in user.attributes["permutation"]])
        elif user.name in ("stablehlo.reshape", "stablehlo.gather") and untouched and not side:
            shape, kept = shape_of(user.result), {n: user.attributes[n] for n in user.attributes}
            operands = [narrow, *list(user.operands)[1:]]
            moved = edits.insert(user, user.name, [reshaped_type(narrow, shape)], operands, **kept)
            _follow(module, user.result, moved.result, range(len(shape)))
            user.result.replace_all_uses_with(_upcast(user, moved.result))
        elif user.name == "stablehlo.dot_general":
            _in_blocks(module, user, side, narrow, order)


def _in_blocks(module: Module, op: Op, side: int, narrow: Value, order: Sequence[int]) -> None:
    product, shape, other = Product.of(op), shape_of(op.operands[side]), op.operands[1 - side]
    axis = max(product.free[side], key=shape.__getitem__, default=None)
    if axis is None or element_of(op.result) != "f32" or not math.prod(shape):
        return
    rows = max(BLOCK_ELEMENTS * shape[axis] // math.prod(shape), FEWEST_ROWS)
    if 2 * rows > shape[axis]:
        return
    made_axis, stored_axis = product.result_dimension(side, axis), order[axis]

    def along(sizes: list[int], at: object, size: object, rest: object = None) -> list[object]:
        return [size if d == at else rest or each for d, each in enumerate(sizes)]

    def typed(like: Value, sizes: list[object]) -> str:
        return f"tensor<{'x'.join(map(str, sizes))}x{element_of(like)}>"

    stored, made = shape_of(narrow), shape_of(op.result)
    block, turned = along(stored, stored_axis, rows), typed(op.result, along(shape, axis, rows))
    operands = [("%block", turned), ("%other", str(other.type))][:: -1 if side else 1]
    name = f"hloflow.blocks{len(mlir.functions(module))}"
    text = _PRODUCT.format(
        name=name,
        other=other.type,
        weight=narrow.type,
        result=op.result.type,
        size=shape[axis],
        rows=rows,
        block_shape=block,
        narrow=typed(narrow, block),
        wide=typed(op.result, block),
        order=list(order),
        turned=turned,
        part=typed(op.result, along(made, made_axis, rows)),
        taken=", ".join(map(str, along(stored, stored_axis, "%at", "%zero"))),
        taken_types=", ".join(["tensor<i32>"] * len(stored)),
        put=", ".join(map(str, along(made, made_axis, "%at", "%zero"))),
        put_types=", ".join(["tensor<i32>"] * len(made)),
        operands=", ".join(operand for operand, _ in operands),
        operand_types=", ".join(kind for _, kind in operands),
        attributes=", ".join(f"{key} = {op.attributes[key]}" for key in op.attributes),
    )
    written = mlir.parse(text.encode())
    function = mlir.functions(written)[name].clone(ip=ir.InsertionPoint(module.body)).operation
    [cast] = mlir.find(function, "builtin.unrealized_conversion_cast")
    edits.replace(cast, [_upcast(cast, cast.operands[0])])
    call = edits.insert(op, "func.call", [op.result.type], [other, narrow], callee=f"@{name}")
    op.result.replace_all_uses_with(call.result)  # XLA drops what is then unused.
