"""Checking a function whose inputs have open dimensions, at sizes that it accepts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from hloflow.ir import mlir
from hloflow.ir.read import shapes
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError, some
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Operand, StagedFunction
from hloflow.tasks.operations.export.function import ExportedFunction

# An export may ask for a multiple of something, or for a least size.
_SIZES = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)


def open_inputs(subject: ExportedFunction) -> list[TensorSpec]:
    return [spec for spec in subject.inputs if spec.static_shape is None]


def require_fixed(subject: ExportedFunction, what: str) -> None:
    if specs := open_inputs(subject):
        listed = some(f"{s.name} {dtypes.describe(s.dtype, s.shape)}" for s in specs)
        example = "x".join(str(size or 2) for size in specs[0].shape)
        raise InputError(
            f"{what} needs fixed shapes, and the bundle's are open: {listed}",
            f"Convert the source with --input-shape {specs[0].name}={example} (one for each).",
            "To keep them open, export --to savedmodel, or --to stablehlo without --optimize.",
        )


def fixed(program: bytes, arguments: Sequence[Operand], inputs: Mapping[str, Shape]) -> bytes:
    """The program for inputs of just these shapes."""
    with mlir.parsed(program) as module:
        declared = mlir.main_block(module).arguments
        unknown = {
            n: inputs[a.name]
            for n, a in enumerate(arguments)
            if a.kind == "input" and "?" in str(declared[n].type)
        }
        return mlir.to_bytecode(shapes.refine(module, unknown, "the program"))


def accepted(subject: ExportedFunction) -> Iterator[tuple[int, StagedFunction]]:
    """Each size that all the open dimensions can have at once, and the function at that size."""
    function = subject.function
    [stage] = function.stages  # A module with open dimensions is never cut.
    for size in _SIZES:
        shaped = {s.name: tuple(size if n is None else n for n in s.shape) for s in function.inputs}
        try:
            fixed(subject.bundle.program(stage.program), stage.arguments, shaped)
        except InputError:
            continue
        inputs = tuple(s.replace(shape=shaped[s.name]) for s in function.inputs)
        yield size, function.replace(inputs=inputs)
