"""A Core ML package, translated op by op from StableHLO by stablehlo-coreml."""

from __future__ import annotations

import functools
import tempfile
from typing import Any

import numpy as np

from hloflow.ir import mlir
from hloflow.ir.codes import is_decoding
from hloflow.ir.mlir import Module
from hloflow.ir.partition import join
from hloflow.ir.rewrite import guards, inline, portable, retype
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Operand, operands
from hloflow.storage.tensors.lazy import InlineTensor, LazyTensor
from hloflow.tasks.operations.export import coreml_replay, narrowing, refusals
from hloflow.tasks.operations.export.coreml_libraries import (
    StableHloConverter,
    ct,
    mb,
    sanitize_name,
    shc,
)
from hloflow.tasks.operations.export.function import ExportedFunction, Replay, Retyped, Translation
from hloflow.tasks.operations.export.names import renamed, renaming_notes
from hloflow.tasks.operations.export.open_shapes import require_fixed

_NATIVE = ("bool", "int8", "uint8", "int16", "uint16", "int32", "float32")
_MEMORY_COST = 6
"""Bytes of memory for a byte of f32 weights: the module, the converter's copies, and the replay."""
_ELSEWHERE = "Rewrite the source without it, or export --to stablehlo."


def write(subject: ExportedFunction, path: str) -> Translation:
    require_fixed(subject, "a Core ML export")
    if not subject.inputs or not subject.outputs:
        raise InputError("a Core ML model needs an input and an output", "Export --to stablehlo.")
    size = sum(dtypes.byte_size("float32", tensor.shape) for tensor in subject.weights.values())
    holding = "coremltools holds all the weights at once: it"
    subject.require_memory(_MEMORY_COST * size, holding, "Use a larger machine.")
    subject.refuse_effects("Core ML can't express")
    edges = [("input", spec.name) for spec in subject.inputs]
    edges += [("output", spec.name) for spec in subject.outputs]
    names = renamed(edges, sanitize_name)
    called = Translation(names=names).called
    edge = join.Edge(operands(subject.inputs, subject.weights), [s.name for s in subject.outputs])
    with mlir.context():
        module = refusals.joined(subject, subject.weights, edge)
        _refuse_unsupported(module)
        unbounded = [n for n, spec in enumerate(subject.inputs) if not (spec.strict or spec.mask)]
        guards.refuse_overflow(module, unbounded, refusals.cache_positions(subject, edge))
        changes = _changes(retype.element_types(module))
        retype.retype(module, changes, functools.partial(_converted, "a constant"))
        held = {
            name: _converted(f"the weight {name}", tensor, changes.get(tensor.dtype, tensor.dtype))
            for name, tensor in subject.weights.items()
        }
        join.inline_weights(module, edge, held)
        final = [Operand(kind="input", name=called("input", s.name)) for s in subject.inputs]
        join.name_edge(module, join.Edge(final, edge.outputs))
        program = _translate(module)
        del module
    _save(program, [called("output", name) for name in edge.outputs], path)
    notes = ["It is for iOS 18 and macOS 15 or newer, and computes in float32."]
    if changes:
        listed = ", ".join(f"{old} to {new}" for old, new in sorted(changes.items()))
        notes.append(f"Types are changed throughout, inputs and outputs too: {listed}.")
    if any(dtypes.named(old).bits >= 32 for old in changes):
        notes.append(
            "That is narrowing. If integer arithmetic overflows, the outputs are NaN, or the "
            "lowest int32."
        )
    if any(not spec.shape for spec in (*subject.inputs, *subject.outputs)):
        notes.append("A scalar input or output has the shape [1].")
    return Translation((*notes, *renaming_notes(names, "Core ML")), names=names)


def _refuse_unsupported(module: Module) -> None:
    native = StableHloConverter._composite_ops_registry
    decodings = filter(is_decoding, mlir.walk(module.operation))
    unpacking = {op.name for op in mlir.reached(decodings, mlir.functions(module))}
    inline.expand_composites(module, lambda name: name not in native)
    portable.drop_hints(module)
    portable.modernise(module)
    known = {kind.OPERATION_NAME for kind in StableHloConverter._stablehlo_ops_registry}
    lacking = {
        f"{op.name} @{mlir.call_target(op)}" if op.name == mlir.CUSTOM_CALL else op.name
        for op in mlir.reached(mlir.walk(mlir.main(module)), mlir.functions(module), native)
        if op.name == mlir.CUSTOM_CALL or op.name not in known
    }
    if lacking:
        raise InputError(
            f"Core ML has no translation of these ops: {', '.join(sorted(lacking))}",
            "It can't unpack 4-bit or fp8 weights: convert with --quantize int8 or --dequantize."
            if lacking & unpacking
            else "Rewrite the source without them, or export --to stablehlo.",
            unsupported=sorted(lacking),
        )


