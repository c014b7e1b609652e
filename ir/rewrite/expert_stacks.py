"""One expert's weight, where a program takes the stack of them all.

The ops between the arguments and a product, such as those that decode a weight, are made again for
one row of each stack, so that the other experts' weights are never computed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.codes import Codes, is_decoding
from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Module, Op, Value, reshaped_type, shape_of
from hloflow.ir.shard.dimensions import Product
from hloflow.spec import digests
from hloflow.spec.wiring import Operand, StagedFunction

Row = Callable[[Value], Value]
"""Gives one row of a stack, without the first axis."""

_KEEP_ROWS = op_names(
    "add and bitcast_convert convert multiply reshape shift_left shift_right_logical slice subtract"
)


def _stacked_operands(op: Op) -> list[int] | None:
    """Those whose first axis is the result's. None if a row depends on any other row of them."""
    lead, own = shape_of(op.results[0])[:1], range(len(op.operands))
    same = [at for at in own if shape_of(op.operands[at])[:1] == lead]
    if op.name in _KEEP_ROWS:
        return same if len(same) == len(own) else None
    if op.name == "stablehlo.transpose":
        return None if op.attributes["permutation"][0] else same
    if op.name == "stablehlo.broadcast_in_dim":
        axes = list(op.attributes["broadcast_dimensions"])
        return [] if 0 not in axes else same if axes[0] == 0 else None
    if op.name == "stablehlo.iota":
        return [] if mlir.attribute(op, "iota_dimension") else None
    if op.name == "stablehlo.gather":
        numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
        if 0 in numbers.offset_dims or not numbers.index_vector_dim:
            return None
        batches = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        return [0, 1] if batches == ([0], [0]) else None if batches[0] else [1]
    return None


def stacks_behind(weight: Value) -> Iterator[Value]:
    """The values that it is made from row by row, as far back as that goes."""
    op = edits.producer(weight)
    if op is not None and is_decoding(op):
        taken = list(Codes.of(op).with_rows.values())
    elif op is not None and (own := _stacked_operands(op)) is not None:
        taken = [op.operands[at] for at in own]
    else:
        yield weight
        return
    for each in taken:
        yield from stacks_behind(each)


def one_of(weight: Value, row: Row) -> Value:
    """What `row(weight)` would give, from that row of the `stacks_behind` it."""
    op, rest = edits.producer(weight), shape_of(weight)[1:]
    if op is not None and is_decoding(op):
        codes = Codes.of(op).one(lambda part: one_of(part, row))
        return stablehlo.convert(reshaped_type(weight, rest), codes.decoded())
    if op is None or (own := _stacked_operands(op)) is None:
        return row(weight)
    if op.name == "stablehlo.convert":
        return stablehlo.convert(reshaped_type(weight, rest), one_of(op.operands[0], row))
    # With a first axis of one, the op's attributes still hold.
    taken = [_lifted(one_of(v, row)) if at in own else v for at, v in enumerate(op.operands)]
    changed = {}
    if op.name == "stablehlo.slice":
        limits = list(op.attributes["limit_indices"])
        changed["limit_indices"] = ir.DenseI64ArrayAttr.get([1, *limits[1:]])
    made = edits.remade(op, reshaped_type(weight, [1, *rest]), taken, **changed)
    return edits.reshape(made, rest)


def _lifted(row: Value) -> Value:
    return edits.reshape(row, [1, *shape_of(row)])


def is_for_each(op: Op) -> bool:
    """Whether it multiplies experts x tokens x features by a matrix for each expert."""
    if op.name != "stablehlo.dot_general" or any(len(shape_of(v)) != 3 for v in op.operands):
        return False
    product = Product.of(op)
    return product.batch == ([0], [0]) and product.contracted[0] == [2]


def taken_apart(
    function: StagedFunction,
    programs: dict[str, bytes],
    wanted: Callable[[Operand], bool] = lambda _: True,
) -> StagedFunction:
    """With an argument for each weight of the `wanted` stacks. This adds to `programs`."""
    keys: dict[object, str] = {}
    stages = []
    for stage in function.stages:
        stacks = {at: a for at, a in stage.weights.items() if a.count and wanted(a)}
        if stacks and (use := (stage.program, *stacks)) not in keys:
            with mlir.parsed(programs[stage.program]) as module:
                _take_apart(module, stacks)
                program = mlir.to_portable(module)
            keys[use] = digests.digest(program)[:32]
            programs[keys[use]] = program
        kept = [a for at, a in enumerate(stage.arguments) if at not in stacks]
        kept += (Operand(kind="weight", name=name) for a in stacks.values() for name in a.names)
        key = keys[use] if stacks else stage.program
        stages.append(stage.replace(program=key, arguments=tuple(kept)))
    return function.replace(stages=tuple(stages))


def _take_apart(module: Module, positions: Collection[int]) -> None:
    """The arguments at these positions go, and their rows are added last, in the same order.

    Only a checkpoint's programs take stacks, and none of their ops has a side effect.
    """
    main, block = mlir.main(module), mlir.main_block(module)
    kept = [each for at, each in enumerate(edits.argument_attributes(main)) if at not in positions]
    rows: dict[Value, list[Value]] = {}
    for stack in (block.arguments[at] for at in positions):
        count, *shape = shape_of(stack)
        typed, nowhere = reshaped_type(stack, shape), ir.Location.unknown()
        rows[stack] = [block.add_argument(typed, nowhere) for _ in range(count)]
    for op in filter(is_for_each, mlir.operations(block)):
        if rows.keys() >= set(stacks_behind(op.operands[1])):
            with ir.InsertionPoint(op), op.location:
                each = [_product(op, rows, n) for n in range(shape_of(op.result)[0])]
                edits.replace(op, [stablehlo.concatenate(list(map(_lifted, each)), 0)])
    for op in reversed(mlir.operations(block)[:-1]):  # No pass would drop an unused composite.
        if not any(map(edits.is_used, op.results)):
            op.erase()
    with ir.InsertionPoint.at_block_begin(block):
        for stack in filter(edits.is_used, rows):
            stack.replace_all_uses_with(stablehlo.concatenate(list(map(_lifted, rows[stack])), 0))
    for position in sorted(positions, reverse=True):
        block.erase_argument(position)
    edits.refresh_signature(main, kept)
    mlir.run_passes(module, "cse,symbol-dce")


def _product(op: Op, rows: dict[Value, list[Value]], expert: int) -> Value:
    """One expert's, in the form that `routing.py` recognises."""
    tokens, (_, *shape) = op.operands[0], shape_of(op.operands[0])
    spread = edits.made_by(tokens, "broadcast_in_dim")
    if (
        spread
        and shape_of(spread.operands[0]) == shape
        and list(spread.attributes["broadcast_dimensions"]) == [1, 2]
    ):
        own = spread.operands[0]
    else:
        cut = stablehlo.slice(tokens, [expert, 0, 0], [expert + 1, *shape], [1, 1, 1])
        own = edits.reshape(cut, shape)
    weight = one_of(op.operands[1], lambda stack: rows[stack][expert])
    numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [Product.of(op).contracted[1][0] - 1])
    made = reshaped_type(op.result, shape_of(op.result)[1:])
    return edits.remade(op, made, [own, weight], dot_dimension_numbers=numbers)
