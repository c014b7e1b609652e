"""Cut a function into stages, each a module of its own, such that equal layers are equal bytes."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from hloflow.ir import edits, mlir
from hloflow.ir.graph import Graph
from hloflow.ir.mlir import Module, Op
from hloflow.ir.partition.assign import Assignment, LayerEnds, assign
from hloflow.ir.rewrite import inline
from hloflow.ir.shard import shardings
from hloflow.spec import digests
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Layer, Operand, Stage, StagedFunction

_SHARDINGS = ("sdy.sharding", "mhlo.sharding")
_MODULE_ATTRIBUTES = ("mhlo.num_partitions", "mhlo.num_replicas", mlir.POLYMORPHIC)
_NUMBERED_PREFIX = re.compile(r"(.*?\d[^./]*)[./]")
_SCOPE = re.compile(r'loc\("(?:jit\([^"]*?\)/)*([^"]*?\d[^"/]*)/')


@dataclass(frozen=True)
class _Piece:
    """A stage, before it is a module."""

    arguments: list[int]
    nodes: list[int]
    results: list[int]


def cut(
    module: bytes,
    *,
    arguments: Sequence[Operand],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    probes: Sequence[str] = (),
    layers: Sequence[Layer] = (),
    count: int | None = None,
) -> tuple[StagedFunction, dict[str, bytes]]:
    """The stages of `main`, which returns `outputs` and then `probes`, and their programs."""
    with mlir.parsed(module) as parsed:
        inline.inline_calls(parsed)
        graph = Graph.of(parsed, len(outputs))
        probed = dict(zip(probes, graph.returns[len(outputs) :], strict=True))
        graph.returns = graph.returns[: len(outputs)]
        ends = [LayerEnds(each.name, probed[each.input], probed[each.output]) for each in layers]
        weights = {n: operand for n, operand in enumerate(arguments) if operand.kind == "weight"}
        assignment = assign(graph, weights, ends, count)
        pieces = _pieces(graph, assignment)

        names: dict[int, str] = {}
        for value, output in zip(graph.returns, outputs, strict=True):
            names.setdefault(value, output.name)
        for layer in layers:
            names.setdefault(probed[layer.input], layer.input)
            names.setdefault(probed[layer.output], layer.output)
        for value in (value for piece in pieces for value in piece.results):
            names.setdefault(value, graph.probe_of(value) or f"%{len(names)}")

        def operand(value: int) -> Operand:
            is_argument = value < graph.arguments
            return arguments[value] if is_argument else Operand(kind="value", name=names[value])

        operands = [tuple(map(operand, piece.arguments)) for piece in pieces]
        ops = [[graph.nodes[index].op for index in piece.nodes] for piece in pieces]
        titles = _stage_names(assignment.layers, operands, ops)
        programs, stages, partitions = {}, [], shardings.partitions(parsed)
        portable: dict[bytes, bytes] = {}
        for piece, title, taken in zip(pieces, titles, operands, strict=True):
            part = _module_of(piece, graph, parsed)
            if partitions > 1:
                shardings.set_partitions(part, partitions)
                shardings.close_edges(part, {}, {})
            # Equal layers serialise to equal bytes, and so share a program.
            if (plain := mlir.to_bytecode(part)) not in portable:
                portable[plain] = mlir.to_portable(part)
            program = portable[plain]
            key = digests.digest(program)[:32]
            programs[key] = program
            made = tuple(mlir.spec_of(names[v], graph.values[v].type) for v in piece.results)
            stages.append(Stage(name=title, program=key, arguments=taken, outputs=made))
        results = tuple(names[value] for value in graph.returns)
    staged = StagedFunction(
        inputs=tuple(inputs), outputs=tuple(outputs), stages=tuple(stages), results=results
    )
    return staged, programs


def _pieces(graph: Graph, assignment: Assignment) -> list[_Piece]:
    """Last stage first, since a stage returns what later ones take."""
    homes, count = assignment.homes, len(assignment.layers)
    wanted: list[set[int]] = [set() for _ in range(count)]
    effects: list[list[int]] = [[] for _ in range(count)]
    for index, node in enumerate(graph.nodes):
        if node.effect:
            effects[homes[index] or 0].append(index)
    for value in graph.returns:
        home = homes[graph.producer[value]] if value in graph.producer else None
        wanted[count - 1 if home is None else home].add(value)
    pieces = []
    for stage in reversed(range(count)):
        piece = _trace(graph, homes, stage, effects[stage], sorted(wanted[stage]))
        for value in piece.arguments:
            if value >= graph.arguments:
                wanted[homes[graph.producer[value]] or 0].add(value)
        pieces.append(piece)
    return pieces[::-1]


def _trace(
    graph: Graph, homes: Sequence[int | None], stage: int, effects: list[int], results: list[int]
) -> _Piece:
    """Order a stage's ops and arguments depth first, which the source's own order can't affect."""
    arguments: dict[int, None] = {}
    order: dict[int, None] = {}

    def local(value: int) -> int | None:
        index = graph.producer.get(value)
        if index is not None and homes[index] in (stage, None):
            return index
        arguments.setdefault(value)
        return None

    def visit(root: int | None) -> None:
        stack = [] if root is None or root in order else [(root, iter(graph.nodes[root].reads))]
        while stack:
            _, reads = stack[-1]
            fresh = (i for i in map(local, reads) if i is not None and i not in order)
            if (parent := next(fresh, None)) is None:
                order[stack.pop()[0]] = None
            else:
                stack.append((parent, iter(graph.nodes[parent].reads)))

    for index in effects:
        visit(index)
    for value in results:
        visit(local(value))
    return _Piece(list(arguments), list(order), results)