def _changes(found: set[str]) -> dict[str, str]:
    changes = {}
    for name in sorted(found.difference(_NATIVE)):
        dtype = dtypes.BY_NAME.get(name)
        if dtype is None or dtype.kind == "complex":
            raise InputError(f"Core ML has no type like {name}", _ELSEWHERE)
        changes[name] = "float32" if dtype.inexact else "int32"
    return changes


def _converted(what: str, tensor: LazyTensor, dtype: str) -> LazyTensor:
    if dtype == tensor.dtype:
        return tensor
    if dtypes.named(tensor.dtype).bits < 32:
        return Retyped(dtype, tensor.shape, tensor)
    return InlineTensor.of(_narrowed(what, tensor.read(), dtype))


def _narrowed(what: str, array: Array, dtype: str) -> Array:
    """An integer must keep its value. A float may be rounded, but not to zero or infinity."""
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
    if narrow.dtype.kind == "f":
        lost = (np.isinf(narrow) & np.isfinite(array)) | ((narrow == 0) & (array != 0))
    else:
        lost = (array > np.iinfo(narrow.dtype).max) | (array < np.iinfo(narrow.dtype).min)
    if lost.any():
        raise InputError(
            f"{what} holds {array[lost].flat[0]}, which doesn't survive narrowing from "
            f"{array.dtype.name} to {dtype}, and Core ML has nothing wider",
            _ELSEWHERE,
        )
    return narrow


def _translate(module: Module) -> Any:
    converter = StableHloConverter(opset_version=ct.target.iOS18)
    dispatch = converter.dispatch_op

    def named_on_failure(self: Any, context: Any, op: Any) -> Any:
        try:
            return dispatch(self, context, op)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            name = op.operation.name
            types = ", ".join(str(value.type) for value in op.operands)
            raise InputError(
                f"Core ML has no translation of {name} on ({types}): {_brief(error)}",
                _ELSEWHERE,
                unsupported=[name],
            ) from None

    converter.dispatch_op = named_on_failure
    return converter.convert(module)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _save(program: Any, outputs: list[str], path: str) -> None:
    main = program.functions[mlir.ENTRY]
    with main:
        pairs = zip(main.outputs, outputs, strict=True)
        main.set_outputs([mb.identity(x=value, name=name) for value, name in pairs])
    # coremltools would remove its own copy only at exit, and our child processes are killed.
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        try:
            model = ct.convert(
                program,
                source="milinternal",
                minimum_deployment_target=ct.target.iOS18,
                compute_precision=ct.precision.FLOAT32,
                pass_pipeline=shc.build_pass_pipeline(),
                skip_model_load=True,
                package_dir=f"{scratch}/model.mlpackage",
            )
        except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
            raise InputError(
                f"coremltools refuses the program: {_brief(error)}", _ELSEWHERE
            ) from None
        model.save(path)


def run(subject: ExportedFunction, path: str, written: Translation, cases: list[Arrays]) -> Replay:
    main = coreml_replay.read_back(path)

    def replayed(inputs: Arrays) -> tuple[Arrays, str | None]:
        given = {written.called("input", n): _as_input(n, array) for n, array in inputs.items()}
        made = coreml_replay.replay(main, given, overflows := list[str]())
        named = ((spec, written.called("output", spec.name)) for spec in subject.outputs)
        own = {spec.name: _as_output(made[name], spec) for spec, name in named}
        return own, next(iter(overflows), None)

    try:
        narrowing.require_no_overflow(subject, cases[0], replayed)
        outputs = [replayed(inputs)[0] for inputs in cases]
    except coreml_replay.NoArithmeticError as lacking:
        raise InputError(
            f"the export can't be checked: Core ML's op {lacking} can't be replayed here",
            "Pass --no-validate to publish it unchecked, and test it with Core ML itself.",
        ) from None
    how = (
        "coremltools read the package back, and each of its ops was replayed in float32 with "
        "coremltools' own arithmetic, or NumPy's where it has none (Core ML itself didn't run)"
    )
    return Replay(outputs, how, in_f32=True)


def _as_input(name: str, array: Array) -> Array:
    dtype = dtypes.named(array.dtype.name)
    if dtype.name in _NATIVE or dtype.bits < 32:
        return array
    return _narrowed(f"the reference input {name}", array, _changes({dtype.name})[dtype.name])


def _as_output(array: Array, spec: TensorSpec) -> Array:
    """Core ML returns booleans and small integers as floats or int32, and scalars as vectors."""
    array = array.reshape(()) if not spec.shape and array.size == 1 else array
    return array if spec.dtype in dtypes.CASTABLE else array.astype(dtypes.named(spec.dtype).numpy)
