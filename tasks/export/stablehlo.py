"""One StableHLO module, for other compilers."""

from __future__ import annotations

import psutil

from hloflow.ir import effects, mlir
from hloflow.ir.mlir import Module
from hloflow.ir.partition import join
from hloflow.ir.rewrite import portable
from hloflow.runtime.xla.optimising import optimise
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import DoesNotFitError, InputError, some
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import Operand
from hloflow.storage.fs import files
from hloflow.tasks.export import running
from hloflow.tasks.export.destination import BLANK_SEAL
from hloflow.tasks.export.open_shapes import require_fixed
from hloflow.tasks.export.subject import Ran, Subject, Written

_INLINE_COST = 10
"""Bytes of memory for a byte of weights, to print them as hex and then parse and compile that."""


def _inlines(subject: Subject) -> bool:
    chosen = subject.options.weights
    return running.is_small(subject) if chosen is None else chosen == "inline"


def _edge(subject: Subject, with_weights: bool) -> join.Edge:
    function = subject.function
    taken = [Operand(kind="input", name=spec.name) for spec in function.inputs]
    taken += [Operand(kind="weight", name=name) for name in subject.weights if with_weights]
    return join.Edge(taken, [spec.name for spec in function.outputs])


def write(subject: Subject, path: str) -> Written:
    options, weights, edge = subject.options, subject.weights, _edge(subject, with_weights=True)
    notes, counts = [], None
    with mlir.context():
        module = join.join(subject.function, subject.programs(), weights, edge)
        if options.expand_composites:
            portable.expand_composites(module)
        portable.serialise(module, options.stablehlo_version)  # Refuse before the slow steps.
        if options.optimize:
            require_fixed(subject, "--optimize")
            before = portable.op_counts(module).total()
            module = _optimised(module)
            join.name_edge(module, edge)
            counts = before, portable.op_counts(module).total()
        if calls := portable.custom_calls(module):
            notes.append(f"The source's own custom calls are kept: {some(calls)}.")
        if _inlines(subject):
            _require_memory(subject.weight_bytes)
            join.inline_weights(module, edge, weights)
        elif weights:
            notes.append(
                f"Its {len(weights)} weights are arguments after the inputs, under the names that "
                "they have in the bundle's weights/."
            )
        notes += _save(module, path, options.stablehlo_version)
    return Written(tuple(notes), counts)


def _optimised(module: Module) -> Module:
    before = effects.in_order(module)
    module = optimise(module)
    foreign = [n for n in portable.op_counts(module) if not n.startswith(("stablehlo.", "func."))]
    if foreign or effects.in_order(module) != before:
        cause = f"leaves {some(foreign)}" if foreign else "changes its side effects"
        raise InputError(f"optimising this program {cause}", "Leave --optimize out.")
    return module


def _require_memory(weight_bytes: int) -> None:
    needed, free = _INLINE_COST * weight_bytes, psutil.virtual_memory().available
    if needed > free:
        raise DoesNotFitError(
            f"inlining {format_size(weight_bytes)} of weights needs about {format_size(needed)} of "
            f"memory, and {format_size(free)} is free",
            "Pass --weights arguments.",
        )


def _save(module: Module, path: str, version: str | None) -> list[str]:
    if path.endswith(".mlirbc"):
        portable.mark(module, BLANK_SEAL)
        data, version = portable.serialise(module, version)
        files.write_bytes(path, data)
        return [f"It is a portable artifact of StableHLO {version}."]
    if version:  # Text has no version, but this rewrites the ops that the older one lacks.
        module = mlir.parse(portable.serialise(module, version)[0])
    with files.create(path) as writer:
        writer.write(module.operation.get_asm(binary=True))
        writer.write(f"// {BLANK_SEAL}\n".encode())
    return []


def run(subject: Subject, path: str, written: Written, cases: list[Arrays]) -> Ran:
    edge = _edge(subject, with_weights=not _inlines(subject))
    ran = running.run_on_xla(subject, files.read_bytes(path), edge, subject.weights, cases)
    return Ran(ran.outputs, f"the file was read back and {ran.how}")
