"""A JAX or Flax model as a `Model`: lowered on shapes alone, then read as any export is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from hloflow.ir import jax_internals, mlir
from hloflow.ir.read import symbols
from hloflow.ir.rewrite import edges
from hloflow.spec import digests, dtypes
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.generation import FORWARD
from hloflow.spec.signature import TensorSpec
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.tasks.base.locate import factory
from hloflow.tasks.base.model import Model, ReadRequest
from hloflow.tasks.base.origin import JaxOrigin, ModuleOrigin
from hloflow.tasks.sources.calling.jax_model import JaxModel, inputs_read
from hloflow.tasks.sources.calling.state import changes_state, is_unrepeatable
from hloflow.tasks.sources.calling.user_model import UserModel, check_shapes
from hloflow.tasks.sources.read.leftovers import account_for
from hloflow.tasks.sources.read.python.kept import keep, keep_arrays
from hloflow.tasks.sources.read.stablehlo import reader as stablehlo
from hloflow.tasks.sources.read.stablehlo.binding import bind


def read_function(made: UserModel, request: ReadRequest) -> Model:
    options = request.options
    with factory.explained(f"tracing {made.name}"):
        model = JaxModel(made)
    check_shapes(options, model.examples, made.name)
    checkpoint, keys = _bound(made, model, request)
    stored = open_checkpoint(checkpoint) if checkpoint else {}
    # A model's own types are often only its defaults, and it runs on whatever was saved.
    parameters = {
        name: jax.ShapeDtypeStruct(leaf.shape, dtypes.named(stored[keys[name]].dtype).numpy)
        for name, leaf in model.parameters.items()
    }
    symbolic = {
        name: [size if isinstance(size, int) else str(size) for size in example.shape]
        for name, example in model.examples.items()
        if any(map(jax.export.is_symbolic_dim, example.shape)) and name not in options.shapes
    }
    sized, sizes = symbols.with_sizes(symbolic, options.sizes, made.name)
    sized |= options.shapes
    inputs = {
        name: jax.ShapeDtypeStruct(sized.get(name, example.shape), example.dtype)
        for name, example in model.examples.items()
    }
    if clashing := [name for name in inputs if name in stored]:
        raise InputError(
            f"{clashing[0]} names both an input and a weight of {made.name}", "Rename the input."
        )
    with factory.explained(f"tracing {made.name}"):
        model.refuse_state(parameters, inputs)
        first = digests.digest(_lowered(model, parameters, inputs, keys, made.name)[0])
        module, used = _lowered(model, parameters, inputs, keys, made.name)
    # A trace freezes whatever Python itself draws or counts, so only a second one shows it.
    if digests.digest(module) != first:
        raise is_unrepeatable(made.name)
    spare = [keys[name] for name in parameters if model.takes_whole_checkpoint and name not in used]
    notes = account_for(
        () if request.among else spare,
        options.leave_out,
        checkpoint or made.name,
        user="the function",
        advice="Pass the checkpoint of this very model.",
    )
    path = keep([module], ".mlirbc", request.cache)
    del module

    shapes: list[str] = []  # The trace has fixed them.
    plain = {"entry": None, "input_shape": shapes, "checkpoint": checkpoint, "mapping": None}
    own = options.replace(**plain, size=shapes)
    read = stablehlo.read_function(replace(request, source=path, options=own))
    assert isinstance(read.origin, ModuleOrigin)
    [function] = read.functions.values()
    origin = JaxOrigin(request.source, options, jax.__version__, keys, read.origin)
    named = replace(read, kind=model.kind, functions={FORWARD: replace(function, sizes=sizes)})
    unused = {**read.unused, **dict.fromkeys(spare if request.among else ())}
    return replace(named, origin=origin, unused=unused, notes=(*read.notes, *notes))


def _lowered(
    model: JaxModel,
    parameters: Mapping[str, Any],
    inputs: Mapping[str, Any],
    keys: Mapping[str, str],
    name: str,
) -> tuple[bytes, set[str]]:
    """The model as bytecode, and the parameters that its outputs depend on."""
    outputs: list[str] = []

    def main(*values: Any) -> tuple[Any, ...]:
        given = dict(zip(inputs, values[len(parameters) :], strict=True))
        results = model(dict(zip(parameters, values, strict=False)), given)
        outputs[:] = results
        return tuple(results.values())

    with jax_internals.self_contained():
        traced = jax.jit(main, keep_unused=True).trace(*parameters.values(), *inputs.values())
        if any(isinstance(held, jax.Ref) for held in traced.jaxpr.consts):
            raise changes_state(name, ["a jax.Ref that it closes over"])
        module = traced.lower(lowering_platforms=("cpu",)).compiler_ir()
    read = zip(parameters, inputs_read(traced.jaxpr), strict=False)
    with module.context:
        edges.label(module, [*(keys[each] for each in parameters), *inputs], outputs)
        return mlir.to_bytecode(module), {each for each, is_read in read if is_read}


def _bound(
    made: UserModel, model: JaxModel, request: ReadRequest
) -> tuple[str | None, dict[str, str]]:
    """The checkpoint, and its key for each parameter."""
    if not model.parameters:
        if made.checkpoint:
            raise InputError(
                f"{made.name} has no parameters to take from {made.checkpoint}",
                "Leave the checkpoint out, or return the tree of parameters that it holds.",
            )
        return None, {}
    if not made.checkpoint:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in model.parameters.values()):
            raise InputError(
                f"{made.name} gives the shapes of its parameters, and not their values",
                "Name their Orbax or safetensors checkpoint with --checkpoint, or return its path.",
            )
        arrays = {
            name: np.asarray(jax.numpy.asarray(leaf)) for name, leaf in model.parameters.items()
        }
        return keep_arrays(arrays, request.cache), {name: name for name in arrays}
    specs = [
        TensorSpec(name=name, dtype=leaf.dtype.name, shape=leaf.shape)
        for name, leaf in model.parameters.items()
    ]
    keys = bind(specs, made.checkpoint, replace(request, weightless=True)).keys
    if missing := [name for name in model.parameters if name not in keys]:
        spare = open_checkpoint(made.checkpoint).keys() - keys.values()
        raise InputError(
            f"{made.checkpoint} has no weight for {some(missing)}",
            did_you_mean(missing[0], spare),
            "Pass the whole checkpoint of this very model.",
        )
    return made.checkpoint, keys
