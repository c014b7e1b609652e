"""A `torch.nn.Module` with example inputs as a `Model`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from hloflow.ir import mlir
from hloflow.ir.read import ranges
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.generation import FORWARD
from hloflow.spec.signature import TensorSpec
from hloflow.storage.checkpoints.table import NPZ, PYTORCH, open_checkpoint
from hloflow.storage.checkpoints.wrappers import plain_names, unwrapped, wrapper_notes
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor
from hloflow.tasks.base.locate import factory
from hloflow.tasks.base.model import Function, Model, ReadRequest, Transforms, shipped_type
from hloflow.tasks.base.origin import TorchOrigin
from hloflow.tasks.sources.calling.arrays import dtype_name, names_of_each, to_numpy
from hloflow.tasks.sources.calling.torch_model import PICKLES, TorchModel
from hloflow.tasks.sources.calling.user_model import UserModel, check_shapes
from hloflow.tasks.sources.read.leftovers import account_for
from hloflow.tasks.sources.read.python import torch_indices
from hloflow.tasks.sources.read.python.kept import keep_arrays
from hloflow.tasks.sources.read.python.torch_trace import trace_stateless
from hloflow.tasks.sources.read.torch.exporter import Binding, lower


def read_module(made: UserModel, request: ReadRequest) -> Model:
    options, model = request.options, TorchModel(made)
    if made.parameters is not None:
        raise InputError(
            f"{made.name} returns parameters beside a PyTorch module, which holds its own",
            "Load them into it, or return the path of their checkpoint.",
        )
    check_shapes(options, model.examples, made.name)
    inputs = [
        TensorSpec(name=name, dtype=dtype_name(each), shape=options.shapes.get(name, each.shape))
        for name, each in model.examples.items()
    ]
    pickled = made.checkpoint and made.checkpoint.endswith(PICKLES)
    stored = (
        open_checkpoint(made.checkpoint, PYTORCH if pickled else NPZ) if made.checkpoint else {}
    )
    notes = []
    if made.checkpoint and _has_wrappers(model, stored):
        notes, stored = wrapper_notes(stored), unwrapped(stored, made.checkpoint)
    keys = _keys(model, stored)
    persistent = set(model.module.state_dict())
    saved = persistent if made.checkpoint else set()
    found: dict[str, LazyTensor] = {}
    computed: set[str] = set()
    buffers, kept = dict(model.module.named_buffers(remove_duplicate=False)), set[str]()

    def bind(slots: Mapping[str, set[str]]) -> dict[str, Binding]:
        bindings = {}
        for slot in slots:
            key, tensor = keys[slot], model.state[slot]
            if key in stored and stored[key].shape != tuple(tensor.shape):
                raise InputError(
                    f"{key} has the shape {list(stored[key].shape)} in {made.checkpoint}, and "
                    f"{list(tensor.shape)} in the module",
                    "Pass the checkpoint of this very model.",
                )
            if key not in stored and (slot in saved or (tensor.is_meta and not request.weightless)):
                raise InputError(
                    f"{made.checkpoint or made.name} has no values for {slot}",
                    did_you_mean(slot, stored.keys() - keys.values(), 0.7),
                    "Give every weight in a checkpoint, by --checkpoint or from the factory.",
                )
            found[key] = stored.get(key) or AbsentTensor(dtype_name(tensor), tuple(tensor.shape))
            if slot not in persistent:
                computed.add(key)
            if slot not in persistent or (slot in buffers and options.dtype != "f32"):
                kept.add(key)
            dtype = shipped_type(found[key].dtype, None if key in kept else options.weight_dtype)
            bindings[slot] = Binding((TensorSpec(name=key, dtype=dtype, shape=found[key].shape),))
        return bindings

    traced = trace_stateless(model, inputs, made.name)
    enforced = torch_indices.limits(traced)
    torch_indices.guard(traced, enforced)
    function = lower(traced, bind, torch_indices.checks(traced, enforced))
    spare = stored.keys() - keys.keys()
    notes += account_for(
        [*(() if request.among else spare), *(() if request.weightless else _untied(keys, stored))],
        options.leave_out,
        made.checkpoint or made.name,
        user="the module",
        advice="Pass the checkpoint of this very model, or build the model that it was saved from.",
    )
    if not request.weightless and (own := [key for key in found if key not in stored]):
        arrays = {key: to_numpy(model.state[key].cpu()) for key in own}
        found |= open_checkpoint(keep_arrays(arrays, request.cache))
    origin = TorchOrigin(
        source=request.source,
        options=options,
        version=str(torch.__version__),
        keys={slot: key for slot, key in keys.items() if key in found},
        layers=tuple(layer.name for layer in function.layers),
        stored_bytes=sum(tensor.nbytes for tensor in found.values()),
    )
    trained = frozenset(found.keys() - computed)
    return Model(
        kind="PyTorch module" if factory.is_python(request.source) else "torch.export archive",
        frontend="pytorch",
        functions={FORWARD: _with_limits(function, model, enforced)},
        weights=found,
        origin=origin,
        transforms=Transforms(castable=trained - kept, trained=trained),
        buffers=frozenset(computed),
        notes=tuple(notes),
        unused=dict.fromkeys(spare if request.among else ()),
    )


def _keys(model: TorchModel, stored: Mapping[str, LazyTensor]) -> dict[str, str]:
    """The name that each parameter and buffer is stored by. Tied ones share one."""
    tied = names_of_each(model.state)
    return {slot: next((n for n in tied[slot] if n in stored), tied[slot][0]) for slot in tied}


def _untied(keys: Mapping[str, str], stored: Mapping[str, LazyTensor]) -> list[str]:
    """Tensors that the module ties to another, and that the checkpoint trained apart from it."""
    twins = ((slot, key) for slot, key in keys.items() if slot != key and slot in stored)
    return [slot for slot, key in twins if stored[slot].checksum() != stored[key].checksum()]


def _with_limits(function: Function, model: TorchModel, enforced: Mapping[str, int]) -> Function:
    """Generated integers stay within the table that they index, or else within the examples."""
    examples, inputs = model.example_arrays(), list(function.inputs)
    whole = [p for p, spec in enumerate(inputs) if dtypes.named(spec.dtype).kind in ("int", "uint")]
    with mlir.parsed(function.module) as module:
        arguments = mlir.main_block(module).arguments
        for position in whole:
            name = inputs[position].name
            example = examples.get(name)
            seen = None if example is None else int(example.max(initial=0)) + 1
            limit = enforced.get(name) or ranges.index_limit(arguments[position]) or seen
            inputs[position] = inputs[position].replace(limit=limit, strict=name in enforced)
    return replace(function, inputs=tuple(inputs))


def _has_wrappers(model: TorchModel, keys: Collection[str]) -> bool:
    """Whether a checkpoint's keys fit better without their wrappers' prefixes."""
    return len(model.state.keys() & plain_names(keys).values()) > len(model.state.keys() & keys)
