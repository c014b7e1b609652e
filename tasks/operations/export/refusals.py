"""An export has no runtime around it, so its program must refuse what the bundle would."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from hloflow.ir.mlir import Module
from hloflow.ir.partition import join
from hloflow.ir.rewrite import guards
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, some
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.operations.export.function import ExportedFunction
from hloflow.tasks.operations.export.replay import failure


def _limits(subject: ExportedFunction) -> dict[str, int]:
    return {spec.name: spec.limit for spec in subject.inputs if spec.strict and spec.limit}


def _reports(subject: ExportedFunction) -> list[str]:
    return [spec.name for spec in subject.function.outputs if spec.errors]


def _cache(subject: ExportedFunction) -> Collection[str]:
    return () if subject.function.role == "plain" else subject.function.carried


def _floats(subject: ExportedFunction) -> list[str]:
    """The outputs that can show a refusal. A KV cache is too large to pass over again."""
    shown = (spec for spec in subject.outputs if spec.name not in _cache(subject))
    return [spec.name for spec in shown if dtypes.named(spec.dtype).inexact and spec.nbytes]


def cache_positions(subject: ExportedFunction, edge: join.Edge) -> list[int]:
    return [at for at, name in enumerate(edge.outputs) if name in _cache(subject)]


def joined(subject: ExportedFunction, weights: Mapping[str, LazyTensor], edge: join.Edge) -> Module:
    """The function as one module, which gives NaN for the inputs that the bundle refuses."""
    limits, reports = _limits(subject), _reports(subject)
    whole = join.Edge(edge.arguments, [*edge.outputs, *reports])
    module = join.join(subject.function, subject.programs(), weights, whole)
    if limits or reports:
        inputs = {a.name: at for at, a in enumerate(edge.arguments) if a.kind == "input"}
        placed = {inputs[name]: limit for name, limit in limits.items()}
        guards.refuse_inputs(module, placed, len(reports), cache_positions(subject, edge))
    return module


def require_expressible(subject: ExportedFunction) -> None:
    if (_limits(subject) or _reports(subject)) and not _floats(subject):
        raise InputError(
            "the bundle refuses an index that is out of range, and an export couldn't: it can't "
            f"raise an error, and {some(spec.name for spec in subject.outputs)} can't be NaN",
            "Have the model return a floating-point result too, such as its scores. Or pass "
            "--no-validate, and check the ids before each call.",
        )


def notes(subject: ExportedFunction) -> list[str]:
    refuses = (_limits(subject) or _reports(subject)) and _floats(subject)
    return [f"An index that is out of range makes {some(_floats(subject))} NaN."] if refuses else []


def refused_inputs(subject: ExportedFunction, usual: Arrays) -> list[Arrays]:
    """These inputs with one id just past its table, if the bundle has a limit for any."""
    for name, limit in _limits(subject).items():
        if usual[name].size and limit <= np.iinfo(usual[name].dtype).max:
            (ids := usual[name].copy()).flat[-1] = limit
            return [{**usual, name: ids}]
    return []


def require_no_answer(subject: ExportedFunction, outputs: Arrays) -> None:
    for name in _floats(subject):
        if not np.isnan(outputs[name]).all():
            raise failure(name, "isn't NaN for an id that the bundle refuses")
