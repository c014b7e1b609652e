"""A JAX function, or a Flax model of either kind, as a function of named arrays."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints import open_checkpoint
from hloflow.storage.tensors import LazyTensor
from hloflow.tasks.read.python.made import Made, named_results, path_name

Apply = Callable[..., Any]
"""Takes the parameters' tree, and then the model's own arguments."""


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


class _Tree:
    """A pytree's arrays by name. Its other leaves, such as flags, stay as they are."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(tree)
        # Flax NNX ends each variable's path so.
        names = [path_name(path).removesuffix(".value") or "params" for path, _ in leaves]
        self._leaves = dict(zip(names, (leaf for _, leaf in leaves), strict=True))
        self.arrays = {name: leaf for name, leaf in self._leaves.items() if _is_array(leaf)}

    def holding(self, arrays: Mapping[str, Any]) -> Any:
        leaves = [arrays.get(name, leaf) for name, leaf in self._leaves.items()]
        return jax.tree.unflatten(self._structure, leaves)


class JaxModel:
    def __init__(self, made: Made) -> None:
        model, parameters = made.model, made.parameters
        linen, nnx = sys.modules.get("flax.linen"), sys.modules.get("flax.nnx")
        is_nnx = nnx is not None and isinstance(model, nnx.Module)
        is_linen = linen is not None and isinstance(model, linen.Module)
        takes_parameters = parameters is not None or made.checkpoint is not None
        self.kind = "Flax model" if is_nnx or is_linen else "JAX function"
        skipped = takes_parameters and not (is_nnx or is_linen)
        self._arguments = made.arguments(model.__call__ if is_linen else model, skip=skipped)
        self._inputs = _Tree(self._arguments.values)
        self.examples = self._inputs.arrays
        self._apply: Apply = model if takes_parameters else lambda _, *a, **k: model(*a, **k)
        if is_nnx:
            self._apply, own = _split(model)
            parameters = own if parameters is None else parameters
        elif is_linen:
            self._apply = model.apply
            parameters = self._variables(model) if parameters is None else parameters
        elif parameters is None and made.checkpoint:
            parameters = self._tree_of(open_checkpoint(made.checkpoint))
        self._parameters = _Tree(parameters)
        self.parameters = self._parameters.arrays

    def __call__(self, parameters: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        result = self._run(self._apply, self._parameters.holding(parameters), inputs)
        found = [(p, v) for p, v in jax.tree.flatten_with_path(result)[0] if _is_array(v)]
        if not found:
            raise InputError(
                f"the {self.kind} returns no array", "Return one, or a tuple or dict of them."
            )
        return named_results(found)

    def _run(self, apply: Apply, first: Any, inputs: Mapping[str, Any]) -> Any:
        values = self._inputs.holding(inputs)
        return self._arguments.apply(lambda *a, **k: apply(first, *a, **k), values)

    def _shapes(self, apply: Apply, first: Any) -> Any:
        return jax.eval_shape(lambda a, b: self._run(apply, a, b), first, self.examples)

    def _variables(self, model: Any) -> Any:
        """A Linen model's variables, as shapes alone."""
        return sys.modules["flax.linen"].unbox(self._shapes(model.init, jax.random.key(0)))

    def _tree_of(self, tensors: Mapping[str, LazyTensor]) -> Any:
        """The checkpoint as shapes: nested by its keys' parts, or flat if only that works."""
        flat = {
            key: jax.ShapeDtypeStruct(tensor.shape, dtypes.named(tensor.dtype).numpy)
            for key, tensor in tensors.items()
        }
        failures = []
        for tree in (_nested(flat, lists=True), _nested(flat, lists=False), flat):
            try:
                self._shapes(self._apply, tree)
                return tree
            except (LookupError, TypeError, AttributeError) as error:
                failures.append(error)
        raise failures[0]


def _nested(flat: Mapping[str, Any], *, lists: bool) -> Any:
    if "" in flat:
        return flat[""]
    groups: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        head, *rest = re.split(r"[./]", key, maxsplit=1)
        groups.setdefault(head, {})["".join(rest)] = value
    tree = {head: _nested(group, lists=lists) for head, group in groups.items()}
    places = [str(index) for index in range(len(tree))]
    return [tree[place] for place in places] if lists and tree.keys() == set(places) else tree


def _split(model: Any) -> tuple[Apply, Any]:
    """An NNX model for inference. It draws no random numbers then, so any keys will do."""
    nnx = sys.modules["flax.nnx"]
    model.eval()
    graph, random, state = nnx.split(model, nnx.RngState, ...)

    def blank(leaf: Any) -> Any:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.numpy.broadcast_to(jax.random.key(0), leaf.shape)
        return np.zeros(leaf.shape, leaf.dtype)

    def apply(state: Any, *args: Any, **kwargs: Any) -> Any:
        return nnx.merge(graph, jax.tree.map(blank, random), state)(*args, **kwargs)

    return apply, state
