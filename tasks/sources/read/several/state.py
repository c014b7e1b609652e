"""Which outputs of a source's functions are the inputs of a later call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, some
from hloflow.spec.options import is_named
from hloflow.spec.signature import TOKEN, TensorSpec, path_of
from hloflow.spec.wiring import State
from hloflow.tasks.base.model import Function

Pairs = dict[str, str]
"""For an output, the input that takes it."""


def with_state(
    functions: Mapping[str, Function], described: Mapping[str, str], url: str, *, in_place: bool
) -> dict[str, Function]:
    """A function brings the pairs that it donates. Unless `in_place`, only those reuse memory."""
    largest = {name: each for name, each in functions.items() if not each.size_of}
    told = _described(largest, described, url)
    own = {name: _within(each, told[name]) for name, each in largest.items()}
    made = {name: told[name] | pairs for name, pairs in own.items()}
    read = {name: set(pairs.values()) for name, pairs in own.items()}
    for taker, function in largest.items():
        updated = {key: output for output, key in own[taker].items()}
        for maker, other in ((n, f) for n, f in largest.items() if n != taker):
            free = [spec for spec in other.outputs if spec.name not in made[maker]]
            found = _by_name(function.inputs, free, same_shape=False)
            for spec in function.inputs:
                alike = (
                    s for s in free if s.name == updated.get(spec.name) and _fits(spec, s, False)
                )
                found = {s.name: spec.name for s in alike} | found
            made[maker] |= found
            read[taker] |= {*made[maker].values()} & {spec.name for spec in function.inputs}

    def state(name: str) -> Iterator[State]:
        donated = {each.name for each in largest[name].state}
        for output, key in made[name].items():
            reuses = output in own[name] and (in_place or output in donated)
            yield State(
                name=output, holds="other", input=key if key != output else None, in_place=reuses
            )
        for key in sorted(
            read[name] - {*made[name].values(), *(s.name for s in largest[name].outputs)}
        ):
            yield State(name=key, holds="other", in_place=False)

    return {n: replace(f, state=tuple(state(f.size_of or n))) for n, f in functions.items()}


def _fits(taken: TensorSpec, made: TensorSpec, same_shape: bool) -> bool:
    alike = taken.shape == made.shape if same_shape else len(taken.shape) == len(made.shape)
    return alike and taken.dtype == made.dtype != TOKEN and not made.errors


def _within(function: Function, told: Pairs) -> Pairs:
    """The description decides first, then the names, and then what is donated."""
    inputs = {spec.name: spec for spec in function.inputs}
    outputs = {spec.name: spec for spec in function.outputs}
    named = _by_name(function.inputs, function.outputs, same_shape=True)
    found: Pairs = {}
    for output, key in (*told.items(), *named.items(), *((s.name, s.key) for s in function.state)):
        free = output not in found and key not in found.values()
        if free and key in inputs and _fits(inputs[key], outputs[output], True):
            found[output] = key
    return {name: found[name] for name in outputs if name in found}


def _by_name(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], same_shape: bool
) -> Pairs:
    """An input may have one more part in front, and an output its place in a tuple."""
    whole = {path_of(spec.name): [spec] for spec in inputs}
    ends: dict[tuple[str, ...], list[TensorSpec]] = {}
    for spec in inputs:
        ends.setdefault(path_of(spec.name)[1:], []).append(spec)
    found: Pairs = {}
    for spec in outputs:
        path = path_of(spec.name.removesuffix(".updated"))
        path = path[1:] if path[1:] and path[0].isdecimal() else path
        takers = [each for each in whole.get(path) or ends.get(path) or () if path]
        if len(takers) == 1 and _fits(takers[0], spec, same_shape):
            found[spec.name] = takers[0].name
    keys = list(found.values())
    return {output: key for output, key in found.items() if keys.count(key) == 1}


def _described(
    functions: Mapping[str, Function], described: Mapping[str, str], url: str
) -> dict[str, Pairs]:
    """Each entry names some inputs and as many outputs, which are paired in their order."""
    found: dict[str, Pairs] = {name: {} for name in functions}
    for left, right in described.items():
        groups = ([s for s in f.inputs if is_named(s.name, [left])] for f in functions.values())
        inputs = max(groups, key=len)
        makers = {
            name: own
            for name, function in functions.items()
            if (own := [spec for spec in function.outputs if is_named(spec.name, [right])])
        }
        if not inputs or not makers:
            kind, name = ("output", right) if inputs else ("input", left)
            known = (spec.name for f in functions.values() for spec in getattr(f, f"{kind}s"))
            raise InputError(
                f"{url}: [state] names the {kind} {name}, which no function has",
                f"The {kind}s are {some(dict.fromkeys(known), 10)}.",
            )
        for name, outputs in makers.items():
            pairs = list(zip(inputs, outputs, strict=False))
            takes = inputs[0] in functions[name].inputs
            if len(inputs) != len(outputs) or not all(_fits(*pair, takes) for pair in pairs):
                listed = [some(map(_typed, specs), 3) for specs in (inputs, outputs)]
                raise InputError(
                    f"{url}: [state] pairs {listed[0]} with {name}'s outputs {listed[1]}",
                    "They must be as many, and of the same types, in the same order.",
                )
            found[name] |= {output.name: spec.name for spec, output in pairs}
    return found


def _typed(spec: TensorSpec) -> str:
    return f"{spec.name} {dtypes.describe(spec.dtype, spec.shape)}"
