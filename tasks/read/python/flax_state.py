"""Flax models for inference: no random numbers are drawn, and no state is kept."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from hloflow.tasks.read.python.state import Snapshot, changes_state, draws_random_numbers
from hloflow.tasks.read.python.user_model import path_name

Apply = Callable[..., Any]
"""Takes the parameters' tree, and then the model's own arguments."""


def inputs_read(traced: Any) -> list[bool]:
    """For each argument of a closed jaxpr, whether its results depend on it."""
    return list(partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))[1])


def linen_apply(model: Any) -> Apply:
    """Linen itself refuses both, in words that are meant for whoever calls `apply`."""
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


class NnxModel:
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
    leaves = jax.tree.flatten_with_path(tree)[0]
    return {path_name(path).removesuffix(".value"): leaf for path, leaf in leaves}


def _blank(leaf: Any) -> Any:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.numpy.broadcast_to(jax.random.key(0), leaf.shape)
    return np.zeros(leaf.shape, leaf.dtype)
