"""A function's stages as one module again, for one device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import constants, edits, mlir
from hloflow.ir.mlir import Module, Op, Value
from hloflow.ir.rewrite import expert_stacks, inline
from hloflow.ir.shard import shardings
from hloflow.spec.errors import InputError
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import Operand, StagedFunction
from hloflow.storage.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class Edge:
    """What the joined `main` takes and returns, in order."""

    arguments: Sequence[Operand]
    """Every input and whole weight that the stages take. A token may be left out."""
    outputs: Sequence[str]


def join(
    function: StagedFunction,
    programs: Mapping[str, bytes],
    weights: Mapping[str, LazyTensor],
    edge: Edge,
) -> Module:
    """A weight that `weights` holds in another type than its stages take is converted inside."""
    function = expert_stacks.taken_apart(function, programs := dict(programs))
    module = edits.module_of([], [], [])
    block = mlir.main_block(module)
    end = edits.terminator(block)
    keys = dict.fromkeys(stage.program for stage in function.stages)
    callees = {key: _adopt(module, programs[key], f"stage{n}") for n, key in enumerate(keys)}
    inputs = {spec.name: spec for spec in function.inputs}
    values: dict[Operand, Value] = {}
    for operand in edge.arguments:
        held = weights[operand.name] if operand.kind == "weight" else inputs[operand.name]
        location = ir.Location.name(operand.name)
        values[operand] = block.add_argument(_type_of(held.dtype, held.shape), location)
    for spec in function.inputs:
        if (operand := Operand(kind="input", name=spec.name)) not in values and spec.dtype == TOKEN:
            values[operand] = edits.new_token(end)

    for stage in function.stages:
        callee = callees[stage.program]
        signature = mlir.signature(callee)
        pairs = zip(stage.arguments, signature.inputs, strict=True)
        taken = [_argument(end, operand, wanted, values) for operand, wanted in pairs]
        symbol = ir.FlatSymbolRefAttr.get(mlir.attribute(callee, "sym_name"))
        call = edits.insert(end, "func.call", signature.results, taken, callee=symbol)
        names = (Operand(kind="value", name=spec.name) for spec in stage.outputs)
        values.update(zip(names, call.results, strict=True))
    results = dict(zip((spec.name for spec in function.outputs), function.results, strict=True))
    returned = [values[Operand(kind="value", name=results[name])] for name in edge.outputs]
    edits.set_returned(block, returned)
    name_edge(module, edge)
    inline.inline_calls(module)
    inline.merge_equal_functions(module, inline.callees_first(module, "the bundle"))
    mlir.run_passes(module, "cse")
    return module


def name_edge(module: Module, edge: Edge) -> None:
    """As JAX does it, in attributes, since text is printed without locations."""
    main = mlir.main(module)
    for value, operand in zip(mlir.body(main).arguments, edge.arguments, strict=True):
        value.set_location(ir.Location.name(operand.name))
    edits.refresh_signature(
        main,
        [{"jax.arg_info": ir.StringAttr.get(operand.name)} for operand in edge.arguments],
        [{"jax.result_info": ir.StringAttr.get(f"result['{name}']")} for name in edge.outputs],
    )


def _type_of(dtype: str, shape: Sequence[int | None]) -> mlir.Type:
    if dtype == TOKEN:
        return mlir.token_type()
    unknown = ir.ShapedType.get_dynamic_size()
    return mlir.tensor_type(dtype, [unknown if size is None else size for size in shape])


def _adopt(module: Module, program: bytes, prefix: str) -> Op:
    """Move a program's functions into `module`, under names of their own, and give its entry."""
    stage = mlir.parse(program)
    if shardings.has_code_for_each_device(stage):
        raise InputError(
            "the bundle has code written for each of several devices (shard_map), and an export "
            "is for one",
            "Export the source for one device, and convert that.",
        )
    shardings.forget(stage)
    if mlir.POLYMORPHIC in (attributes := stage.operation.attributes):
        module.operation.attributes[mlir.POLYMORPHIC] = attributes[mlir.POLYMORPHIC]
    functions, end = mlir.functions(stage), ir.InsertionPoint(module.body)
    for name, function in functions.items():
        edits.rename(stage, function, f"{prefix}.{name}")
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    copies = {name: function.clone(ip=end).operation for name, function in functions.items()}
    return copies[mlir.ENTRY]


def _argument(
    end: Op, operand: Operand, wanted: mlir.Type, values: Mapping[Operand, Value]
) -> Value:
    value = values[operand.replace(index=None)]
    with ir.InsertionPoint(end), end.location:
        if (row := operand.index) is not None:
            rest = mlir.shape_of(value)[1:]
            starts, limits = [row] + [0] * len(rest), [row + 1, *rest]
            value = stablehlo.slice(value, starts, limits, [1] * len(limits))
        return value if value.type == wanted else stablehlo.convert(wanted, value)


def inline_weights(module: Module, edge: Edge, weights: Mapping[str, LazyTensor]) -> Edge:
    """Make constants of the weight arguments that `weights` has, and give the edge that is left."""
    block = mlir.main_block(module)
    kept = list(edge.arguments)
    for position, operand in reversed(list(enumerate(kept))):
        if operand.kind == "weight" and operand.name in weights:
            constant = constants.insert_tensor(block.operations[0].operation, weights[operand.name])
            constant.location = ir.Location.name(operand.name)
            block.arguments[position].replace_all_uses_with(constant.result)
            block.erase_argument(position)
            del kept[position]
    left = Edge(kept, edge.outputs)
    name_edge(module, left)
    return left
