"""How exactly f32 is multiplied. Unless told otherwise, an accelerator first rounds the operands.

This is settled as a program is compiled, so the portable one stays as its source wrote it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Module, Op, element_of, shape_of
from hloflow.ir.shard.dimensions import DOTS, Product
from hloflow.spec.manifest import Products

CONVOLUTIONS = op_names("convolution dynamic_conv")

_PRODUCTS = frozenset({*DOTS, *CONVOLUTIONS, "chlo.ragged_dot"})
_CONFIG = "precision_config"
_F32_EXPONENT_BITS, _TF32_MANTISSA_BITS = 8, 10


def settle(module: Module, products: Products) -> None:
    """Give each f32 product and convolution its precision, in place."""
    for op in _f32_products(module):
        if products == "full" or not _may_round(op):
            _set(op, "HIGHEST")
        elif products == "fast":
            _set(op, "DEFAULT")


def is_full(module: Module) -> bool:
    """Whether no device would round an operand of the module as it stands."""
    return all(_levels(op) == ["HIGHEST"] * 2 for op in _f32_products(module))


def round_operands(module: Module, mantissa_bits: int) -> None:
    """Write out the rounding of a device whose default keeps these bits, so a CPU does it too."""
    for op in _f32_products(module):
        for position, level in enumerate(_levels(op)):
            operand = op.operands[position]
            if level != "HIGHEST" and element_of(operand) == "f32":
                bits = max(mantissa_bits, _TF32_MANTISSA_BITS if level == "HIGH" else 0)
                made = edits.insert(op, "stablehlo.reduce_precision", [operand.type], [operand])
                for name, count in (("exponent", _F32_EXPONENT_BITS), ("mantissa", bits)):
                    made.attributes[f"{name}_bits"] = ir.Attribute.parse(f"{count} : i32")
                op.operands[position] = made.result


def _f32_products(module: Module) -> Iterator[Op]:
    """One that names an `algorithm` is left out, since that fixes its precision."""
    for op in mlir.walk(module.operation):
        if op.name in _PRODUCTS and "algorithm" not in op.attributes:
            elements = {element_of(op.operands[0]), element_of(op.operands[1])}
            if elements & {"f32", "complex<f32>"}:
                yield op


def _may_round(op: Op) -> bool:
    """An outer product gains no speed by it, and RoPE's would lose its positions."""
    if element_of(op.result) == "complex<f32>":
        return False
    if op.name not in DOTS:
        return True
    shape = shape_of(op.operands[0])
    return math.prod(shape[d] for d in Product.of(op).contracted[0]) != 1


def _levels(op: Op) -> list[str]:
    written = op.attributes[_CONFIG] if _CONFIG in op.attributes else ()  # noqa: SIM401
    return [str(level).split()[-1].rstrip(">") for level in written] or ["DEFAULT"] * 2


def _set(op: Op, level: str) -> None:
    one = f"#{op.name.partition('.')[0]}<precision {level}>"
    op.attributes[_CONFIG] = ir.Attribute.parse(f"[{one}, {one}]")
