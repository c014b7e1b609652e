"""One StableHLO module, for other compilers."""

from __future__ import annotations

from hloflow.ir import effects, mlir
from hloflow.ir.mlir import Module
from hloflow.ir.partition import join
from hloflow.ir.rewrite import inline, portable
from hloflow.runtime.xla.optimiser import optimise
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, some
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import operands
from hloflow.storage.fs import files
from hloflow.tasks.operations.export import refusals, replay
from hloflow.tasks.operations.export.function import ExportedFunction, Replay, Translation
from hloflow.tasks.operations.export.open_shapes import require_fixed
from hloflow.tasks.steps.dest.export_destination import BLANK_SEAL

_INLINE_COST = 10
"""Bytes of memory for a byte of weights, to print them as hex and then parse and compile that."""


def _inlines(subject: ExportedFunction) -> bool:
    chosen = subject.options.weights
    return replay.is_small(subject) if chosen is None else chosen == "inline"


def _edge(subject: ExportedFunction, with_weights: bool) -> join.Edge:
    function = subject.function
    taken = operands(function.inputs, subject.weights if with_weights else ())
    return join.Edge(taken, [spec.name for spec in function.outputs if not spec.errors])


def write(subject: ExportedFunction, path: str) -> Translation:
    options, weights, edge = subject.options, subject.weights, _edge(subject, with_weights=True)
    notes, counts = [], None
    with mlir.context():
        module = refusals.joined(subject, weights, edge)
        if options.expand_composites:
            inline.expand_composites(module)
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
            size = subject.weight_bytes
            inlining = f"inlining {format_size(size)} of weights"
            subject.require_memory(_INLINE_COST * size, inlining, "Pass --weights arguments.")
            join.inline_weights(module, edge, weights)
        elif weights:
            notes.append(
                f"Its {len(weights)} weights are arguments after the inputs, under the names that "
                "they have in the bundle's weights/."
            )
        notes += _save(module, path, options.stablehlo_version)
    return Translation(tuple(notes), counts)


def _optimised(module: Module) -> Module:
    before = effects.in_order(module)
    module = optimise(module)
    foreign = [n for n in portable.op_counts(module) if not n.startswith(("stablehlo.", "func."))]
    if foreign or effects.in_order(module) != before:
        cause = f"leaves {some(foreign)}" if foreign else "changes its side effects"
        raise InputError(f"optimising this program {cause}", "Leave --optimize out.")
    return module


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


def run(subject: ExportedFunction, path: str, written: Translation, cases: list[Arrays]) -> Replay:
    edge = _edge(subject, with_weights=not _inlines(subject))
    ran = replay.run_on_xla(subject, files.read_bytes(path), edge, subject.weights, cases)
    return Replay(ran.outputs, f"the file was read back and {ran.how}")
