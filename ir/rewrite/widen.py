"""A half-precision program as its f32 twin, to check its logic apart from its rounding."""

from __future__ import annotations

import re
from collections.abc import Collection

from jaxlib.mlir import ir

from hloflow.ir import mlir
from hloflow.ir.mlir import Module, Op, Type, Value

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


def half_type(module: Module) -> str | None:
    """The coarsest half-precision type in the module, as NumPy spells it."""
    ops = mlir.walk(module.operation)
    types = {value.type for op in ops for value in (*op.operands, *op.results)}
    found = {match for value_type in types for match in _HALF.findall(str(value_type))}
    return "bfloat16" if "bf16" in found else "float16" if found else None


def widen_program(program: bytes, keep: Collection[int]) -> bytes:
    """A stored program in f32. The arguments in `keep` stay narrow and are converted inside,
    where XLA does that on all cores and frees each copy after its use."""
    with mlir.context():
        module = mlir.parse(program)
        main = mlir.functions(module)[mlir.ENTRY]
        block = mlir.body(main)
        narrow = [argument.type for argument in block.arguments]
        widen(module)
        for index in keep:
            argument = block.arguments[index]
            if (wide := argument.type) != narrow[index]:
                argument.set_type(narrow[index])
                _convert(argument, wide, ir.InsertionPoint.at_block_begin(block))
        results = main.attributes["function_type"].value.results
        mlir.set_signature(main, [argument.type for argument in block.arguments], results)
        return mlir.to_bytecode(module)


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
                # The bindings can't read half-precision elements, so the compiler widens them.
                _convert(value, wider(value.type), ir.InsertionPoint.after(op))
            else:
                value.set_type(wider(value.type))
        if op.name == "func.func":
            signature = op.attributes["function_type"].value
            mlir.set_signature(
                op, [*map(wider, signature.inputs)], [*map(wider, signature.results)]
            )
        elif op.name == "chlo.constant_like" and _HALF.search(str(op.attributes["value"].type)):
            op.attributes["value"] = ir.FloatAttr.get_f32(op.attributes["value"].value)
        elif op.name == "stablehlo.dot_general" and "algorithm" in op.attributes:
            del op.attributes["algorithm"]


def _convert(value: Value, wide_type: Type, where: ir.InsertionPoint) -> None:
    convert = ir.Operation.create("stablehlo.convert", [wide_type], [value], ip=where)
    value.replace_all_uses_except(convert.result, convert)
