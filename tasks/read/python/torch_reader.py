"""A `torch.nn.Module` with example inputs as a `Model`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch

from hloflow.ir import mlir, ranges
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.generation import FORWARD
from hloflow.spec.signature import TensorSpec
from hloflow.storage.checkpoints import open_checkpoint
from hloflow.storage.tensors import AbsentTensor, LazyTensor, cast
from hloflow.tasks import factory
from hloflow.tasks.read.model import Function, Model, Request
from hloflow.tasks.read.python.made import Made, Origin, check_shapes
from hloflow.tasks.read.python.snapshot import keep_arrays
from hloflow.tasks.read.python.torch_model import TorchModel
from hloflow.tasks.read.python.torch_reference import TorchReference
from hloflow.tasks.read.pytorch.arrays import dtype_name, to_numpy
from hloflow.tasks.read.pytorch.exporter import Binding, lower, spec_of, trace


def read_module(origin: Origin, made: Made, request: Request) -> Model:
    options, model = request.options, TorchModel(made)
    if made.parameters is not None:
        raise InputError(
            f"{origin.name} returns parameters beside a PyTorch module, which holds its own",
            "Load them into it, or return the path of their checkpoint.",
        )
    check_shapes(options, model.examples, origin.name)
    inputs = [
        spec_of(name, example).model_copy(
            update={"shape": options.shapes.get(name, tuple(example.shape))}
        )
        for name, example in model.examples.items()
    ]
    stored = model.stored()
    keys = _keys(model, stored)
    persistent = set(model.module.state_dict())
    saved = persistent if made.checkpoint else set()
    found: dict[str, LazyTensor] = {}
    computed: set[str] = set()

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
                    f"{made.checkpoint or origin.name} has no values for {slot}",
                    did_you_mean(slot, stored.keys() - keys.values(), 0.7),
                    "Give every weight in a checkpoint, by --checkpoint or from the factory.",
                )
            found[key] = stored.get(key) or AbsentTensor(dtype_name(tensor), tuple(tensor.shape))
            if slot not in persistent:
                computed.add(key)
            shipped = cast(found[key], None if key in computed else options.weight_dtype, key)
            bindings[slot] = Binding(
                (TensorSpec(name=key, dtype=shipped.dtype, shape=shipped.shape),)
            )
        return bindings

    function = lower(trace(model.module, inputs, model.call), bind)
    if not request.weightless and (own := [key for key in found if key not in stored]):
        arrays = {key: to_numpy(model.state[key].cpu()) for key in own}
        found |= open_checkpoint(keep_arrays(arrays, request.cache))
    weights = {
        key: cast(tensor, None if key in computed else options.weight_dtype, key)
        for key, tensor in found.items()
    }
    elements = sum(math.prod(tensor.shape) for tensor in weights.values())
    reference = TorchReference(
        origin=origin,
        version=str(torch.__version__),
        keys={slot: key for slot, key in keys.items() if key in weights},
        shipped={key: tensor.dtype for key, tensor in weights.items()},
        layers=tuple(layer.name for layer in function.layers),
        # The module's own, a checkpoint's or rounded copy, and that in f32.
        memory=2 * sum(tensor.nbytes for tensor in found.values()) + 4 * elements,
    )
    unused = sorted(stored.keys() - keys.keys())
    return Model(
        kind="PyTorch module" if factory.is_python(origin.source) else "torch.export archive",
        functions={FORWARD: _with_limits(function, model)},
        weights=weights,
        reference=reference,
        buffers=frozenset(computed),
        notes=(f"The checkpoint's {some(unused)} went unused.",) if unused else (),
    )


def _keys(model: TorchModel, stored: Mapping[str, LazyTensor]) -> dict[str, str]:
    """The name that each parameter and buffer is stored by. Tied ones share one."""
    tied: dict[int, list[str]] = defaultdict(list)
    for slot, tensor in model.state.items():
        tied[id(tensor)].append(slot)
    return {
        slot: next((name for name in slots if name in stored), slots[0])
        for slots in tied.values()
        for slot in slots
    }


def _with_limits(function: Function, model: TorchModel) -> Function:
    """Generated integers stay within the table that they index, or else within the examples."""
    examples, inputs = model.example_arrays(), list(function.inputs)
    whole = [p for p, spec in enumerate(inputs) if dtypes.named(spec.dtype).kind in ("int", "uint")]
    with mlir.context():
        module = mlir.parse(function.module)
        arguments = mlir.body(mlir.functions(module)[mlir.ENTRY]).arguments
        for position in whole:
            example = examples.get(inputs[position].name)
            seen = None if example is None else int(example.max(initial=0)) + 1
            limit = ranges.index_limit(arguments[position]) or seen
            inputs[position] = inputs[position].model_copy(update={"limit": limit})
    return replace(function, inputs=tuple(inputs))
