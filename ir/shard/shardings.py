"""Sharding annotations: reading a program's own, and writing ours in Shardy's dialect."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value
from hloflow.spec.stacking import Stacking

Split = tuple[int, ...]
"""Into how many equal parts each dimension is cut."""

_SHARDY, _GSPMD = "sdy.sharding", "mhlo.sharding"
_PARTITIONS = "mhlo.num_partitions"
_MESH, _AXIS = "mesh", "model"
_PER_DEVICE = ("sdy.manual_computation", "SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")
CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard")

_MESH_AXIS = re.compile(r'"((?:[^"\\]|\\.)*)"=(\d+)')
_USED_AXIS = re.compile(r'"((?:[^"\\]|\\.)*)"(?::\(\d+\)(\d+))?')
_DIMENSIONS = re.compile(r", \[(\{.*?)\]")
_TILES = re.compile(r"devices=\[([\d,]+)\]")


def _meshes(module: Module) -> dict[str, Op]:
    ops = mlir.operations(module.body)
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "sdy.mesh"}


def _axis_sizes(mesh: object) -> dict[str, int]:
    return {name: int(size) for name, size in _MESH_AXIS.findall(str(mesh))}


def _tiles(sharding: object) -> list[int]:
    found = _TILES.search(str(sharding))
    return [int(count) for count in found[1].split(",")] if found else []


def partitions(module: Module) -> int:
    """How many devices run the module together."""
    counts = [int(mlir.attribute(module.operation, _PARTITIONS) or 1)]
    for mesh in _meshes(module).values():
        counts.append(math.prod(_axis_sizes(mesh.attributes["mesh"]).values()))
    if max(counts) == 1 and (main := mlir.functions(module).get(mlir.ENTRY)):
        edges = (*edits.argument_attributes(main), *edits.result_attributes(main))
        counts += [math.prod(_tiles(edge[_GSPMD])) for edge in edges if _GSPMD in edge]
    return max(counts)


def has_code_for_each_device(module: Module) -> bool:
    """As `shard_map` writes. Any other module means the same without its annotations."""
    return partitions(module) > 1 and any(name in str(module) for name in _PER_DEVICE)


def set_partitions(module: Module, count: int) -> None:
    module.operation.attributes[_PARTITIONS] = ir.Attribute.parse(f"{count} : i32")


def uses_shardy(module: Module) -> bool:
    """Otherwise its annotations are GSPMD's, which Shardy would silently ignore."""
    attributes, key = module.operation.attributes, "mhlo.frontend_attributes"
    return (key in attributes and "xla.sdy" in str(attributes[key])) or bool(_meshes(module))


def argument_splits(module: Module) -> tuple[Split | None, ...]:
    """For each argument of `main` its split, or None where every device has all of it."""
    main, meshes = mlir.main(module), _meshes(module)
    found: list[Split | None] = []
    taken = zip(mlir.body(main).arguments, edits.argument_attributes(main), strict=True)
    for value, notes in taken:
        parts: Sequence[int] = ()
        if _SHARDY in notes:
            parts = _shardy_parts(str(notes[_SHARDY]), meshes)
        elif _GSPMD in notes:
            parts = _tiles(notes[_GSPMD])[: getattr(value.type, "rank", 0)]
        found.append(tuple(parts) if math.prod(parts) > 1 else None)
    return tuple(found)


def _shardy_parts(sharding: str, meshes: Mapping[str, Op]) -> list[int]:
    named = re.match(r'#sdy\.sharding<@"?([^,"]+)', sharding)
    sizes = _axis_sizes(meshes[named[1]].attributes["mesh"] if named else sharding)
    dimensions = _DIMENSIONS.search(sharding)
    return [
        math.prod(int(part or sizes[axis]) for axis, part in _USED_AXIS.findall(dimension))
        for dimension in re.findall(r"\{(.*?)\}", dimensions[1] if dimensions else "")
    ]


