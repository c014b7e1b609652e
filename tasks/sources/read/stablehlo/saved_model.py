"""A TensorFlow SavedModel that wraps one `XlaCallModule`, read in place and without TensorFlow.

The walk starts from a signature, because jax2tf also saves the module of a gradient. Numbers in
calls to `get` and `all` are field numbers of TensorFlow's `.proto` files.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, some
from hloflow.storage.checkpoints.tensorflow import DTYPES, VARIABLES, TensorFlowCheckpoint, shape_of
from hloflow.storage.formats.protobuf import Message
from hloflow.storage.fs import files
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.storage.tensors.lazy import InlineTensor, LazyTensor, RawTensor
from hloflow.tasks.base.origin import Container
from hloflow.tasks.sources.read.stablehlo.tensorflow_graph import (
    Captured,
    Fed,
    GraphNode,
    GraphValue,
    ModuleResult,
    Tracer,
)

GRAPH, MAGIC = "saved_model.pb", b"\x08\x01\x12"
_DEFAULT_SIGNATURE = "serving_default"
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_NEWEST_CALL_VERSION = 10
_COUNTER = re.compile(r"(^|/)(save_counter|seed_generator_state)$")
# The field of a TensorProto that lists its values, where they aren't given as raw bytes.
_LISTED_FLOATS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_LISTED_INTEGERS = {
    "int64": 10,
    "bool": 11,
    "float16": 13,
    "bfloat16": 13,
    "uint32": 16,
    "uint64": 17,
}


def open_saved_model(folder: str, signature: str | None) -> Container:
    with _opened(folder) as saved:
        return saved.source(signature)


def signatures_of(folder: str) -> list[str]:
    with _opened(folder) as saved:
        return list(saved.signatures)


@contextmanager
def _opened(folder: str) -> Iterator[_SavedModel]:
    span = ByteRange.whole(files.require(files.join(folder, GRAPH)))
    try:
        with span.open() as reader:
            graphs = Message(reader.read, 0, span.size).all(2)
            if not graphs:
                raise ValueError("it holds no graph")
            yield _SavedModel(folder, span, graphs[0])
    except (ValueError, LookupError) as error:
        raise InputError(
            f"the SavedModel {folder} is truncated or damaged: {error}",
            "Finish the download or the copy, or save it again.",
        ) from None


class _SavedModel:
    def __init__(self, folder: str, span: ByteRange, meta_graph: Message) -> None:
        self.folder, self.span, self.meta_graph = folder, span, meta_graph
        self.objects, self.functions = meta_graph.get(7).all(1), meta_graph.get(7).map(2)
        holder = self._children(self.objects[0]).get("signatures") if self.objects else None
        self.signatures = self._children(holder) if holder else {}

    def _children(self, node: Message) -> dict[str, Message]:
        return {child.get(2).text(): self.objects[child.number(1)] for child in node.all(1)}

    def _signature(self, wanted: str | None) -> tuple[str, Message]:
        if not (signatures := self.signatures):
            raise InputError(
                f"the SavedModel {self.folder} has no signature",
                "Save it with tf.saved_model.save(module, path, signatures=concrete_function).",
            )
        only = next(iter(signatures)) if len(signatures) == 1 else _DEFAULT_SIGNATURE
        if (wanted or only) not in signatures:
            cause = f"has no signature {wanted}" if wanted else "has no clear entry function"
            raise InputError(
                f"the SavedModel {self.folder} {cause}: its signatures are {some(signatures, 10)}",
                "Choose one with --entry.",
            )
        return wanted or only, signatures[wanted or only].get(8)

    def source(self, wanted: str | None) -> Container:
        key, bare = self._signature(wanted)
        function = bare.get(1).text()
        concrete, described = self.functions[function], self.meta_graph.map(5)[key]
        fed = [Fed(name) for name in bare.texts(2)]
        tracer = Tracer(self.meta_graph.get(2, 2), self.folder)
        results = tracer.call(function, [*fed, *map(Captured, concrete.numbers(2))])
        call, operands = tracer.module_call()
        self._refuse_unsupported(call)
        outputs: dict[int, str] = {}
        for name, result in zip(sorted(described.map(2)), results, strict=True):
            if not isinstance(result, ModuleResult) or result.index in outputs:
                raise InputError(
                    f"the output {name} of {self.folder} isn't one of its module's results",
                    "Return it from the JAX function, and save the model again.",
                )
            outputs[result.index] = name
        inputs = {n: value.name for n, value in enumerate(operands) if isinstance(value, Fed)}
        shapes = {n: shape_of(described.map(1)[name].get(3)) for n, name in inputs.items()}
        module = call.attributes["module"].get(2)
        platforms = call.attribute("platforms").get(1).texts(2)
        source = Container(
            span=self.span.part(module.start, module.size),
            name=self.folder,
            kind="TensorFlow SavedModel",
            platforms=tuple(platform.lower() for platform in platforms),
            inputs=inputs,
            shapes={n: shape for n, shape in shapes.items() if shape and min(shape) >= 0},
            outputs=outputs,
        )
        source = self._with_weights(source, operands)
        return replace(source, assigned=_assigned(source, tracer.assignments, operands))

    def _refuse_unsupported(self, call: GraphNode) -> None:
        if host := [f.get(1).text() for f in call.attribute("function_list").get(1).all(9)]:
            raise InputError(
                f"{self.folder} calls TensorFlow functions from its module: {some(host)}",
                "Only TensorFlow can run them. Export the model without call_tf.",
            )
        if (version := call.attribute("version").number(3)) > _NEWEST_CALL_VERSION:
            raise InputError(
                f"{self.folder} uses XlaCallModule version {version}, which is newer than we read "
                f"({_NEWEST_CALL_VERSION})",
                "Upgrade hloflow, or save it with an older jax2tf calling convention.",
            )

    def _with_weights(self, source: Container, operands: Sequence[GraphValue]) -> Container:
        held = {n: value for n, value in enumerate(operands) if not isinstance(value, Fed)}
        saved = {
            Captured(n): node.get(7) for n, node in enumerate(self.objects) if node.get(7).size
        }
        names: dict[GraphValue, str] = {}
        tensors: dict[str, LazyTensor] = {}
        keys: dict[str, str] = {}
        unused: dict[str, str | None] = {}
        if saved:
            checkpoint = TensorFlowCheckpoint(files.join(self.folder, VARIABLES))
            objects = checkpoint.object_graph().all(1)
            paths = {value: objects[value.node].get(2, 3).text() for value in saved}
            taken = {v: saved[v] for v in held.values() if isinstance(v, Captured) and v in saved}
            for value, name in _names(taken, paths).items():
                names[value], keys[name] = name, paths[value]
                tensors[name] = checkpoint.tensor(paths[value])
            functions = (self.functions[s.get(8, 1).text()] for s in self.signatures.values())
            elsewhere = {node for function in functions for node in function.numbers(2)}
            for value in saved.keys() - taken.keys():
                name = paths[value].removesuffix(_VALUE_SUFFIX)
                unused[name] = _kind(name, saved[value], value.node in elsewhere)
        captured: dict[str, ByteRange] = {}
        graph = {node.get(1).text(): node for node in self.meta_graph.get(2).all(1)}
        for position, operand in held.items():
            if operand not in names:
                constant = operand
                if isinstance(operand, Captured):
                    constant = GraphNode.of(graph[self.objects[operand.node].get(9, 1).text()])
                assert isinstance(constant, GraphNode)
                names[operand] = f"captured{position}"
                proto = constant.attributes["value"].get(8)
                tensors[names[operand]] = self._constant(proto)
                captured[names[operand]] = self.span.part(proto.start, proto.size)
        return replace(
            source,
            bound={n: names[value] for n, value in held.items()},
            variables=tensors,
            checkpoint_keys=keys,
            captured=captured,
            unused=unused,
        )

    def _constant(self, proto: Message) -> LazyTensor:
        dtype, shape = dtypes.named(DTYPES[proto.number(1)]), shape_of(proto.get(2))
        if (raw := proto.get(4)).size:
            if raw.size != dtypes.byte_size(dtype.name, shape):
                raise ValueError(f"the constant at byte {raw.start} hasn't its shape's length")
            return RawTensor(dtype.name, shape, self.span.file, raw.start)
        if dtype.name in _LISTED_FLOATS:
            values = np.frombuffer(proto.get(_LISTED_FLOATS[dtype.name]).data(), dtype.numpy)
        else:
            listed = np.array(proto.numbers(_LISTED_INTEGERS.get(dtype.name, 7)), np.int64)
            values = listed.astype(f"u{dtype.itemsize}").view(dtype.numpy)
        # The last value stands for all that follow it.
        full = np.full(shape, values[-1] if len(values) else 0, dtype.numpy)
        full.reshape(-1)[: len(values)] = values
        return InlineTensor.of(full)


def _names(
    variables: Mapping[Captured, Message], paths: Mapping[Captured, str]
) -> dict[Captured, str]:
    """The variables' own names if those tell them apart, and else their paths."""
    given = {value: saved.get(6).text() for value, saved in variables.items()}
    counts = Counter(["", "Variable", *given.values()])
    if all(counts[name] == 1 for name in given.values()):
        return given
    return {value: paths[value].removesuffix(_VALUE_SUFFIX) for value in variables}


