"""Which layers are the same program, wired in the same way, and a model without them.

This reads the manifest's wiring alone. Whether the source's layers are alike too is for the
reference to say.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from hloflow.spec.generation import short_function
from hloflow.spec.manifest import Manifest
from hloflow.spec.wiring import Stage, StagedFunction

Functions = Mapping[str, StagedFunction]


class _Wiring:
    """One function's, indexed."""

    def __init__(self, function: StagedFunction) -> None:
        stages, self._state, self._results = function.stages, function.carried, function.values
        named = Counter(stage.name for stage in stages)
        self.stages = {stage.name: stage for stage in stages if named[stage.name] == 1}
        self._made = Counter(name for stage in stages for name in stage.makes)
        self._uses = Counter(name for stage in stages for name in stage.takes)
        self._uses.update(value for n, value in self._results.items() if n not in self._state)

    def hidden(self, layer: str) -> tuple[str, str] | None:
        """The one value that only it takes, and the one that it passes on."""
        if not (stage := self.stages.get(layer)):
            return None
        taken = [name for name in stage.takes if self._uses[name] == 1]
        made = [name for name in stage.makes if self._uses[name]]
        return (taken[0], made[0]) if len(taken) == len(made) == 1 else None

    def pattern(self, layer: str, model: Stage, hidden: tuple[str, str]) -> object | None:
        """Its program and wiring, with its own tensors numbered as they are in the stage `model`.

        None if more than the `hidden` values tie it to the other stages.
        """
        stage = self.stages.get(layer)
        if not stage or hidden[0] not in stage.takes or hidden[1] not in stage.makes:
            return None
        uses = [self._uses[name] for name in (hidden[0], *stage.makes)]
        once = all(self._made[name] == 1 for name in stage.makes)
        if not once or uses != [1, *(name == hidden[1] for name in stage.makes)]:
            return None
        names = (hidden[0], *model.makes, *(a.name for a in model.weights.values()))
        own = {name: number for number, name in enumerate(names)}
        state = ((n, self._state[n]) for n in stage.makes if n in self._state)
        return (
            stage.program,
            [(a.kind, own.get(a.name, a.name), a.index, a.count) for a in stage.arguments],
            [(own.get(spec.name, spec.name), spec.dtype, spec.shape) for spec in stage.outputs],
            [(self._results[name] == name, each.replace(name="")) for name, each in state],
        )


class LayerPatterns:
    """Each layer's wiring in every function, by the names that it has in the short run's."""

    def __init__(self, functions: Functions) -> None:
        self._wirings = {name: _Wiring(function) for name, function in functions.items()}
        self._short = self._wirings[short_function(functions)]

    def hidden(self, layer: str) -> tuple[str, str] | None:
        return self._short.hidden(layer)

    def of(self, layer: str) -> dict[str, object | None]:
        if not (hidden := self.hidden(layer)):
            return dict.fromkeys(self._wirings)
        model = self._short.stages[layer]
        return {name: each.pattern(layer, model, hidden) for name, each in self._wirings.items()}


def find_alike(
    functions: Functions, layers: Sequence[str], kinds: Mapping[str, str]
) -> dict[str, str]:
    """For each of the source's `layers` that can be left out, the first one that it is like.

    Layers that have different `kinds` aren't alike.
    """
    patterns, firsts, alike = LayerPatterns(functions), dict[str, object](), {}
    for before, layer in zip(("", *layers), layers, strict=False):
        pattern, hidden, earlier = (
            patterns.of(layer),
            patterns.hidden(layer),
            patterns.hidden(before),
        )
        if None in pattern.values():
            continue
        key = kinds.get(layer), pattern
        like = next((first for first, other in firsts.items() if other == key), None)
        if like is None:
            firsts[layer] = key
        elif hidden and earlier and hidden[0] == earlier[1]:
            alike[layer] = like
    return alike


def miswired(functions: Functions, alike: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each function and layer in which what `alike` says isn't so."""
    patterns = LayerPatterns(functions)
    firsts = {like: patterns.of(like) for like in set(alike.values())}
    for layer, like in alike.items():
        for name, pattern in patterns.of(layer).items():
            if pattern is None or pattern != firsts[like][name]:
                yield name, layer


def without(functions: Functions, layers: Collection[str]) -> dict[str, StagedFunction]:
    """What took the output of one of these `layers` takes its input."""
    patterns, passed_on = LayerPatterns(functions), dict[str, str]()
    for stage in functions[short_function(functions)].stages:
        if stage.name in layers and (hidden := patterns.hidden(stage.name)):
            passed_on[hidden[1]] = passed_on.get(hidden[0], hidden[0])

    def rewired(stage: Stage) -> Stage:
        taken = (
            a.replace(name=passed_on[a.name]) if a.name in passed_on else a for a in stage.arguments
        )
        return stage.replace(arguments=tuple(taken))

    def reduced(function: StagedFunction) -> StagedFunction:
        gone = {name for stage in function.stages if stage.name in layers for name in stage.makes}
        state = gone & function.carried.keys()
        results = {n: value for n, value in function.values.items() if n not in state}
        return function.replace(
            stages=tuple(rewired(stage) for stage in function.stages if stage.name not in layers),
            inputs=tuple(spec for spec in function.inputs if spec.name not in state),
            outputs=tuple(spec for spec in function.outputs if spec.name not in state),
            results=tuple(passed_on.get(value, value) for value in results.values()),
            state=tuple(each for each in function.state if each.name not in state),
            head=None,
        )

    return {name: reduced(function) for name, function in functions.items()}


def manifest_without(manifest: Manifest, layers: Collection[str]) -> Manifest:
    functions, placement = manifest.functions, {}
    for name, groups in manifest.layout.placement.items():
        placed = zip(functions[name].stages, groups, strict=True)
        placement[name] = tuple(group for stage, group in placed if stage.name not in layers)
    layout = manifest.layout.replace(placement=placement)
    return manifest.replace(functions=without(functions, layers), layout=layout)
