"""A JAX function, or a Flax model of either kind, as a function of named arrays.

It is for inference: no random numbers are drawn, and no state is kept.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.sources.calling.state import Snapshot, changes_state, draws_random_numbers
from hloflow.tasks.sources.calling.user_model import UserModel, named_results, path_name

Apply = Callable[..., Any]
"""Takes the parameters' tree, and then the model's own arguments."""


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _plain(value: Any) -> Any:
    """A random key as the integers that it is made of. Any other array as it is."""
    if not _is_key(value):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, value)
    return jax.random.key_data(value)


class _Tree:
    """A pytree's arrays by name. Its other leaves, such as flags, stay as they are."""

    def __init__(self, tree: Any) -> None:
        self._structure = jax.tree.structure(tree)
        self._leaves = {name or "params": leaf for name, leaf in _by_name(tree).items()}
        arrays = {name: leaf for name, leaf in self._leaves.items() if _is_array(leaf)}
        self.arrays = {name: _plain(leaf) for name, leaf in arrays.items()}
        self._key_types = {name: leaf.dtype for name, leaf in arrays.items() if _is_key(leaf)}

    def holding(self, arrays: Mapping[str, Any]) -> Any:
        keys = {n: jax.random.wrap_key_data(arrays[n], dtype=t) for n, t in self._key_types.items()}
        given = {**arrays, **keys}
        leaves = [given.get(name, leaf) for name, leaf in self._leaves.items()]
        return jax.tree.unflatten(self._structure, leaves)


class JaxModel:
    def __init__(self, made: UserModel) -> None:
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
        self._nnx = _NnxModel(model) if is_nnx else None
        self.takes_whole_checkpoint = False
        """Whether its parameters are simply all that the checkpoint holds."""
        if self._nnx:
            self._apply = self._nnx.apply
            parameters = self._nnx.state if parameters is None else parameters
        elif is_linen:
            self._apply = _linen_apply(model)
            if linen and parameters is None:  # Its variables, as shapes alone.
                parameters = linen.unbox(self._shapes(model.init, jax.random.key(0)))
        elif parameters is None and made.checkpoint:
            parameters = self._tree_of(open_checkpoint(made.checkpoint))
            self.takes_whole_checkpoint = True
        self._parameters = _Tree(parameters)
        self.parameters = self._parameters.arrays

    def __call__(self, parameters: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        result = self._run(self._apply, self._parameters.holding(parameters), inputs)
        found = [(p, v) for p, v in jax.tree.flatten_with_path(result)[0] if _is_array(v)]
        if not found:
            raise InputError(
                f"the {self.kind} returns no array", "Return one, or a tuple or dict of them."
            )
        return {name: _plain(value) for name, value in named_results(found).items()}

    def refuse_state(self, parameters: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """An NNX module may change its own variables and keys, which tracing it would hide."""

        def call(model: Any, given: Mapping[str, Any]) -> list[Any]:
            result = self._arguments.apply(model, self._inputs.holding(given))
            return [leaf for leaf in jax.tree.leaves(result) if _is_array(leaf)]

        if self._nnx:
            state = jax.eval_shape(self._parameters.holding, parameters)
            self._nnx.refuse_state(state, inputs, call)

    def _run(self, apply: Apply, first: Any, inputs: Mapping[str, Any]) -> Any:
        values = self._inputs.holding(inputs)
        return self._arguments.apply(lambda *a, **k: apply(first, *a, **k), values)

    def _shapes(self, apply: Apply, first: Any) -> Any:
        return jax.eval_shape(lambda a, b: self._run(apply, a, b), first, self.examples)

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


def inputs_read(traced: Any) -> list[bool]:
    """For each argument of a closed jaxpr, whether its results depend on it."""
    return list(partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))[1])


def _linen_apply(model: Any) -> Apply:
    """Linen itself refuses randomness and state, with errors that don't suit our users."""
    errors, name = sys.modules["flax.errors"], type(model).__name__

    def apply(*args: Any, **kwargs: Any) -> Any:
        try:
            return model.apply(*args, **kwargs)
        except errors.InvalidRngError as error:
            raise draws_random_numbers(name, f"make_rng ({_cause(error)})") from None
        except errors.ModifyScopeVariableError as error:
            raise changes_state(name, [_cause(error)]) from None

    return apply


def _cause(error: Exception) -> str:
    return str(error).partition(" (http")[0].rstrip(".")


class _NnxModel:
    def __init__(self, model: Any) -> None:
        self._nnx, self._name = sys.modules["flax.nnx"], type(model).__name__
        model.eval()
        self._graph, self._random, self.state = self._nnx.split(model, self._nnx.RngState, ...)

    def apply(self, state: Any, *args: Any, **kwargs: Any) -> Any:
        """`refuse_state` shows that no key is used, so any will do."""
        random = jax.tree.map(_blank, self._random)
        return self._nnx.merge(self._graph, random, state)(*args, **kwargs)

    def refuse_state(self, state: Any, inputs: Any, call: Callable[[Any, Any], Any]) -> None:
        """`call(model, inputs)` gives the results. What they don't depend on may change."""
        nnx, written, rebound = self._nnx, set[str](), set[str]()

        def once(random: Any, state: Any, inputs: Any) -> Any:
            model = nnx.merge(self._graph, random, state, copy=True)
            before, attributes = _by_name(state), Snapshot(lambda: self._attributes(model))
            results = call(model, inputs)
            after = _by_name(nnx.state(model))
            written.update(name for name in before if after.get(name) is not before[name])
            rebound.update(attributes.changed() & attributes.before.keys())
            return results

        trees = self._random, state
        read = iter(inputs_read(jax.make_jaxpr(once)(*trees, inputs)))
        keys, variables = ({name for name in _by_name(tree) if next(read)} for tree in trees)
        if keys:
            streams = sorted({name.rpartition(".")[0] for name in keys})
            raise draws_random_numbers(self._name, ", ".join(streams))
        if changed := (variables & written) | (rebound - written):
            raise changes_state(self._name, changed)

    def _attributes(self, model: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        """Those that are no variables, such as a count in a Python number."""
        nnx = self._nnx
        for path, module in nnx.iter_modules(model):
            own = {
                key: value
                for key, value in vars(module).items()
                if not key.startswith("_pytree__")
                and not isinstance(value, nnx.Variable | nnx.Pytree)
            }
            yield ".".join(map(str, path)), own


def _by_name(tree: Any) -> dict[str, Any]:
    """Flax NNX ends each variable's path with `.value`."""
    leaves = jax.tree.flatten_with_path(tree)[0]
    return {path_name(path).removesuffix(".value"): leaf for path, leaf in leaves}


def _blank(leaf: Any) -> Any:
    if _is_key(leaf):
        return jax.numpy.broadcast_to(jax.random.key(0), leaf.shape)
    return np.zeros(leaf.shape, leaf.dtype)
