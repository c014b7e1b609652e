"""An Orbax checkpoint of the weights, with the program beside them as a `jax.export` artifact."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from hloflow.ir import mlir
from hloflow.ir.partition import join
from hloflow.ir.rewrite import portable
from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.signature import TensorSpec
from hloflow.spec.sizes import MIB
from hloflow.spec.wiring import operands
from hloflow.storage.checkpoints.orbax import read_orbax
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations.export import check, refusals, replay
from hloflow.tasks.operations.export.function import ExportedFunction, Replay, Translation
from hloflow.tasks.operations.export.names import renamed, renaming_notes
from hloflow.tasks.operations.export.open_shapes import require_fixed

PROGRAM = "program.jaxexport"

_CHUNK_BYTES = 32 * MIB
_TYPES = frozenset(d.name for d in dtypes.ALL if d.bits > 8 or d.name in ("bool", "int8", "uint8"))
_WIDE = ("int64", "uint64", "float64", "complex128")


def _stored(subject: ExportedFunction) -> tuple[dict[str, LazyTensor], list[str]]:
    """Orbax refuses an empty array, so those stay in the program."""
    weights, notes = subject.weights_as(_TYPES)
    return {name: tensor for name, tensor in weights.items() if tensor.nbytes}, notes


def _edge(subject: ExportedFunction, written: Translation) -> join.Edge:
    """In the order that JAX flattens dictionaries."""
    weights = sorted(_stored(subject)[0], key=lambda name: written.called("weight", name))
    taken = operands((), weights) + operands(sorted(subject.inputs, key=lambda s: s.name), ())
    return join.Edge(taken, sorted(spec.name for spec in subject.outputs))


def _key(name: str) -> str:
    """Orbax makes a path of each key."""
    plain = re.sub(r"[\x00-\x1f/\\]", ".", name)
    return plain if plain.strip(".") else "weight"


def write(subject: ExportedFunction, path: str) -> Translation:
    require_fixed(subject, "an Orbax export")
    subject.refuse_effects("a jax.export artifact can't hold")
    weights, notes = _stored(subject)
    names = renamed((("weight", name) for name in weights), _key)
    notes += renaming_notes(names, "Orbax")
    every: list[LazyTensor | TensorSpec] = [*weights.values(), *subject.inputs, *subject.outputs]
    if any(each.dtype in _WIDE for each in every):
        notes.append("It has 64-bit values, so call it under jax.enable_x64().")
    if not weights:
        notes.append("The function has no weights, so there is no checkpoint: pass {} for them.")
    written = Translation(tuple(notes), names=names)
    edge, empty = _edge(subject, written), subject.weights.keys() - weights.keys()
    whole = join.Edge([*edge.arguments, *operands((), empty)], edge.outputs)
    with mlir.context():
        module = refusals.joined(subject, subject.weights | weights, whole)
        join.inline_weights(module, whole, {name: subject.weights[name] for name in empty})
        artifact, _ = portable.serialise(module, None)
    tree = {written.called("weight", name): tensor for name, tensor in weights.items()}
    program = _exported(subject, tree, artifact)
    if tree:
        _save(tree, path)
    files.write_bytes(os.path.join(path, PROGRAM), program)
    return written


def _exported(
    subject: ExportedFunction, weights: Mapping[str, LazyTensor], artifact: bytes
) -> bytes:
    """JAX describes a function of the same signature, and our module takes the place of its own."""

    def described(each: LazyTensor | TensorSpec) -> Any:
        return jax.ShapeDtypeStruct(each.shape, dtypes.named(each.dtype).numpy)

    def outline(weights: object, /, **inputs: object) -> dict[str, Any]:
        return {s.name: jnp.zeros(s.shape, dtypes.named(s.dtype).numpy) for s in subject.outputs}

    xla.devices_of(CPU)  # Keeps JAX from probing for accelerators.
    any_platform = [jax.export.DisabledSafetyCheck.platform()]
    with jax.enable_x64(True):
        made = jax.export.export(jax.jit(outline), platforms=["cpu"], disabled_checks=any_platform)(
            {name: described(tensor) for name, tensor in weights.items()},
            **{spec.name: described(spec) for spec in subject.inputs},
        )
        ours = dataclasses.replace(
            made,
            fun_name=subject.name,
            mlir_module_serialized=artifact,
            module_kept_var_idx=tuple(range(len(made.in_avals))),
        )
        return bytes(ours.serialize())


@dataclasses.dataclass
class _Unread:
    """A leaf that Orbax takes for an array."""

    tensor: LazyTensor

    @property
    def size(self) -> int:
        return int(np.prod(self.tensor.shape))


class _OneAtATime(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Writes what NumPy's handler does, so that stock Orbax restores it, but reads each array
    only when the one before is on disk."""

    async def _background_serialize(
        self, values: Sequence[_Unread], infos: Sequence[Any], args: Sequence[Any]
    ) -> None:
        for value, info, arg in zip(values, infos, args, strict=True):
            await super()._background_serialize([value.tensor.read()], [info], [arg])

    def memory_size(self, values: Sequence[_Unread]) -> list[tuple[int, int]]:
        return [(value.tensor.nbytes,) * 2 for value in values]


def _save(weights: Mapping[str, LazyTensor], path: str) -> None:
    handler = _OneAtATime(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry((_Unread, handler))
    saver = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)
    leaves = {name: _Unread(tensor) for name, tensor in weights.items()}
    how = dict.fromkeys(leaves, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    progress.pulse()
    with ocp.Checkpointer(saver) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(leaves, save_args=how))


def run(subject: ExportedFunction, path: str, written: Translation, cases: list[Arrays]) -> Replay:
    weights = _stored(subject)[0]
    found = read_orbax(path) if weights else {}
    keys = {name: written.called("weight", name) for name in weights}
    read = {name: found[key] for name, key in keys.items() if key in found}
    check.require_same_weights(weights, read)
    with jax.enable_x64(True):
        program = jax.export.deserialize(bytearray(files.read_bytes(os.path.join(path, PROGRAM))))
    if not replay.is_small(subject):
        artifact = program.mlir_module_serialized
        ran = replay.run_on_xla(subject, artifact, _edge(subject, written), read, cases)
        how = f"its program and checkpoint were read back and {ran.how}"
        return Replay(ran.outputs, f"every weight reads back exactly; {how}")
    with ocp.StandardCheckpointer() as checkpointer, jax.enable_x64(True):
        restored = checkpointer.restore(path) if weights else {}
        with xla.compile_errors(CPU, "the export"):
            outputs = [jax.tree.map(np.asarray, program.call(restored, **given)) for given in cases]
    how = f"Orbax {ocp.__version__} restored it and JAX {jax.__version__} called its program"
    return Replay(outputs, f"every weight reads back exactly; {how}")