def _module_of(piece: _Piece, graph: Graph, source: Module) -> Module:
    module = ir.Module.create()
    for name in _MODULE_ATTRIBUTES:
        if name in source.operation.attributes:
            module.operation.attributes[name] = source.operation.attributes[name]
    taken, made = ([graph.values[v].type for v in own] for own in (piece.arguments, piece.results))
    with ir.InsertionPoint(module.body):
        for op in mlir.operations(source.body):
            if op.name != "func.func":  # A mesh.
                op.clone()
        main = func.FuncOp(mlir.ENTRY, (taken, made))
    _keep_shardings(graph.function, main, "arg_attrs", range(graph.arguments), piece.arguments)
    _keep_shardings(graph.function, main, "res_attrs", graph.returns, piece.results)

    block = main.add_entry_block()
    copies = dict(zip(piece.arguments, block.arguments, strict=True))
    callers: list[Op] = []
    with ir.InsertionPoint(block):
        for index in piece.nodes:
            node = graph.nodes[index]
            copy = node.op.clone().operation
            for op in (copy, *mlir.walk(copy)):
                edits.discard(op, *edits.MARKS)
                for position, value in enumerate(op.operands):
                    if (number := graph.numbers.get(value)) is not None:
                        op.operands[position] = copies[number]
                if mlir.callees(op):
                    callers.append(op)
            copies.update(zip(node.writes, copy.results, strict=True))
        func.return_([copies[value] for value in piece.results])
    if callers:
        ops = mlir.reached(callers, functions := mlir.functions(source))
        for name in dict.fromkeys(name for op in ops for name in mlir.callees(op)):
            functions[name].clone(ip=ir.InsertionPoint(module.body))
    mlir.run_passes(module, "cse,strip-debuginfo")
    return module


def _keep_shardings(source: Op, dest: Op, key: str, old: Sequence[int], new: Sequence[int]) -> None:
    if key not in source.attributes:
        return
    attributes, position = source.attributes[key], {value: p for p, value in enumerate(old)}
    kept: list[dict[str, Any]] = []
    for value in new:
        found = attributes[position[value]] if value in position else {}
        kept.append({name: found[name] for name in _SHARDINGS if name in found})
    if any(kept):
        dest.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in kept])


def _stage_names(
    layers: Sequence[Sequence[str]],
    operands: Sequence[Sequence[Operand]],
    ops: Sequence[Sequence[Op]],
) -> list[str]:
    """A distinct name for each stage: from its layers, else its weights, else its locations."""
    names: dict[str, None] = {}
    for index, (held, taken, inside) in enumerate(zip(layers, operands, ops, strict=True)):
        weights = [operand for operand in taken if operand.kind == "weight"]
        name = _range(held) or _from_weights(weights) or _from_scopes(inside) or f"stage{index}"
        names[name if name not in names else f"{name} (stage {index})"] = None
    return list(names)


def _range(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return "..".join(dict.fromkeys(distinct[:1] + distinct[-1:]))


def _from_weights(weights: Sequence[Operand]) -> str:
    paths = [weight.name for weight in weights]
    numbered = [match[1] for path in paths if (match := _NUMBERED_PREFIX.match(path))]
    owners = [re.split(r"[./](?=[^./]*$)", path)[0] for path in paths if re.search("[./]", path)]
    folders = {owner.strip("/") for owner in owners}
    shared = posixpath.commonpath(list(folders)) if len(folders) > 2 else ""
    return _range(numbered) or shared or _range(owners)


def _from_scopes(ops: Sequence[Op]) -> str:
    sample = ops[:: len(ops) // 64 + 1]  # Printing a location is slow.
    scopes = Counter(match[1] for op in sample if (match := _SCOPE.match(str(op.location))))
    return scopes.most_common(1)[0][0] if scopes else ""
