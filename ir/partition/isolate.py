"""Each distinct op of a function as a module of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from jaxlib.mlir import ir

from hloflow.ir import constants, edits, effects, graph, mlir, scalars
from hloflow.ir.mlir import Module, Op, Value, callees
from hloflow.ir.rewrite import inline, tuples
from hloflow.ir.shard import shardings
from hloflow.spec import dtypes
from hloflow.spec.dataflow import Call, Dataflow
from hloflow.spec.ops import Ops, Variant
from hloflow.storage.tensors.encodings import SplatTensor

_TERMINATORS = ("func.return", "stablehlo.return")
# Compilers must see these ops' constant operands: shapes, initial and padding values, bounds.
_NEED_CONSTANTS = graph.TAKE_SHAPES | graph.op_names(
    "reduce reduce_window select_and_scatter pad while set_dimension_size"
)
_FOLDABLE = scalars.ARITHMETIC | graph.op_names("constant concatenate slice iota")
_MOST_CONSTANT_ELEMENTS = 64
_LONGEST_CONSTANT_CHAIN = 8


def isolate(module: Module) -> Ops:
    """The ops of `main`, of its regions and of the functions that its composites name."""
    inline.inline_calls(module)
    shardings.forget(module)
    for op in mlir.walk(module.operation):
        edits.discard(op, edits.PROBE)
    isolator = _Isolator(module)
    block = mlir.main_block(module)
    numbers = {value: number for number, value in enumerate(block.arguments)}
    arguments, steps = tuple(numbers.values()), []
    for op in mlir.operations(block)[:-1]:
        variant, taken, returned = isolator.count(op)
        for inner in isolator.within(op):
            isolator.count(inner)
        writes = tuple(numbers.setdefault(value, len(numbers)) for value in returned)
        reads = tuple(numbers.setdefault(value, len(numbers)) for value in taken)
        value = constants.value_of(op) if op.name == constants.CONSTANT else None
        steps.append(Call((variant, value), reads, writes))
    return Ops(tuple(isolator.variants), Dataflow(arguments, tuple(steps), ()))


def signature_of(op: Op) -> str:
    name = mlir.attribute(op, "call_target_name") or mlir.attribute(op, "name")
    taken, made = (", ".join(str(v.type) for v in values) for values in (op.operands, op.results))
    return (f"@{name}" if name else "") + f"({taken}) -> ({made})"


class _Isolator:
    def __init__(self, module: Module) -> None:
        self.variants: list[Variant] = []
        self._functions = mlir.functions(module)
        self._numbers: dict[str, int] = {}

    def within(self, op: Op) -> Iterator[Op]:
        for each in edits.with_nested(op):
            if each != op and each.name not in _TERMINATORS:
                yield each
            for name in callees(each):
                yield from self.within(self._functions[name])

    def count(self, op: Op) -> tuple[int, list[Value], list[Value]]:
        """The op's variant, and the values that are its module's arguments and results."""
        kept, taken = _operands(op)
        # A token that nothing takes is no result, and some compilers accept only such a one.
        returned = [v for v in op.results if not mlir.is_token(v.type) or edits.is_used(v)]
        key = str(op.result.type) if op.name == constants.CONSTANT else ""
        if key not in self._numbers:
            module = edits.module_of([*kept, op], taken, returned)
            key = key or module.operation.get_asm(print_generic_op_form=True)
            if key not in self._numbers:
                self._numbers[key] = len(self.variants)
                self.variants.append(self._variant(op, module, taken, returned))
        variant = self.variants[number := self._numbers[key]]
        self.variants[number] = replace(variant, count=variant.count + 1)
        return number, taken, returned

    def _variant(self, op: Op, module: Module, taken: list[Value], made: list[Value]) -> Variant:
        inner = list(self.within(op))
        for name in dict.fromkeys(name for each in (op, *inner) for name in callees(each)):
            self._functions[name].clone(ip=ir.InsertionPoint(module.body))
        tuples.flatten_signature(mlir.main(module))
        plain = all(mlir.static_type(value.type) for value in (*taken, *made))
        # An effect would wait for its host, and random numbers differ between compilers.
        repeatable = not any(
            graph.has_effect(each) or effects.effect_of(each) or "stablehlo.rng" in each.name
            for each in (op, *inner)
        )
        return Variant(
            name=op.name,
            signature=signature_of(op),
            module=module.operation.get_asm(),
            inner=frozenset((each.name, signature_of(each)) for each in inner),
            arguments=tuple(mlir.spec_of(f"arg{n}", v.type) for n, v in enumerate(taken) if plain),
            runs=plain and repeatable and bool(made),
        )


def _constant_ops(value: Value, depth: int = 0) -> list[Op] | None:
    """The ops that compute a small value from constants alone, operands first."""
    op, typed = edits.producer(value), mlir.static_type(value.type)
    if op is None or typed is None or op.name not in _FOLDABLE or depth > _LONGEST_CONSTANT_CHAIN:
        return None
    if dtypes.byte_size("bool", typed[1]) > _MOST_CONSTANT_ELEMENTS:
        return None
    found: list[Op] = []
    for operand in op.operands:
        if (earlier := _constant_ops(operand, depth + 1)) is None:
            return None
        found += earlier
    return [*found, op]


def _operands(op: Op) -> tuple[list[Op], list[Value]]:
    """The constant ops that stay with `op`, and the values that become arguments."""
    kept, taken = dict[Op, None](), []
    captured = {v for inner in mlir.walk(op) for v in inner.operands}
    for value in dict.fromkeys(edits.free_values(op)):
        stays = value in captured or op.name in _NEED_CONSTANTS
        if stays and (ops := _constant_ops(value)):
            kept.update(dict.fromkeys(ops))
        else:
            taken.append(value)
    return list(kept), taken


def hollowed(text: str, failed: Collection[tuple[str, str]]) -> str | None:
    """A variant's module with zeros for those of its inner ops that failed alone, if that works."""
    module = mlir.parse(text.encode())
    top = set(mlir.operations(mlir.main_block(module)))
    for op in reversed(list(mlir.walk(module.operation))):
        if op in top or (op.name, signature_of(op)) not in failed:
            continue
        zeros = []
        for value in op.results:
            if mlir.is_token(value.type):
                zeros.append(edits.new_token(op))
            elif typed := mlir.static_type(value.type):
                zero = SplatTensor(*typed, bytes(dtypes.named(typed[0]).itemsize))
                zeros.append(constants.insert_tensor(op, zero).result)
            else:
                return None
        edits.replace(op, zeros)
    return str(module.operation.get_asm())