def _kind(path: str, variable: Message, of_a_signature: bool) -> str | None:
    """What a variable that the module doesn't take is known to be."""
    if of_a_signature:
        return "the variables of another signature"
    if ".OPTIMIZER_SLOT" in path:
        return "optimiser state"
    return "counters" if _COUNTER.search(variable.get(6).text()) else None


def _assigned(
    source: Container,
    assignments: Sequence[tuple[GraphValue, GraphValue]],
    operands: Sequence[GraphValue],
) -> dict[int, int]:
    """Keras stores every untrained variable again after a call, whether or not it has changed."""
    assigned: dict[int, int] = {}
    for variable, value in assignments:
        if value == variable:
            continue
        if variable not in operands:
            raise InputError(
                f"a call of {source.name} writes to a variable that its module doesn't take",
                "A bundle's weights never change. Return that value as an output instead.",
            )
        position = operands.index(variable)
        if (
            not isinstance(value, ModuleResult)
            or assigned.setdefault(value.index, position) != position
        ):
            raise changes_state(source, [position])
    return assigned


def changes_state(source: Container, positions: Sequence[int]) -> InputError:
    return InputError(
        f"a call of {source.name} changes its variables {some(source.bound[n] for n in positions)}",
        "A bundle's weights never change. Export the model for inference, or have it take that "
        "state as an input and return the new one.",
    )
