"""A source with several functions or sizes. Each is read as if it were the whole source."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.wiring import Dimension, other_size, sized_name
from hloflow.tasks.base.locate import exports
from hloflow.tasks.base.model import Function, Model, ReadRequest
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.read.several.description import with_roles
from hloflow.tasks.sources.read.several.state import with_state
from hloflow.tasks.sources.read.several.weights import merged

Read = Callable[[ReadRequest], Model]
"""Gives a model with one function, at the one size that the options have for each dimension."""

MOST_FUNCTIONS = 32
_NAME = re.compile(r"[^\s@,:/]+")


def chosen(names: Collection[str], wanted: str | None, source: str) -> list[str]:
    """Those that `--entry` names, in its order, or else all."""
    asked = [name.strip().removeprefix("@") for name in (wanted or "").split(",") if name.strip()]
    for name in (name for name in asked if name not in names):
        raise InputError(
            f"{source} has no function {name}; it has {some(names, 10)}",
            did_you_mean(name, names) or "Name some of them with --entry.",
        )
    return list(dict.fromkeys(asked)) or list(names)


def read_functions(reads: Mapping[str, Read], request: ReadRequest) -> Model:
    """`reads` are by function, the main one first. A lone one may be called "", to name itself."""
    _require_usable(reads, request.source)
    found = exports.description_of(request.source)
    description = exports.read_description(found.url) if found else exports.Description()
    sizes, known = request.options.sizes, set[str]()
    models, checks = dict[str, Model](), dict[str, Model]()
    for name, read in reads.items():
        own = replace(request, among=name if len(reads) > 1 else None)
        largest = read(_at(own, {size: counts[-1] for size, counts in sizes.items()}))
        name = name or next(iter(largest.functions))
        full = _function(largest).sizes
        known |= full.keys()
        stored = {name: largest}
        for counts in itertools.product(*(sizes[size][::-1] for size in full)):
            if (each := dict(zip(full, counts, strict=True))) != full:
                progress.report("read", doing=f"reading {sized_name(name, each)}")
                stored[sized_name(name, each)] = read(_at(own, each))
        dimensions = tuple(_dimensions(name, read, own, stored, checks))
        for key, model in stored.items():
            function = replace(
                _function(model), size_of=None if key == name else name, dimensions=dimensions
            )
            models[key] = replace(model, functions={key: function})
    if unknown := sorted(sizes.keys() - known):
        raise InputError(
            f"--size names {unknown[0]}, and {request.source} has no such dimension",
            f"Its symbolic dimensions are {some(sorted(known), 10)}."
            if known
            else "Its shapes are all fixed: leave --size out, or export it with symbolic ones.",
        )
    alone = len(models) == 1 and not checks
    model = next(iter(models.values())) if alone else merged(models, checks, request)
    url = found.url if found else ""
    functions = with_state(
        model.functions, description.state, url, in_place=bool(found) or not alone
    )
    return replace(model, functions=with_roles(functions, description, url))


def _require_usable(names: Collection[str], source: str) -> None:
    if len(names) > MOST_FUNCTIONS:
        raise InputError(
            f"{source} has {len(names)} functions, and a bundle may have {MOST_FUNCTIONS}",
            "Choose some with --entry.",
        )
    for name in (name for name in names if name and not _NAME.fullmatch(name)):
        raise InputError(
            f"a function of {source} is called {name!r}",
            "Rename it, with no spaces and none of @,:/",
        )


def _function(model: Model) -> Function:
    return next(iter(model.functions.values()))


def _at(request: ReadRequest, sizes: Mapping[str, int]) -> ReadRequest:
    size = [f"{name}={count}" for name, count in sizes.items()]
    return replace(request, options=request.options.replace(size=size))


def _dimensions(
    name: str,
    read: Read,
    request: ReadRequest,
    stored: Mapping[str, Model],
    checks: dict[str, Model],
) -> Iterator[Dimension]:
    """Each that a call might be padded along. The sizes that will show it are added to `checks`."""
    function = _function(stored[name])
    for dimension, full in function.sizes.items():
        listed = (_function(each).sizes[dimension] for each in stored.values())
        smaller = sorted({size for size in listed if size < full}, reverse=True)
        for size in dict.fromkeys((other_size(full), *smaller[:1])):
            key = sized_name(name, sizes := {**function.sizes, dimension: size})
            try:
                other = stored.get(key) or read(_at(request, sizes))
            except InputError:  # The source may take only some sizes.
                continue
            if found := _axes(dimension, function, _function(other)):
                checks |= {} if key in stored else {key: other}
                yield found
                break


def _axes(name: str, full: Function, other: Function) -> Dimension | None:
    """None if some axis is another multiple of it, such as `2*b`, or a sum."""
    sizes, found = (full.sizes[name], other.sizes[name]), []
    for ours, theirs in ((full.inputs, other.inputs), (full.outputs, other.outputs)):
        if [(s.name, len(s.shape)) for s in ours] != [(s.name, len(s.shape)) for s in theirs]:
            return None
        pairs = {
            a.name: list(zip(a.shape, b.shape, strict=True))
            for a, b in zip(ours, theirs, strict=True)
        }
        if any(a != b and (a, b) != sizes for own in pairs.values() for a, b in own):
            return None
        axes = {
            n: tuple(at for at, pair in enumerate(own) if pair == sizes) for n, own in pairs.items()
        }
        found.append({n: own for n, own in axes.items() if own})
    return Dimension(name=name, inputs=found[0], outputs=found[1], checked_at=sizes[1])
