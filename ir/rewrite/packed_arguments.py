"""A program that takes weights, made into one that takes their parts and decodes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.codes import DECODE, Codes, is_decoding, repeated
from hloflow.ir.mlir import Module, Value, shape_of
from hloflow.ir.rewrite import inline
from hloflow.spec import digests
from hloflow.spec.packing import Packing
from hloflow.storage.tensors.packed import PackedTensor


def take_parts(module: Module, weights: Mapping[int, PackedTensor]) -> None:
    """The arguments at these positions go, and their parts are added last, in the same order."""
    main, block = mlir.main(module), mlir.main_block(module)
    kept = [each for at, each in enumerate(edits.argument_attributes(main)) if at not in weights]
    ops = mlir.operations(block)
    for position, tensor in weights.items():
        whole, parts = block.arguments[position], {}
        for path, part in tensor.parts.items():
            typed = mlir.tensor_type(part.dtype, part.shape)
            parts[path] = block.add_argument(typed, ir.Location.unknown())
        with ir.InsertionPoint(next(op for op in ops if whole in edits.free_values(op))):
            decoded = _composite(module, _codes(tensor.packing, parts), tensor.dtype)
            whole.replace_all_uses_with(_arranged(decoded, tensor.packing))
    for position in sorted(weights, reverse=True):
        block.erase_argument(position)
    edits.refresh_signature(main, kept)


def spell_out(module: Module) -> None:
    """Put each decoding's plain ops in its place, for passes that follow values through ops."""
    if any(map(is_decoding, mlir.walk(module.operation))):
        inline.expand_composites(module, lambda name: name == DECODE)


def _codes(packing: Packing, parts: Mapping[str, Value]) -> Codes:
    """With the scales of a block given to each of its rows."""
    given = dict(parts)
    if inner := packing.scales:
        own = {path: parts[f"scales.{path}"] for path in inner.paths}
        given["scales"] = _arranged(_codes(inner, own).decoded(), inner)
    for role in ("scales", "zeros") if "zeros" in given else ("scales",):
        for axis, size in enumerate(packing.grid[:-1]):
            given[role] = repeated(given[role], axis, packing.block[axis], size)
    by_role: dict[str, Value] = {role: given[role] for role in packing.parts}
    width = packing.grid[-1]
    return Codes(by_role, packing.code, width, min(packing.block[-1], width), packing.zero)


def _arranged(decoded: Value, packing: Packing) -> Value:
    if tuple(shape_of(decoded)) != packing.ordered_shape:
        decoded = edits.reshape(decoded, packing.ordered_shape)
    if list(packing.order) == sorted(packing.order):
        return decoded
    return stablehlo.transpose(decoded, packing.back)


def _composite(module: Module, codes: Codes, dtype: str) -> Value:
    types = [part.type for part in codes.parts.values()]
    result = mlir.tensor_type(dtype, codes.shape)
    name = f"decode_{digests.digest_of(list(map(str, (*types, result, codes.attributes))))[:16]}"
    if name not in mlir.functions(module):
        with ir.InsertionPoint(module.body):
            body = func.FuncOp(name, (types, [result]), visibility="private").add_entry_block()
        with ir.InsertionPoint(body):
            inside = replace(codes, parts=dict(zip(codes.parts, body.arguments, strict=True)))
            func.return_([edits.convert(inside.decoded(), dtype)])
    return stablehlo.CompositeOp(
        [result], list(codes.parts.values()), DECODE, name, composite_attributes=codes.attributes
    ).result
