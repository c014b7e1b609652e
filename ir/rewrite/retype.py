"""A module in other element types. Half precision as f32 checks logic apart from rounding."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping

from jaxlib.mlir import ir

from hloflow.ir import constants, edits, mlir
from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Module, Op, Type
from hloflow.spec import dtypes
from hloflow.storage.tensors.lazy import LazyTensor

_ELEMENT = re.compile(r"tensor<(?:[\d?]+x)*(complex<\w+>|\w+)>")
_HALF = re.compile(r"(?<=[<x ])(?:bf16|f16)\b|^(?:bf16|f16)$")

# The results of these depend on how many bits a value has, or on code that we can't see.
_WIDTH_SENSITIVE = {
    *op_names("bitcast_convert custom_call rng rng_bit_generator infeed outfeed send recv"),
    "chlo.next_after",
}
_ANNOTATIONS = ("Sharding", "mhlo.erf", "mhlo.topk", "mhlo.tan", "xla.sdy.")


def element_types(module: Module) -> set[str]:
    """As NumPy spells them; as MLIR does where NumPy has no such type."""
    types = {value.type for op in mlir.walk(module.operation) for value in mlir.defined_by(op)}
    found = {name for each in types for name in _ELEMENT.findall(str(each))}
    return {dtypes.BY_MLIR[name].name if name in dtypes.BY_MLIR else name for name in found}


def half_type(module: Module) -> str | None:
    """The coarsest half-precision type in the module, as NumPy spells it."""
    ops = mlir.walk(module.operation)
    types = {value.type for op in ops for value in (*op.operands, *op.results)}
    found = {match for value_type in types for match in _HALF.findall(str(value_type))}
    return "bfloat16" if "bf16" in found else "float16" if found else None


def _respell(module: Module, spell: Callable[[str], str]) -> list[tuple[Op, Type]]:
    """Rewrite the text of each type but the constants'. Gives those, with the types they need."""
    changed = functools.cache(lambda old: ir.Type.parse(spell(str(old))))
    waiting = []
    for op in mlir.walk(module.operation):
        for value in mlir.defined_by(op):
            if (new := changed(value.type)) == value.type:
                continue
            if op.name.endswith(".constant"):
                waiting.append((op, new))
            else:
                value.set_type(new)
        if op.name == "func.func":
            old = mlir.signature(op)
            mlir.set_signature(op, [*map(changed, old.inputs)], [*map(changed, old.results)])
        elif op.name == "chlo.constant_like":
            if (new := changed((number := op.attributes["value"]).type)) != number.type:
                op.attributes["value"] = ir.FloatAttr.get(new, number.value)
        elif op.name == "stablehlo.dot_general":
            edits.discard(op, "algorithm")
    return waiting


def retype(
    module: Module, changes: Mapping[str, str], convert: Callable[[LazyTensor, str], LazyTensor]
) -> None:
    """`convert` gives a constant's values in its new type, or raises."""
    spelt = {dtypes.named(old).mlir: dtypes.named(new).mlir for old, new in changes.items()}

    def respell(found: re.Match[str]) -> str:
        return found[0].removesuffix(f"{found[1]}>") + spelt.get(found[1], found[1]) + ">"

    for op, _ in _respell(module, functools.partial(_ELEMENT.sub, respell)):
        tensor = constants.value_of(op)
        assert tensor is not None
        constants.replace_by_tensor(op, convert(tensor, changes[tensor.dtype]))
    for op in mlir.walk(module.operation):
        if "compare_type" in op.attributes and "UNSIGNED" in str(op.attributes["compare_type"]):
            del op.attributes["compare_type"]  # The operands' type then says how to compare.


def can_widen(module: Module) -> bool:
    """Whether the module would mean the same with f32 for bf16 and f16."""
    return not any(
        _HALF.search(str(value.type))
        for op in mlir.find(module.operation, *_WIDTH_SENSITIVE)
        if not mlir.call_target(op).startswith(_ANNOTATIONS)
        for value in (*op.operands, *op.results)
    )


def widen(module: Module) -> None:
    """Replace bf16 and f16 by f32 throughout, in place. Constants keep their values."""
    for op, wide in _respell(module, functools.partial(_HALF.sub, "f32")):
        # The bindings can't read half-precision elements, so the compiler widens them.
        narrow = op.result.type
        op.result.set_type(wide)
        edits.change_type(op.result, narrow, ir.InsertionPoint.after(op))


def widen_program(program: bytes, keep: Collection[int]) -> bytes:
    """A stored program in f32. The arguments in `keep` stay narrow and are converted inside,
    where XLA does that on all cores and frees each copy after its use."""
    with mlir.parsed(program) as module:
        block = mlir.main_block(module)
        narrow = [argument.type for argument in block.arguments]
        widen(module)
        for index in keep:
            if (argument := block.arguments[index]).type != narrow[index]:
                edits.change_type(argument, narrow[index], ir.InsertionPoint.at_block_begin(block))
        edits.refresh_signature(mlir.main(module))
        return mlir.to_bytecode(module)
