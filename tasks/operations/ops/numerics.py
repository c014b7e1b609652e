"""Running ops alone, on the operands that they get in their function. This runs in a child."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from hloflow.ir import mlir
from hloflow.ir.rewrite import retype
from hloflow.runtime import xla
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.runtime.evaluate import Run, Value, evaluate
from hloflow.runtime.targets.target import CPU, Target
from hloflow.runtime.xla.compiler import load_as_written
from hloflow.spec import dtypes
from hloflow.spec.dataflow import Call
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.ops import Variant
from hloflow.spec.options import Options
from hloflow.spec.report import Measure
from hloflow.spec.wiring import Operand
from hloflow.storage.formats.tensor_files import read_arrays, write_arrays
from hloflow.storage.tensors.lazy import InlineTensor, LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.operations.ops.compilers import brief
from hloflow.tasks.operations.ops.function import IsolatedFunction
from hloflow.tasks.steps.validate.cases import sample_inputs

_WIDER = {d.name: "float64" for d in dtypes.ALL if d.kind == "float"} | {"complex64": "complex128"}
# In a wider type these would compute something else, or compound the rounding of many ops.
_AS_THEY_ARE = ("bitcast_convert", "custom_call", "reduce_precision", "quantize", "next_after")
_COMPOUND = ("while", "stablehlo.if", "case", "composite")


def trace(subject: IsolatedFunction, inputs: Arrays, paths: Mapping[int, str]) -> None:
    """Run the function op by op on the CPU, and save the operands that each variant first meets.

    What an op that can't run here would have given is unknown, and so is all that follows from it.
    """
    weights, waiting = Weights(subject.weights), set(paths)
    waiting &= {step.callee[0] for step in subject.ops.dataflow.steps if isinstance(step, Call)}

    def call(step: Call[tuple[int, Any]], run: Run, given: list[Value]) -> Sequence[Value]:
        number, constant = step.callee
        if waiting and number in paths and all(value is not None for value in given):
            lazy = (weights.read(each) if isinstance(each, Operand) else each for each in given)
            taken = [each.read() if isinstance(each, LazyTensor) else each for each in lazy]
            if number in waiting:
                write_arrays(paths[number], {f"arg{n}": a for n, a in enumerate(taken)})
                waiting.remove(number)
            with suppress(xla.XlaError):
                return [constant] if constant else _run(subject.ops.variants[number], CPU, taken)
        return [None] * len(step.outputs)

    evaluate(subject.ops.dataflow, subject.arguments, [Run(inputs)], weights.read, call)


def _run(variant: Variant, target: Target, taken: Sequence[Array]) -> list[Array]:
    return load_as_written(variant.module.encode(), target).on_host(taken)


def compare(variant: Variant, target: Target, path: str) -> dict[str, Any]:
    """The fields of the variant's `Trial`. Its operands are at `path` afterwards."""
    real = os.path.exists(path)
    if not real:
        write_arrays(path, sample_inputs(variant.arguments, Options(), -1))
    stored = read_arrays(path)
    taken = [stored[s.name].astype(dtypes.named(s.dtype).numpy) for s in variant.arguments]
    try:
        ours = _run(variant, target, taken)
    except xla.XlaError as error:
        return {"status": "failed", "detail": f"it compiles, and fails to run: {brief(error)}"}
    try:
        wanted = _reference(variant, taken)
    except xla.XlaError:
        return {"detail": "it runs; the CPU can't, so there is nothing to compare with"}
    measures = [_measure(a, b) for a, b in zip(ours, wanted, strict=True)]
    found: dict[str, Any] = {"compared_on": "real inputs" if real else "generated inputs"}
    for number, each in enumerate(measures):
        if not each.passed:
            return found | {"status": "mismatch", "detail": f"result {number} {each.fault}"}
    return found | {"worst_share": max((each.share for each in measures), default=0)}


def _reference(variant: Variant, taken: Sequence[Array]) -> list[Array]:
    names = [variant.name, *(name for name, _ in variant.inner)]
    widens = not any(name.endswith((*_AS_THEY_ARE, *_COMPOUND)) for name in names)
    with mlir.parsed(variant.module.encode()) as module:
        if widens:
            retype.retype(module, _WIDER, lambda old, new: InlineTensor.of(old.read().astype(new)))
            taken = [a.astype(_WIDER.get(a.dtype.name, a.dtype), copy=False) for a in taken]
        program = mlir.to_bytecode(module)
    return load_as_written(program, CPU, xla_backend_optimization_level=0).on_host(taken)


def _measure(ours: Array, wanted: Array) -> Measure:
    """Against the reference as the op's own type would hold it. Hardware flushes subnormals."""
    dtype = dtypes.named(ours.dtype.name)
    with np.errstate(all="ignore"):
        wanted = wanted.astype(ours.dtype)
        if dtype.inexact:
            tiny = ml_dtypes.finfo(ours.dtype).tiny
            flushed = (np.abs(ours) <= tiny) & (np.abs(wanted) <= tiny)
            wanted = np.where(flushed, ours, wanted)
    coarse = dtype.name if dtype.inexact and dtype.bits < 32 else None
    return Rule(coarse).shipped(as_rows(ours), None, as_rows(wanted))
