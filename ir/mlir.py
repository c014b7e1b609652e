"""Contexts, parsing and serialising, and the few walks that every pass needs."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jax.errors import JaxRuntimeError
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import jax_internals
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Shape
from hloflow.spec.errors import InputError
from hloflow.spec.signature import TOKEN, TensorSpec

# The bindings' annotations are incomplete, so mypy doesn't check these aliases.
Module = Any
Op = Any
Value = Any
Type = Any

ENTRY = "main"
CUSTOM_CALL = "stablehlo.custom_call"
POLYMORPHIC = "jax.uses_shape_polymorphism"

USUAL_VERSION = "1.13.7"
"""Of StableHLO. It is fixed, so that a bundle opens on every supported jaxlib."""
_OLDEST_JAXLIBS_VERSION = "1.17.0"

_TOKEN_TYPE = "!stablehlo.token"


@contextmanager
def context() -> Iterator[Any]:
    """A fresh context with JAX's dialects. Everything made in it must be used inside it."""
    with jax_internals.make_ir_context() as made, ir.Location.unknown():
        yield made


def parse(data: bytes) -> Module:
    """Text, bytecode or a portable artifact, as StableHLO. Raises ValueError with the reason."""
    reasons: list[str] = []

    def collect(diagnostic: Any) -> bool:
        reasons.append(f"{diagnostic.location}: {diagnostic.message}")
        return True

    with ir.Context.current.attach_diagnostic_handler(collect):
        try:
            return stablehlo.deserialize_portable_artifact(ir.Context.current, data)
        except ValueError as error:
            failure = str(error)
    raise ValueError(reasons[0] if reasons else failure)


@contextmanager
def parsed(data: bytes) -> Iterator[Module]:
    """`parse`, in a context of its own."""
    with context():
        yield parse(data)


def to_bytecode(module: Module) -> bytes:
    """Bytecode that this version of jaxlib reads, with locations kept."""
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def serialise(module: Module, version: str | None, *, mixed: bool) -> tuple[bytes, str]:
    """A portable artifact and its version: by default the oldest of three that can hold it.

    One that is `mixed` may keep other dialects, such as Shardy's. Raises ValueError.
    """
    bytecode, cause = to_bytecode(module), ""
    usual = [USUAL_VERSION, _OLDEST_JAXLIBS_VERSION, stablehlo.get_current_version()]
    for attempt in [version] if version else usual:
        for expand in (False, True):
            try:
                written = _in_older_ops(bytecode) if expand else bytecode
                made = jax_internals.serialize_portable_artifact(written, attempt, mixed)
                return bytes(made), attempt
            except JaxRuntimeError as error:
                cause = " ".join(str(error).split())[:400]
    raise ValueError(cause)


def _in_older_ops(bytecode: bytes) -> bytes:
    """With the ops that the oldest supported jaxlib lacks written as JAX used to write them."""
    module = parse(bytecode)
    stablehlo.register_stablehlo_passes()
    run_passes(module, f"stablehlo-compatibility-expander{{target={_OLDEST_JAXLIBS_VERSION}}}")
    for op in find(module.operation, "stablehlo.fma"):
        with ir.InsertionPoint(op), op.location:  # That pass leaves it.
            a, b, c = op.operands
            op.result.replace_all_uses_with(stablehlo.add(stablehlo.multiply(a, b), c))
        op.erase()
    return to_bytecode(module)


def to_portable(module: Module) -> bytes:
    """A bundle's program. Every supported jaxlib reads it, unless an op has no older form."""
    return serialise(module, None, mixed=True)[0]


def run_passes(module: Module, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)


def functions(module: Module) -> dict[str, Op]:
    """The module's functions, by name."""
    ops = (view.operation for view in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "func.func"}


def main(module: Module) -> Op:
    return functions(module)[ENTRY]


def main_block(module: Module) -> Any:
    return body(main(module))


def body(op: Op) -> Any:
    """The one block of a function, or of an op's first region."""
    return op.regions[0].blocks[0]


def operations(block: Any) -> list[Op]:
    return [view.operation for view in block.operations]


def walk(op: Op) -> Iterator[Op]:
    """Every op nested in `op`, parents first, in program order."""
    for region in op.regions:
        for block in region.blocks:
            for inner in operations(block):
                yield inner
                if len(inner.regions):
                    yield from walk(inner)