def of_row(attributes: edits.Attributes, stacking: Stacking) -> edits.Attributes:
    """A stack's sharding, for one layer of it. One that splits the layers means nothing there."""
    text, axes = str(attributes.get(_SHARDY, "")), stacking.axes
    if (listed := _DIMENSIONS.search(text)) and stacking.grid == stacking.shape:
        dimensions = re.findall(r"\{.*?\}(?:p\d+)?", listed[1])
        rest = [each for axis, each in enumerate(dimensions) if axis not in axes]
        own = text[: listed.start(1)] + ", ".join(["{}", *rest]) + text[listed.end(1) :]
        return {_SHARDY: ir.Attribute.parse(own)}
    text = str(attributes.get(_GSPMD, ""))
    whole_rows = not stacking.reorders and "devices=[1," in text
    return {_GSPMD: attributes[_GSPMD]} if whole_rows or "{replicated}" in text else {}


def _sharding(value: Value, axis: int | None, mesh: str = _MESH) -> ir.Attribute:
    rank = getattr(value.type, "rank", 0)
    dimensions = ", ".join(f'{{"{_AXIS}"}}' if d == axis else "{}" for d in range(rank))
    return ir.Attribute.parse(f'#sdy.sharding<@"{mesh}", [{dimensions}]>')


def _constraint(argument: Value) -> ir.Attribute | None:
    """What every use of an argument constrains it to: how an export splits a constant."""
    users = [op for op, _ in edits.users(argument)]
    if users and all(op.name in CONSTRAINTS for op in users):
        asked = {str(op.attributes["sharding"]) for op in users}
        if len(asked) == 1:
            return ir.Attribute.parse(re.sub(r"(, )?\?\}", "}", asked.pop()))
    return None


def close_edges(module: Module, axes: Mapping[int, int], results: Mapping[int, int]) -> None:
    """Split the arguments in `axes` and the `results`, and keep whole whatever else is unannotated.

    Left open, Shardy would choose their splits, and the manifest couldn't state them.
    """
    meshes = _meshes(module)
    if not meshes:
        return
    mesh = max(meshes, key=lambda name: len(_axis_sizes(meshes[name].attributes["mesh"])))
    main = mlir.main(module)
    block = mlir.body(main)
    taken = zip(block.arguments, edits.argument_attributes(main), strict=True)
    made = zip(edits.terminator(block).operands, edits.result_attributes(main), strict=True)
    edits.refresh_signature(
        main,
        [
            {_SHARDY: _constraint(value) or _sharding(value, axes.get(position), mesh), **notes}
            for position, (value, notes) in enumerate(taken)
        ],
        [
            {_SHARDY: _sharding(value, results.get(position), mesh), **notes}
            for position, (value, notes) in enumerate(made)
        ],
    )


def forget(module: Module) -> None:
    """Drop the annotations of a module for one device, where they have no effect."""
    for op in list(mlir.walk(module.operation)):
        if op.name in CONSTRAINTS or mlir.call_target(op) == "Sharding":
            edits.replace(op, list(op.operands))
            continue
        edits.discard(op, _SHARDY, _GSPMD)
        if op.name == "func.func":
            edits.refresh_signature(op, [], [])
    mlir.run_passes(module, "symbol-dce")
    if not mlir.find(module.operation, "sdy.manual_computation"):
        for mesh in _meshes(module).values():
            mesh.erase()


def annotate(
    module: Module,
    count: int,
    axes: Mapping[int, int],
    whole: Sequence[Value],
    results: Mapping[int, int],
) -> None:
    """Spread a module over `count` devices: `axes` by argument, and `whole` gathered on each."""
    set_partitions(module, count)
    mesh = ir.Attribute.parse(f'#sdy.mesh<["{_AXIS}"={count}]>')
    sdy.MeshOp(_MESH, mesh, ip=ir.InsertionPoint.at_block_begin(module.body))
    for value in whole:
        if isinstance(value, ir.OpResult):
            with ir.InsertionPoint.after(value.owner):
                constraint = sdy.ShardingConstraintOp(value, _sharding(value, None)).operation
            value.replace_all_uses_except(constraint.result, constraint)
    close_edges(module, axes, results)
