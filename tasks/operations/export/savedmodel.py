"""A TensorFlow SavedModel: one `XlaCallModule`, and variables that are written shard by shard."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo as tf_stablehlo
from tensorflow.compiler.tf2xla.python import xla as tf_xla
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable

from hloflow.ir import effects, mlir
from hloflow.ir.partition import join
from hloflow.ir.rewrite import portable
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import DoesNotFitError, InputError, some
from hloflow.spec.signature import Effect
from hloflow.spec.sizes import MIB
from hloflow.spec.wiring import operands
from hloflow.storage.checkpoints.tensorflow import DTYPES, OBJECT_GRAPH
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations.export import check, refusals, replay
from hloflow.tasks.operations.export.function import ExportedFunction, Replay, Translation
from hloflow.tasks.operations.export.names import renamed, renaming_notes
from hloflow.tasks.sources.read.stablehlo.saved_model import open_saved_model

_SHARD_BYTES = 128 * MIB
_CALL_VERSION = 9
_SIGNATURE = "serving_default"
# TensorFlow takes int4 variables too, and computes wrongly with them.
_TYPES = frozenset(DTYPES.values())


def _edge(subject: ExportedFunction) -> join.Edge:
    return join.Edge(operands(subject.inputs, subject.weights), [s.name for s in subject.outputs])


def _parameter_name(name: str) -> str:
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return plain if plain[:1].isalpha() else f"arg_{plain}"


def _variable_name(name: str) -> str:
    plain = re.sub(r"[^\w./-]+", ".", name, flags=re.ASCII).strip("./") or "weight"
    return plain if plain[0].isalnum() else f"weight{plain}"


def write(subject: ExportedFunction, path: str) -> Translation:
    """The function is `serving_default`. Those that go with it are signatures of their names."""
    newest = tf.compat.as_text(tf_stablehlo.get_current_version())
    version = min(newest, mlir.USUAL_VERSION, key=portable.as_numbers)
    every, artifacts, weights, notes = subject.together, {}, dict[str, LazyTensor](), list[str]()
    for each in every:
        _require_types(each)
        own, widened = each.weights_as(_TYPES)
        with mlir.context():
            module = refusals.joined(each, own, _edge(each))
            notes += (*widened, *_effect_notes(effects.in_order(module)))
            artifacts[each.name], _ = portable.serialise(module, version)
        weights |= own
    inputs = {("input", spec.name): None for each in every for spec in each.inputs}
    names = renamed(inputs, _parameter_name)
    names |= renamed((("weight", name) for name in weights), _variable_name)
    names |= renamed((("function", each.name) for each in every if every[1:]), _parameter_name)
    call_version = min(_CALL_VERSION, tf_xla.call_module_maximum_supported_version())
    notes.append(f"It uses XlaCallModule version {call_version} and StableHLO {version}.")
    notes = [*dict.fromkeys(notes), *renaming_notes(names, "TensorFlow")]
    written = Translation(tuple(notes), names=names)
    with _explained():
        _save_graph(every, path, artifacts, call_version, weights, written)
        _save_variables(path, weights)
    return written


def _require_types(subject: ExportedFunction) -> None:
    for spec in (*subject.inputs, *subject.outputs):
        if spec.dtype not in _TYPES:
            raise InputError(
                f"{spec.name} is {spec.dtype}, which a SavedModel's signature can't have",
                "Convert it to a type of 8 bits or more in the source, or export --to stablehlo.",
            )


def _effect_notes(found: list[Effect]) -> list[str]:
    if python := [e.name for e in found if effects.PYTHON_CALLBACK.fullmatch(e.target or "")]:
        raise InputError(
            f"a SavedModel can't hold the bundle's Python callbacks: {some(python)}",
            "Export --to stablehlo, or make the source again without them.",
        )
    names = some(dict.fromkeys(effect.name for effect in found))
    note = f"Its call is stateful, and the XLA that serves it must provide {names}."
    return [note] if found else []


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        cause = " ".join(error.message.split())[-400:]
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise DoesNotFitError(f"TensorFlow ran out of room: {cause}", "Free some.") from None
        raise InputError(
            f"TensorFlow {tf.__version__} refuses the export: {cause}",
            "If the program is for another TensorFlow or device, pass --no-validate.",
        ) from None


def _save_graph(
    every: Sequence[ExportedFunction],
    path: str,
    artifacts: Mapping[str, bytes],
    call_version: int,
    weights: Mapping[str, LazyTensor],
    written: Translation,
) -> None:
    """With variables that declare their true shapes, and hold no values yet."""
    root = tf.__internal__.tracking.AutoTrackable()
    held = {}
    for name, tensor in weights.items():
        dtype = tf.as_dtype(tensor.dtype)
        own = written.called("weight", name)
        made = UninitializedVariable(shape=tensor.shape, dtype=dtype, name=own, trainable=False)
        empty = tf.constant(np.zeros(0, dtypes.named(tensor.dtype).numpy), dtype)
        tf.raw_ops.AssignVariableOp(resource=made.handle, value=empty, validate_shape=False)
        held[name] = made
    root.variables = list(held.values())

    def signature(subject: ExportedFunction) -> Any:
        def call(*inputs: Any) -> dict[str, Any]:
            results = tf_xla.call_module(
                [*inputs, *(held[name] for name in subject.weights)],
                version=call_version,
                module=artifacts[subject.name],
                Tout=[tf.as_dtype(spec.dtype) for spec in subject.outputs],
                Sout=[spec.shape for spec in subject.outputs],
                platforms=["CPU"],
                disabled_checks=[tf_xla.call_module_disable_check_platform()],
            )
            return {spec.name: value for spec, value in zip(subject.outputs, results, strict=True)}

        specs = [
            tf.TensorSpec(spec.shape, tf.as_dtype(spec.dtype), written.called("input", spec.name))
            for spec in subject.inputs
        ]
        return tf.function(call, autograph=False).get_concrete_function(*specs)

    named = {written.called("function", each.name): signature(each) for each in every}
    default = {_SIGNATURE: next(iter(named.values()))}
    tf.saved_model.save(root, path, signatures=default | (named if every[1:] else {}))


def _save_variables(path: str, weights: Mapping[str, LazyTensor]) -> None:
    """Write the checkpoint again, with the real values."""
    folder = os.path.join(path, "variables")
    prefix = os.path.join(folder, "variables")
    graph = tf.train.load_variable(prefix, OBJECT_GRAPH)
    nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(graph).nodes
    listed = next(nodes[c.node_id] for c in nodes[0].children if c.local_name == "variables")
    keys = {
        int(c.local_name): nodes[c.node_id].attributes[0].checkpoint_key for c in listed.children
    }
    just_saved = Owned.listed(path, files.list_files(path))
    for name in ("fingerprint.pb", *(f"variables/{name}" for name in os.listdir(folder))):
        just_saved.remove(name)  # The fingerprint is of the checkpoint that we replace.

    shards: list[dict[str, LazyTensor]] = [{}]
    for position, tensor in enumerate(weights.values()):
        if shards[-1] and sum(t.nbytes for t in (*shards[-1].values(), tensor)) > _SHARD_BYTES:
            shards.append({})
        shards[-1][keys[position]] = tensor
    total = sum(tensor.nbytes for tensor in weights.values())
    progress.report("export", total=total, unit="bytes")
    parts = [os.path.join(folder, "parts", str(number)) for number in range(len(shards))]
    os.mkdir(os.path.dirname(parts[0]))
    for part, shard in zip(parts, shards, strict=True):
        values = {key: tf.convert_to_tensor(tensor.read()) for key, tensor in shard.items()}
        values |= {OBJECT_GRAPH: tf.constant(graph)} if part == parts[0] else {}
        tf.raw_ops.SaveV2(
            prefix=part,
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=list(values.values()),
        )
        del values
        progress.report("export", sum(t.nbytes for t in shard.values()))
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)


def run(subject: ExportedFunction, path: str, written: Translation, cases: list[Arrays]) -> Replay:
    first = subject.together[0]
    called = _SIGNATURE if subject.name == first.name else written.called("function", subject.name)
    source, edge = open_saved_model(path, called), _edge(subject)
    read = {edge.arguments[n].name: source.variables[name] for n, name in source.bound.items()}
    known = () if subject.name == first.name else first.weights
    weights = subject.weights_as(_TYPES)[0]
    check.require_same_weights({n: weights[n] for n in weights if n not in known}, read)
    artifact = source.span.read()
    has_effects = subject.calls_host
    if has_effects or not replay.is_small(subject):
        ran = replay.run_on_xla(subject, artifact, edge, read, cases)
        why = "has no callbacks for it" if has_effects else "would need all the weights in memory"
        how = f"its module and variables were read back and {ran.how}, since TensorFlow {why}"
        return Replay(ran.outputs, f"every weight reads back exactly; {how}")
    outputs = []
    with _explained():
        loaded = tf.saved_model.load(path)
        for inputs in cases:
            given = {written.called("input", name): tf.constant(a) for name, a in inputs.items()}
            made = loaded.signatures[called](**given)
            outputs.append({name: np.asarray(value) for name, value in made.items()})
    how = f"TensorFlow {tf.__version__} loaded it and ran {called}"
    return Replay(outputs, f"every weight reads back exactly; {how}")
