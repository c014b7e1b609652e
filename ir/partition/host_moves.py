"""Finding what a reference's host does to weights itself, so that no piece takes a whole stack.

Like the pieces, this shares nothing with the code that cuts a bundle's stages.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir, scalars, stacks
from hloflow.ir.mlir import Op, Value, reshaped_type, shape_of
from hloflow.ir.shard.dimensions import Product
from hloflow.spec import dtypes
from hloflow.spec.dataflow import Move


def bytes_of(value: Value) -> int:
    return dtypes.byte_size(*typed) if (typed := mlir.static_type(value.type)) else 0


class HostMoves:
    """It edits the function: see `_prepare`."""

    def __init__(
        self, block: Any, weights: set[Value], budget: int, loops: Collection[str]
    ) -> None:
        self.weights = set(weights)
        """With all that only moves or casts them."""
        self.loops: set[Op] = set()
        """Those that the host drives."""
        self._budget, self._names = budget, loops
        self._prepare(block, "")

    def _prepare(self, block: Any, prefix: str) -> None:
        """Name each op, drop what does nothing to a weight, and split products by large ones."""
        ops = mlir.operations(block)[:-1]
        for position, op in enumerate(ops):
            if prefix or edits.PROBE not in op.attributes:
                op.attributes[edits.PROBE] = ir.StringAttr.get(str(position))
        for op in ops:
            name, takes = prefix + mlir.attribute(op, edits.PROBE), list(op.operands)
            if op.name == "stablehlo.while" and name in self._names:
                body = stacks.loop_body(op)
                carried = zip(body.arguments, takes, strict=True)
                self.weights.update(inner for inner, start in carried if start in self.weights)
                self.loops.add(op)
                self._prepare(body, f"{name}.")
            elif self.weights.isdisjoint(takes):
                continue
            elif op.name == stacks.BARRIER or stacks.is_annotation(op):
                edits.replace(op, takes)
            elif takes[0] in self.weights and _move(op):
                self.weights.add(op.result)
            elif op.name in ("stablehlo.dot_general", "stablehlo.gather"):
                self._in_blocks(op)

    def move_of(self, op: Op) -> Move | None:
        """Smaller weights that are taken whole are moved by XLA, which is quicker."""
        if not len(op.operands) or len(op.results) != 1:
            return None
        source = op.operands[0]
        if op.result in self.weights:
            large = max(bytes_of(source), bytes_of(op.result)) > self._budget
            return (
                _move(op) if large or op.name in stacks.SLICES or self._is_cut(op.result) else None
            )
        is_carried = op.parent in self.loops and edits.producer(source) is None
        return _move(op) if is_carried and op.name == "stablehlo.dynamic_slice" else None

    def _is_cut(self, weight: Value) -> bool:
        return any(
            op.name in stacks.SLICES
            or op in self.loops
            or (len(op.results) == 1 and op.result in self.weights and self._is_cut(op.result))
            for op, _ in edits.users(weight)
        )

    def _in_blocks(self, op: Op) -> None:
        """Each block of columns gives its own part of the result, so no value changes."""
        side = max((0, 1), key=lambda n: (op.operands[n] in self.weights, bytes_of(op.operands[n])))
        weight = op.operands[side]
        count, shape = math.ceil(bytes_of(weight) / self._budget), shape_of(weight)
        if count < 2 or not mlir.static_type(op.result.type) or not (axes := _passing(op, side)):
            return
        axis = max(axes, key=shape.__getitem__)
        size, parts = math.ceil(shape[axis] / count), []
        with ir.InsertionPoint(op), op.location:
            for start in range(0, shape[axis], size):
                taken = min(size, shape[axis] - start)
                starts = _with([0] * len(shape), axis, start)
                block = stablehlo.slice(
                    weight, starts, _with(shape, axis, start + taken), [1] * len(shape)
                )
                self.weights.add(block)
                made = reshaped_type(op.result, _with(shape_of(op.result), axes[axis], taken))
                changed = {}
                if op.name == "stablehlo.gather":
                    sizes = _with(list(op.attributes["slice_sizes"]), axis, taken)
                    changed["slice_sizes"] = ir.DenseI64ArrayAttr.get(sizes)
                parts.append(
                    edits.remade(op, made, _with(list(op.operands), side, block), **changed)
                )
                edits.discard(parts[-1].owner, edits.PROBE)
            joined = stablehlo.concatenate(parts, axes[axis])
        joined.owner.attributes[edits.PROBE] = op.attributes[edits.PROBE]
        edits.replace(op, [joined])


def _with(items: list[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def _passing(op: Op, side: int) -> dict[int, int]:
    """The axes of an operand that a product or a lookup passes on whole, and what they become."""
    if op.name == "stablehlo.dot_general":
        product = Product.of(op)
        made = ((axis, product.result_dimension(side, axis)) for axis in product.free[side])
        return {axis: place for axis, place in made if isinstance(place, int)}
    if side:
        return {}
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    shape, sizes = shape_of(op.operands[0]), list(op.attributes["slice_sizes"])
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = zip((n for n in range(len(shape)) if n not in dropped), numbers.offset_dims, strict=True)
    return {n: to for n, to in kept if sizes[n] == shape[n] and n not in numbers.start_index_map}


def _move(op: Op) -> Move | None:
    """A start that isn't a constant is None."""
    if op.name not in stacks.SLICES and not stacks.rearranges(op):
        return None
    before, after = mlir.static_type(op.operands[0].type), mlir.static_type(op.result.type)
    if not before or not after or not before[1] or 0 in after[1]:
        return None
    if op.name == "stablehlo.convert":
        plain = after[0] in dtypes.CASTABLE and dtypes.named(before[0]).kind != "complex"
        return Move(kind="convert", dtype=after[0]) if plain else None
    if op.name == "stablehlo.transpose":
        return Move(kind="transpose", sizes=tuple(op.attributes["permutation"]))
    if op.name not in stacks.SLICES:
        return Move(kind="reshape", sizes=after[1])
    starts: tuple[int | None, ...] = tuple(map(scalars.Scalars().value, list(op.operands)[1:]))
    steps = (1,) * len(starts)
    if op.name == "stablehlo.slice":
        starts, steps = tuple(op.attributes["start_indices"]), tuple(op.attributes["strides"])
    return Move(kind="slice", sizes=after[1], starts=starts, steps=steps, whole=before[1])
