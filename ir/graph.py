"""A function's dataflow as plain numbers, so that planning touches each MLIR op once."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.codes import is_decoding
from hloflow.ir.mlir import Module, Op, Type, Value
from hloflow.spec import dtypes


def op_names(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


SOURCES = op_names("constant iota create_token") | {"chlo.constant", "sdy.constant"}
VIEWS = SOURCES | op_names("broadcast_in_dim broadcast reshape transpose convert")
TAKE_SHAPES = op_names(
    "dynamic_reshape dynamic_broadcast_in_dim dynamic_iota dynamic_pad dynamic_gather "
    "dynamic_conv real_dynamic_slice rng custom_call"
)
_EFFECTS = op_names("send recv infeed outfeed rng")


def has_effect(op: Op) -> bool:
    """Whether running the op matters even if nothing uses its results. Regions aren't searched."""
    if op.name == mlir.CUSTOM_CALL:
        return bool(mlir.attribute(op, "has_side_effect"))
    return op.name in _EFFECTS


def _byte_size(value_type: Type) -> float:
    """Infinite for what can't pass between programs: a tuple, or a quantised tensor."""
    if mlir.is_token(value_type):
        return 0
    if not isinstance(value_type, ir.RankedTensorType) or not value_type.has_static_shape:
        return math.inf
    dtype = dtypes.BY_MLIR.get(str(value_type.element_type))
    return dtype.itemsize * math.prod(value_type.shape) if dtype else math.inf


@dataclass
class OpNode:
    """A top-level op."""

    op: Op
    name: str
    reads: tuple[int, ...]
    """Its operands, then the outer values that its regions use."""
    writes: range
    effect: bool


@dataclass
class Graph:
    """The live ops of a function, in program order. Values are numbered, arguments first."""

    function: Op
    arguments: int
    values: list[Value] = field(default_factory=list)
    numbers: dict[Value, int] = field(default_factory=dict)
    sizes: list[float] = field(default_factory=list)
    nodes: list[OpNode] = field(default_factory=list)
    producer: dict[int, int] = field(default_factory=dict)
    """From a value to its node. Arguments have none."""
    returns: tuple[int, ...] = ()

    @classmethod
    def of(cls, module: Module, kept_results: int | None = None) -> Graph:
        """The ops of `main` that its first `kept_results` results, or a side effect, depend on."""
        block = mlir.main_block(module)
        graph = cls(mlir.main(module), len(block.arguments))
        size_of: dict[Type, float] = {}

        def number(values: list[Value]) -> range:
            first = len(graph.values)
            for value in values:
                graph.numbers[value] = len(graph.values)
                graph.values.append(value)
                if (value_type := value.type) not in size_of:
                    size_of[value_type] = _byte_size(value_type)
                graph.sizes.append(size_of[value_type])
            return range(first, len(graph.values))

        number(list(block.arguments))
        effectful = _functions_with_effects(module)
        *ops, terminator = mlir.operations(block)
        nodes = []
        for op in ops:
            whole = list(edits.with_nested(op))
            used = (graph.numbers.get(value) for inner in whole for value in inner.operands)
            reads = tuple(value for value in used if value is not None)
            effect = any(_reaches_effect(inner, effectful) for inner in whole)
            nodes.append(OpNode(op, op.name, reads, number(list(op.results)), effect))
        graph.returns = tuple(graph.numbers[value] for value in terminator.operands)

        needed = set(graph.returns[:kept_results])
        for node in reversed(nodes):
            if node.effect or not needed.isdisjoint(node.writes):
                needed.update(node.reads)
                graph.nodes.append(node)
        graph.nodes.reverse()
        graph.producer = {v: index for index, node in enumerate(graph.nodes) for v in node.writes}
        return graph

    def parents(self, node: OpNode) -> list[int]:
        return [self.producer[value] for value in node.reads if value >= self.arguments]

    def maker(self, value: int) -> OpNode | None:
        return self.nodes[self.producer[value]] if value in self.producer else None

    def probe_of(self, value: int) -> str | None:
        """The name under which the source's reference reports this value, if it has one."""
        node = self.maker(value)
        if node and (probe := mlir.attribute(node.op, edits.PROBE)):
            return f"{probe}#{value - node.writes.start}"
        return None


def _reaches_effect(op: Op, effectful: set[str]) -> bool:
    return has_effect(op) or bool(effectful and effectful.intersection(mlir.callees(op)))


def _functions_with_effects(module: Module) -> set[str]:
    functions = mlir.functions(module)
    runs = {name: mlir.reached(mlir.walk(op), functions) for name, op in functions.items()}
    return {name for name, ops in runs.items() if name != mlir.ENTRY and any(map(has_effect, ops))}


def working_bytes(module: Module) -> int:
    """The peak of live inner values if `main`'s ops ran in order, unfused and at least in f32.

    Views and decodings of arguments aren't counted: what copies of weights take is projected apart.
    """
    graph = Graph.of(module)
    last_use = {value: index for index, node in enumerate(graph.nodes) for value in node.reads}
    live: dict[int, float] = {}
    total = peak = 0.0
    for index, node in enumerate(graph.nodes):
        if is_decoding(node.op):
            continue
        if node.name not in VIEWS or any(value in live for value in node.reads):
            for value in (value for value in node.writes if graph.sizes[value] < math.inf):
                is_half = "f16>" in str(graph.values[value].type)
                live[value] = graph.sizes[value] * (2 if is_half else 1)
                total += live[value]
        peak = max(peak, total)
        total -= sum(live.pop(value, 0) for value in node.reads if last_use[value] == index)
    return int(peak)
