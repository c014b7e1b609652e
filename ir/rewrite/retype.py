"""A module in other element types, with each constant converted by the caller's rule."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from jaxlib.mlir import ir

from hloflow.ir import constants, mlir
from hloflow.ir.mlir import Module, Op, Type, Value
from hloflow.spec import dtypes
from hloflow.storage.tensors.lazy import LazyTensor

_ELEMENT = re.compile(r"tensor<(?:[\d?]+x)*(complex<\w+>|\w+)>")


def _values(op: Op) -> Iterator[Value]:
    yield from op.results
    for region in op.regions:
        for block in region.blocks:
            yield from block.arguments


def element_types(module: Module) -> set[str]:
    """As NumPy spells them; as MLIR does where NumPy has no such type."""
    types = {value.type for op in mlir.walk(module.operation) for value in _values(op)}
    found = {name for each in types for name in _ELEMENT.findall(str(each))}
    return {dtypes.BY_MLIR[name].name if name in dtypes.BY_MLIR else name for name in found}


def retype(
    module: Module, changes: Mapping[str, str], convert: Callable[[LazyTensor, str], LazyTensor]
) -> None:
    """`convert` gives a constant's values in its new type, or raises."""
    spelt = {dtypes.named(old).mlir: dtypes.named(new).mlir for old, new in changes.items()}
    known: dict[Type, Type] = {}

    def respell(found: re.Match[str]) -> str:
        return found[0].removesuffix(f"{found[1]}>") + spelt.get(found[1], found[1]) + ">"

    def changed(old: Type) -> Type:
        if old not in known:
            known[old] = ir.Type.parse(_ELEMENT.sub(respell, str(old)))
        return known[old]

    for op in list(mlir.walk(module.operation)):
        if op.name == constants.CONSTANT and changed(op.result.type) != op.result.type:
            tensor = constants.value_of(op)
            assert tensor is not None
            constants.replace_by_tensor(op, convert(tensor, changes[tensor.dtype]))
            continue
        for value in _values(op):
            value.set_type(changed(value.type))
        if op.name == "func.func":
            signature = op.attributes["function_type"].value
            taken, made = map(changed, signature.inputs), map(changed, signature.results)
            mlir.set_signature(op, list(taken), list(made))
        elif op.name == "stablehlo.dot_general" and "algorithm" in op.attributes:
            del op.attributes["algorithm"]
        elif "compare_type" in op.attributes and "UNSIGNED" in str(op.attributes["compare_type"]):
            del op.attributes["compare_type"]  # The operands' type then says how to compare.
