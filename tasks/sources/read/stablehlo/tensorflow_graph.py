"""Following values through TensorFlow's functions, to and from an `XlaCallModule`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hloflow.ir import limits
from hloflow.spec.errors import InputError
from hloflow.storage.formats.protobuf import Message

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_UNCHANGED = (
    "Identity",
    "IdentityN",
    "ReadVariableOp",
    "PreventGradient",
    "StopGradient",
    "EnsureShape",
    "XlaSharding",
)
_NO_EFFECT = ("NoOp", "Const", "DisableCopyOnRead")
_FIX = (
    "Only a model that is one jax2tf.convert call converts. Move that work into the JAX function."
)


@dataclass(frozen=True)
class Fed:
    """An input of the signature."""

    name: str


@dataclass(frozen=True)
class Captured:
    """A variable or constant, by its place among the saved objects."""

    node: int


@dataclass(frozen=True)
class ModuleResult:
    """A result of the module."""

    index: int


@dataclass(frozen=True, eq=False)
class GraphNode:
    """An op. As a value, it is a `Const`."""

    op: str
    inputs: list[str]
    attributes: dict[str, Message]

    @classmethod
    def of(cls, node: Message) -> GraphNode:
        return cls(node.get(2).text(), node.texts(3), node.map(5))

    def attribute(self, name: str) -> Message:
        return self.attributes.get(name, Message.of(b""))


GraphValue = Fed | Captured | ModuleResult | GraphNode


class Tracer:
    def __init__(self, library: Message, name: str) -> None:
        self._functions = {function.get(1, 1).text(): function for function in library.all(1)}
        self._name = name
        self._calls: list[tuple[GraphNode, list[GraphValue]]] = []
        self._steps = 0
        self.assignments: list[tuple[GraphValue, GraphValue]] = []
        """Each variable that is written, and what with."""

    def module_call(self) -> tuple[GraphNode, list[GraphValue]]:
        """The one `XlaCallModule` that was met, and its operands."""
        if len(self._calls) != 1:
            raise InputError(
                f"the SavedModel {self._name} runs {len(self._calls) or 'no'} XlaCallModule ops, "
                "where one is needed",
                _FIX,
            )
        return self._calls[0]

    def call(self, name: str, arguments: Sequence[GraphValue], depth: int = 0) -> list[GraphValue]:
        function = self._functions[name]
        parameters, outputs = ([a.get(1).text() for a in function.get(1).all(n)] for n in (2, 3))
        nodes = {node.get(1).text(): GraphNode.of(node) for node in function.all(3)}
        known = {key: [value] for key, value in zip(parameters, arguments, strict=True)}

        def value(reference: str, depth: int) -> GraphValue:
            node, _, output = reference.partition(":")
            return results(node, depth)[int(output.rpartition(":")[2] or 0)]

        def results(key: str, depth: int) -> list[GraphValue]:
            if depth > limits.MAX_NESTING:
                raise limits.too_deep(self._name, "TensorFlow's ops", limits.MAX_NESTING)
            if key not in known:
                operands = [value(i, depth + 1) for i in nodes[key].inputs if i[:1] != "^"]
                known[key] = self._apply(nodes[key], operands, depth + 1)
            return known[key]

        # An op whose result nothing takes may still have an effect, which mustn't be dropped.
        for key in function.map(6).values():
            results(key.text(), depth)
        returned = function.map(4)
        return [value(returned[output].text(), depth) for output in outputs]

    def _apply(self, node: GraphNode, operands: list[GraphValue], depth: int) -> list[GraphValue]:
        self._steps += 1
        if self._steps > limits.MAX_OPS:
            raise limits.too_many_ops(self._name)
        types = (node.attribute(name).number(6) for name in ("SrcT", "DstT"))
        if node.op in _UNCHANGED or (node.op == "Cast" and len(set(types)) == 1):
            return operands
        if node.op in _NO_EFFECT:
            return [node]
        if node.op == "AssignVariableOp":
            self.assignments.append((operands[0], operands[1]))
            return [node]
        if node.op in _CALLS:
            return self.call(node.attribute("f").get(10, 1).text(), operands, depth)
        if node.op == "XlaCallModule":
            self._calls.append((node, operands))
            return [ModuleResult(n) for n, _ in enumerate(node.attribute("Tout").get(1).numbers(6))]
        raise InputError(
            f"the SavedModel {self._name} runs TensorFlow's {node.op} op outside an XlaCallModule",
            _FIX,
        )
