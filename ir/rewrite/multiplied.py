"""Which of a program's weights its matrix products and convolutions take."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Value
from hloflow.ir.shard.dimensions import DOTS

_PRODUCTS = {*DOTS, "stablehlo.convolution"}
_STILL_A_WEIGHT = {
    f"stablehlo.{name}"
    for name in (
        *("convert", "transpose", "reshape", "broadcast_in_dim", "slice", "dynamic_slice"),
        *("concatenate", "pad", "reverse", "gather", "optimization_barrier"),
        *("multiply", "divide", "add", "subtract", "select"),  # As by a mask, or by its norm.
    )
}


def multiplied(module: Module, weights: Mapping[int, Collection[str]]) -> set[str]:
    """`weights` has the names of those that each argument holds, by position.

    One that goes into a loop or a call counts if there is any product inside.
    """
    block, functions, found = mlir.main_block(module), mlir.functions(module), set[str]()
    # For each value that depends on no input, the weights that it is another form of.
    forms: dict[Value, set[str]] = {block.arguments[at]: {*own} for at, own in weights.items()}
    for op in mlir.operations(block):
        taken = edits.free_values(op)
        names = set[str]().union(*(forms.get(value, ()) for value in taken))
        if names and any(
            o.name in _PRODUCTS for o in mlir.reached(edits.with_nested(op), functions)
        ):
            found |= names
        if all(value in forms for value in taken):
            forms |= dict.fromkeys(op.results, names if op.name in _STILL_A_WEIGHT else set())
    return found
