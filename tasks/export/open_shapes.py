"""Checking a function whose inputs have open dimensions, at sizes that it accepts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from hloflow.ir import mlir
from hloflow.ir.read import shapes
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, some
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Operand, StagedFunction
from hloflow.tasks.export.function import ExportedFunction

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


def fixed(program: bytes, arguments: Sequence[Operand], inputs: Arrays) -> bytes:
    """The program for inputs of just these shapes."""
    given = (a.kind == "input" and a.name in inputs for a in arguments)
    positions = itertools.compress(enumerate(arguments), given)
    return _refined(program, {n: inputs[a.name].shape for n, a in positions})


def _refined(program: bytes, sizes: dict[int, tuple[int, ...]]) -> bytes:
    with mlir.parsed(program) as module:
        declared = mlir.main_block(module).arguments
        unknown = {n: shape for n, shape in sizes.items() if "?" in str(declared[n].type)}
        return mlir.to_bytecode(shapes.refine(module, unknown, "the program"))


def accepted(subject: ExportedFunction) -> Iterator[tuple[int, StagedFunction]]:
    """Each size that all the open dimensions can have at once, and the function at that size."""
    function = subject.function
    [stage] = function.stages  # A module with open dimensions is never cut.
    for size in _SIZES:
        shaped = {s.name: tuple(size if n is None else n for n in s.shape) for s in function.inputs}
        taken = {n: shaped[a.name] for n, a in enumerate(stage.arguments) if a.kind == "input"}
        try:
            _refined(subject.bundle.program(stage.program), taken)
        except InputError:
            continue
        inputs = tuple(s.replace(shape=shaped[s.name]) for s in function.inputs)
        yield size, function.replace(inputs=inputs)
