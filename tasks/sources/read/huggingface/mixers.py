"""The modules that keep a recurrent state, each traced for one token and run as a loop.

transformers' code for many tokens unrolls its loops, lets padding into the state, and in some
models starts from zeros whatever the cache holds. Its code for one token does none of that. Which
modules these are, and what their state is, shows in a call on shapes alone.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax.numpy as jnp
import torch
from torch.utils import _pytree as pytree
from transformers import Cache

from hloflow.spec.generation import IDS, MASK
from hloflow.spec.signature import TensorSpec
from hloflow.tasks.sources.calling import recurrence
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.layers import unchanged
from hloflow.tasks.sources.calling.recurrence import Path
from hloflow.tasks.sources.calling.transformers_model import cache_argument
from hloflow.tasks.sources.read.torch.exporter import (
    Traced,
    define_op,
    on_shapes,
    spec_of,
    trace,
)
from hloflow.tasks.sources.read.torch.lowering.recurrence import Step, over_tokens
from hloflow.tasks.sources.read.torch.lowering.table import ResultType, Value, rule

_TOKENS = 7
"""Of the call that finds the state."""


@dataclass(frozen=True)
class Place:
    """Where one tensor of the state is kept."""

    spec: TensorSpec
    path: Path
    owner: Module | None
    """The module that has it as an attribute, unless it is in the cache."""


@dataclass
class Mixer:
    module: Module
    result: Any
    """What it returned for `_TOKENS` tokens."""
    places: list[Place]


@dataclass
class Mixers:
    cache: Any = None
    """The model's own, as some tokens have left it."""
    found: list[Mixer] = field(default_factory=list)
    _steps: dict[str, Traced] = field(default_factory=dict)
    _calls: list[_Call] = field(default_factory=list)

    @contextmanager
    def looped(self, given: Mapping[str, Tensor], live: Tensor) -> Iterator[dict[str, Tensor]]:
        """Each mixer becomes one op. This gives their new state, by name, as they run."""
        made: dict[str, Tensor] = {}

        def forward(mixer: Mixer, *args: Any, **kwargs: Any) -> Any:
            leaves, structure = pytree.tree_flatten((args, kwargs))
            tokens = [leaf for leaf in leaves if _by_token(leaf, live.shape[1])]
            specs = (place.spec for place in mixer.places)
            state = [given[s.name] if s.name in given else _zeros(s) for s in specs]
            if mixer.places[0].spec.name in made:
                raise NotImplementedError("a layer with a recurrent state runs twice")
            template = [_stand_in(leaf, live.shape[1]) for leaf in leaves]
            self._calls.append(call := _Call(self.cache, self._steps, mixer, template, structure))
            _CALLS[id(call)] = call
            weights = list(_weights(mixer.module).values())
            results = iter(_LOOP(id(call), live, tokens, state, weights))
            outputs = [next(results) if _by_token(v, _TOKENS) else None for v in _all(mixer.result)]
            made.update(zip((place.spec.name for place in mixer.places), results, strict=True))
            return tuple(outputs) if isinstance(mixer.result, tuple) else outputs[0]

        with ExitStack() as undo:
            for mixer in self.found:
                undo.callback(delattr, mixer.module, "forward")
                mixer.module.forward = partial(forward, mixer)
            yield made


def _zeros(spec: TensorSpec) -> Tensor:
    return torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype))