def find(op: Op, *names: str) -> list[Op]:
    """The ops of these kinds that are nested in `op`. They may be edited as the list is used."""
    return [inner for inner in walk(op) if inner.name in names]


def blocks(op: Op) -> list[Any]:
    return [block for region in op.regions for block in region.blocks]


def defined_by(op: Op) -> list[Value]:
    """An op's results, and the arguments of its own blocks."""
    return [*op.results, *(argument for block in blocks(op) for argument in block.arguments)]


def attribute(op: Op, name: str) -> Any:
    """A string's, a number's or a flag's value; None if the op lacks it."""
    return op.attributes[name].value if name in op.attributes else None


def call_target(op: Op) -> str:
    """What a custom call calls; "" for any other op."""
    return str(op.attributes["call_target_name"].value) if op.name == CUSTOM_CALL else ""


def callees(op: Op) -> list[str]:
    """The functions that one op refers to."""
    if op.name == "func.call":
        return [op.attributes["callee"].value]
    if op.name == "stablehlo.composite":
        return [op.attributes["decomposition"].value]
    if op.name == "stablehlo.custom_call" and "called_computations" in op.attributes:
        return [symbol.value for symbol in op.attributes["called_computations"]]
    return []


def reached(
    ops: Iterable[Op], functions: Mapping[str, Op], opaque: Collection[str] = ()
) -> Iterator[Op]:
    """These ops, then those of each function that they lead to, but not by `opaque` composites."""
    parts, seen = [ops], set()
    for part in parts:  # The list grows as callees are found.
        for op in part:
            yield op
            if op.name == "stablehlo.composite" and attribute(op, "name") in opaque:
                continue
            for name in callees(op):
                if name not in seen:
                    seen.add(name)
                    parts.append(walk(functions[name]))


def signature(function: Op) -> Any:
    """The types of its `inputs` and `results`."""
    return function.attributes["function_type"].value


def set_signature(function: Op, inputs: Sequence[Type], results: Sequence[Type]) -> None:
    declared = ir.FunctionType.get(list(inputs), list(results))
    function.attributes["function_type"] = ir.TypeAttr.get(declared)


def tensor_type(dtype: str, shape: Sequence[int]) -> Type:
    return ir.RankedTensorType.get(list(shape), ir.Type.parse(dtypes.named(dtype).mlir))


def reshaped_type(like: Value, shape: Sequence[int]) -> Type:
    return ir.RankedTensorType.get(list(shape), like.type.element_type)


def static_type(value_type: Type) -> tuple[str, Shape] | None:
    """The element type and shape of a plain tensor type whose dimensions are all known."""
    if not isinstance(value_type, ir.RankedTensorType) or not value_type.has_static_shape:
        return None
    dtype = dtypes.BY_MLIR.get(str(value_type.element_type))
    return (dtype.name, tuple(value_type.shape)) if dtype and not value_type.encoding else None


def shape_of(value: Value) -> list[int]:
    return list(getattr(value.type, "shape", ()))


def element_of(value: Value) -> str:
    return str(value.type.element_type)


def is_tuple(value_type: Type) -> bool:
    return isinstance(value_type, ir.TupleType)


def members(tuple_type: Type) -> list[Type]:
    return [tuple_type.get_type(index) for index in range(tuple_type.num_types)]


def token_type() -> Type:
    return ir.Type.parse(_TOKEN_TYPE)


def is_token(value_type: Type) -> bool:
    return str(value_type) == _TOKEN_TYPE


def spec_of(name: str, value_type: Type) -> TensorSpec:
    """A tensor or token type, as the manifest records it."""
    if is_token(value_type):
        return TensorSpec(name=name, dtype=TOKEN, shape=())
    ranked = isinstance(value_type, ir.RankedTensorType)
    dtype = dtypes.BY_MLIR.get(str(value_type.element_type)) if ranked else None
    if dtype is None:
        raise InputError(
            f"{name} has the type {value_type}, which can't be an input, output or weight",
            "Export the function with ranked tensors of numbers or booleans.",
        )
    shape = tuple(size if size >= 0 else None for size in value_type.shape)
    return TensorSpec(name=name, dtype=dtype.name, shape=shape)
