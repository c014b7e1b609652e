"""A half-precision program as its f32 twin, to check its logic apart from its rounding."""

from __future__ import annotations

import re

from jaxlib.mlir import ir

from hloflow.ir import mlir
from hloflow.ir.mlir import Module, Op, Type

_HALF = re.compile(r"(?<=[<x ])(?:bf16|f16)\b|^(?:bf16|f16)$")

# The results of these depend on how many bits a value has, or on code that we can't see.
_WIDTH_SENSITIVE = frozenset(
    {
        "stablehlo.bitcast_convert",
        "stablehlo.custom_call",
        "stablehlo.rng",
        "stablehlo.rng_bit_generator",
        "stablehlo.infeed",
        "stablehlo.outfeed",
        "stablehlo.send",
        "stablehlo.recv",
        "chlo.next_after",
    }
)
_ANNOTATIONS = ("Sharding", "mhlo.erf", "mhlo.topk", "mhlo.tan", "xla.sdy.")


def _touches_half(op: Op) -> bool:
    return any(_HALF.search(str(value.type)) for value in (*op.operands, *op.results))


def has_half(module: Module) -> bool:
    return any(map(_touches_half, mlir.walk(module.operation)))


def can_widen(module: Module) -> bool:
    """Whether the module would mean the same with f32 for bf16 and f16."""
    for op in mlir.walk(module.operation):
        if op.name in _WIDTH_SENSITIVE and _touches_half(op):
            called = op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value
            if not (called and called.startswith(_ANNOTATIONS)):
                return False
    return True


def widen(module: Module) -> None:
    """Replace bf16 and f16 by f32 throughout, in place. Constants keep their values."""
    known: dict[Type, Type] = {}

    def wider(old: Type) -> Type:
        if old not in known:
            known[old] = ir.Type.parse(_HALF.sub("f32", str(old)))
        return known[old]

    for op in mlir.walk(module.operation):
        blocks = (block for region in op.regions for block in region.blocks)
        for value in (*op.results, *(argument for block in blocks for argument in block.arguments)):
            if wider(value.type) == value.type:
                continue
            if op.name.endswith(".constant"):
                _convert_after(op, wider(value.type))
            else:
                value.set_type(wider(value.type))
        if op.name == "func.func":
            signature = op.attributes["function_type"].value
            mlir.set_signature(op, [*map(wider, signature.inputs)], [*map(wider, signature.results)])
        elif op.name == "chlo.constant_like" and _HALF.search(str(op.attributes["value"].type)):
            op.attributes["value"] = ir.FloatAttr.get_f32(op.attributes["value"].value)
        elif op.name == "stablehlo.dot_general" and "algorithm" in op.attributes:
            del op.attributes["algorithm"]


def _convert_after(constant: Op, wide_type: Type) -> None:
    """The bindings can't read half-precision elements, so the compiler widens them."""
    with ir.InsertionPoint.after(constant):
        convert = ir.Operation.create("stablehlo.convert", [wide_type], [constant.result])
    constant.result.replace_all_uses_except(convert.result, convert)