def _weights(module: Module) -> dict[str, Tensor]:
    named = (
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    return dict(itertools.chain(*named))


def _by_token(value: object, count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape[1] == count


def _all(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _stand_in(leaf: Any, count: int) -> Any:
    """An argument, as a call for one token has it. A mixer has no use for attention's mask."""
    if _by_token(leaf, count):
        return spec_of("", leaf).replace(shape=(len(leaf), 1, *leaf.shape[2:]))
    return Cache if isinstance(leaf, Cache) else None if torch.is_tensor(leaf) else leaf


def find_mixers(model: Module, batch: int) -> Mixers:
    """For each tensor of the state, the innermost module around it that takes and gives tokens."""
    if not recurrence.is_recurrent(model):
        return Mixers()
    mixers, waiting, seen = dict[str, Mixer](), list[tuple[str, Place]](), set[Path]()

    def returned(
        name: str, before: set[str], module: Module, args: Any, kwargs: Any, result: Any
    ) -> None:
        given = pytree.tree_leaves((args, kwargs))
        own = recurrence.on_module(module).items()
        held = [(recurrence.module_path(name, n), t, module) for n, t in own if n not in before]
        if any(value is cache for value in given):
            held += [(path, tensor, None) for path, tensor in recurrence.in_cache(cache)]
        for path, tensor, owner in (each for each in held if each[0] not in seen):
            seen.add(path)
            waiting.append((name, Place(spec_of(recurrence.name_of(path), tensor), path, owner)))
        inside = [place for where, place in waiting if f"{where}.".startswith(f"{name}.")]
        tensors = [value for value in given if torch.is_tensor(value)]
        if inside and tensors and all(_by_token(t, _TOKENS) for t in (tensors[0], _all(result)[0])):
            waiting[:] = (each for each in waiting if each[1] not in inside)
            for inner in [each for each in mixers if each.startswith(f"{name}.")]:
                inside += mixers.pop(inner).places
            mixers[name] = Mixer(module, result, inside)

    with on_shapes(model), unchanged(model), ExitStack() as hooks:
        cache = recurrence.empty_cache(model)
        for name, module in model.named_modules():
            hook = partial(returned, name, set(recurrence.on_module(module)))
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        ids = torch.zeros((batch, _TOKENS), dtype=torch.int64)
        model(**{IDS: ids, MASK: ids + 1, str(cache_argument(model)): cache}, use_cache=True)
    specs = [place.spec for mixer in mixers.values() for place in mixer.places]
    if waiting or any(spec.shape[0] != batch for spec in specs):
        raise NotImplementedError("its recurrent state isn't a row for each sequence of a layer")
    return Mixers(cache, list(mixers.values()))


@dataclass
class _Call:
    """One call of a mixer, which its op knows by number."""

    cache: Any
    steps: dict[str, Traced]
    mixer: Mixer
    template: list[Any]
    structure: Any

    def traced(self) -> Traced:
        """Mixers whose classes, settings and shapes are the same share a trace."""
        module, state = self.mixer.module, [place.spec for place in self.mixer.places]
        tokens = [leaf for leaf in self.template if isinstance(leaf, TensorSpec)]
        specs = [spec.replace(name=str(n)) for n, spec in enumerate((*tokens, *state))]
        shapes = [spec_of(name, tensor) for name, tensor in _weights(module).items()]
        key = repr((list(map(_settings, module.modules())), shapes, specs, self.template))
        if key not in self.steps:
            self.steps[key] = trace(module, specs, self._one_token)
        return self.steps[key]

    def _one_token(self, module: Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given, cache, places = iter(inputs.values()), self.cache, self.mixer.places
        leaves = [next(given) if isinstance(leaf, TensorSpec) else leaf for leaf in self.template]
        for place in places:
            tensor = _from_start(module, next(given)).clone()
            if place.owner is None:
                cache = _with(cache, place.path, tensor)
            else:
                setattr(place.owner, str(place.path[-1]), tensor)
        leaves = [cache if leaf is Cache else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        with _LimitedSteps(getattr(module, "time_step_limit", None)):
            results = zip(_all(module(*args, **kwargs)), _all(self.mixer.result), strict=True)
        outputs = [own for own, usual in results if _by_token(usual, _TOKENS)]
        held = dict(recurrence.in_cache(cache))
        after = (
            held[p.path] if p.owner is None else getattr(p.owner, str(p.path[-1])) for p in places
        )
        made = (
            _from_start(module, t).to(getattr(torch, p.spec.dtype))
            for t, p in zip(after, places, strict=True)
        )
        return {str(n): tensor for n, tensor in enumerate((*outputs, *made))}


class _LimitedSteps(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Mamba-2's code for many tokens clamps each time step, and its code for one forgets to."""

    def __init__(self, limit: Sequence[float] | None) -> None:
        super().__init__()
        self._limit = limit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        limited = self._limit and func is torch.nn.functional.softplus
        return made.clamp(*self._limit or ()) if limited else made


def _from_start(module: Module, state: Tensor) -> Tensor:
    """A history of token ids starts as the end of a text, so it is kept XORed with that id."""
    ends = (getattr(each, "eos_token_id", None) for each in module.modules())
    return state if state.is_floating_point() else state ^ next(filter(None, ends), 0)


def _settings(module: Module) -> object:
    plain = (bool, int, float, str, tuple, type(None))
    own = {n: v for n, v in vars(module).items() if isinstance(v, plain) and n != "layer_idx"}
    return type(module), own


def _with(holder: Any, path: Path, tensor: Tensor) -> Any:
    """A copy of a cache that has `tensor` at `path`, and new counters on the way there."""
    if not path:
        return tensor
    made = copy.copy(holder)
    into = made if isinstance(made, list) else recurrence.members(made)
    for key, value in recurrence.members(holder).items():
        if key == path[0]:
            into[key] = _with(value, path[1:], tensor)
        elif torch.is_tensor(value) and not value.ndim:
            into[key] = torch.zeros((), dtype=value.dtype)
    return made


_CALLS = WeakValueDictionary[int, _Call]()


def _results(
    call: int, live: Tensor, _: object, state: Sequence[Tensor], __: object
) -> list[Tensor]:
    outputs = (each for each in _all(_CALLS[call].mixer.result) if _by_token(each, _TOKENS))
    made = (live.new_empty((*live.shape, *each.shape[2:]), dtype=each.dtype) for each in outputs)
    return [*made, *map(torch.empty_like, state)]


_LOOP = define_op(
    "recurrence(int call, Tensor live, Tensor[] tokens, Tensor[] state, Tensor[] weights)"
    " -> Tensor[]",
    _results,
)


@rule("recurrence")
def _recurrence(
    out: ResultType,
    call: int,
    live: Value,
    tokens: Sequence[Value],
    state: Sequence[Value],
    weights: Sequence[Value],
) -> list[Value]:
    traced = _CALLS[call].traced()
    named = dict(zip(_weights(_CALLS[call].mixer.module), weights, strict=True))
    nodes = traced.program.graph.find_nodes(op="placeholder")
    taken = [node for node in nodes if node.name in traced.inputs_by_node]
    fixed = {
        node: named[traced.slots[node.name]] if node.name in traced.slots else traced.constant(node)
        for node in nodes
        if node not in taken
    }
    results, before = traced.results[: len(traced.outputs)], taken[len(tokens) :]
    outputs, after = results[: -len(before)], results[-len(before) :]
    step = Step(traced.program.graph, outputs, dict(zip(before, after, strict=True)))
    each = {n: jnp.moveaxis(v, 1, 0)[:, :, None] for n, v in zip(taken, tokens, strict=False)}
    made, last = over_tokens(step, fixed, each, dict(zip(before, state, strict=True)), live)
    return [*(jnp.moveaxis(each[:, :, 0], 0, 1) for each in made), *(last[node] for node in before)]
