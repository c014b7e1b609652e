"""Fixing a module's dynamic dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax.errors import JaxRuntimeError
from jaxlib.mlir import ir

from hloflow.ir import edits, jax_internals, mlir
from hloflow.ir.mlir import POLYMORPHIC, Module
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.signature import TensorSpec


def choose_shapes(inputs: Sequence[TensorSpec], wanted: Mapping[str, Shape]) -> dict[int, Shape]:
    """The shapes of `--input-shape` by argument position, once they are seen to fit."""
    positions = {spec.name: position for position, spec in enumerate(inputs)}
    for name, shape in wanted.items():
        if name not in positions:
            raise InputError(
                f"--input-shape names {name}, but the inputs are {some(positions, 10)}",
                did_you_mean(name, positions) or "Use one of those names.",
            )
        spec = inputs[positions[name]]
        pairs = zip(spec.shape, shape, strict=False)
        if len(shape) != len(spec.shape) or any(old not in (None, new) for old, new in pairs):
            raise InputError(
                f"--input-shape {name}={'x'.join(map(str, shape))} doesn't fit that input, "
                f"which is {dtypes.describe(spec.dtype, spec.shape)}",
                "Give every dimension, and change only those shown as ?.",
            )
    open_inputs = [s for s in inputs if s.static_shape is None and s.name not in wanted]
    if wanted and open_inputs:
        listed = some(f"{s.name} ({dtypes.describe(s.dtype, s.shape)})" for s in open_inputs)
        raise InputError(
            f"--input-shape leaves dynamic dimensions in {listed}",
            "Give an --input-shape for each of those too.",
        )
    return {positions[n]: s for n, s in wanted.items() if inputs[positions[n]].static_shape is None}


def refine(module: Module, shapes: Mapping[int, Shape], name: str) -> Module:
    """The module with these argument shapes, and every shape that follows from them worked out.

    A module that is left with a dynamic argument, or has nothing to work out, is returned as it is.
    """
    main = mlir.main(module)
    block = mlir.body(main)
    for position, shape in shapes.items():
        argument, first = block.arguments[position], block.operations[0].operation
        fixed = mlir.reshaped_type(argument, shape)
        edits.change_type(argument, fixed, ir.InsertionPoint(first), first.location)
    edits.refresh_signature(main)
    attributes = module.operation.attributes
    marked = POLYMORPHIC in attributes and str(attributes[POLYMORPHIC]) == "true"
    if any("?" in str(argument.type) for argument in block.arguments) or not (shapes or marked):
        return module
    try:
        with ir.Context.current.attach_diagnostic_handler(lambda _: True):
            refined = ir.Module.parse(
                jax_internals.refine_polymorphic_shapes(
                    mlir.to_bytecode(module),
                    enable_shape_assertions=True,
                    validate_static_shapes=False,
                    enable_shardy=True,
                )
            )
    except JaxRuntimeError as error:
        cause = " ".join(str(error).split("<unknown>:0: note")[0].split())[:600]
        raise InputError(
            f"{name} doesn't accept these input shapes: {cause}",
            "Choose sizes, with --size or --input-shape, that the exported function allows.",
        ) from None
    if marked:
        refined.operation.attributes[POLYMORPHIC] = ir.BoolAttr.get(False)
    return refined
