"""Models of one function each, as one model in which equal weights are stored once."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from hloflow.spec.errors import some
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor
from hloflow.tasks.base.model import Model, ReadRequest, Transforms
from hloflow.tasks.base.origin import FunctionOrigin, SeveralOrigins
from hloflow.tasks.sources.read.leftovers import account_for


class _Store:
    """The weights so far. One function's own are never merged: its reader has seen to those."""

    def __init__(self) -> None:
        self.weights: dict[str, LazyTensor] = {}
        self.renamed: list[str] = []
        self._kinds: dict[object, list[str]] = defaultdict(list)
        self._checksum = functools.cache(LazyTensor.checksum)

    def add(self, model: Model, keyed: Collection[str]) -> dict[str, str]:
        """The name here of each of its weights.

        Those that are `keyed` by a checkpoint may differ in the next, so they keep their names.
        """
        names, new = dict[str, str](), dict[str, object]()
        for own, tensor in model.weights.items():
            how = model.stacked.get(own), own in model.transforms.castable, own in model.buffers
            kind = tensor.dtype, tensor.shape, repr(how), own if own in keyed else None
            earlier = sorted(self._kinds[kind], key=lambda name: name != own)
            if (name := self._equal(tensor, earlier)) is None:
                taken = (
                    n
                    for n in (f"{own}~{count}" for count in range(2, 1 << 30))
                    if n not in self.weights
                )
                name = next(taken) if own in self.weights else own
                self.renamed += [own] * (name != own and own in keyed)
                self.weights[name], new[name] = tensor, kind
            names[own] = name
        for name, each in new.items():
            self._kinds[each].append(name)
        return names

    def _equal(self, tensor: LazyTensor, names: list[str]) -> str | None:
        """Values are read only where the tensors don't lie in the same place."""
        if same := [name for name in names if self.weights[name] == tensor]:
            return same[0]
        if isinstance(tensor, AbsentTensor):
            return None
        return next(
            (n for n in names if self._checksum(self.weights[n]) == self._checksum(tensor)), None
        )


def merged(models: Mapping[str, Model], checks: Mapping[str, Model], request: ReadRequest) -> Model:
    """`checks` are sizes at which only the source is run, so their own weights don't ship."""
    store, first, options = _Store(), next(iter(models.values())), request.options
    origins, shipping = dict[str, FunctionOrigin](), dict[str, LazyTensor]()
    for name, model in (*models.items(), *checks.items()):
        keyed = model.transforms.trained if options.checkpoint else ()
        origins[name] = FunctionOrigin(model.origin, store.add(model, keyed), model.weights)
        shipping = dict(store.weights) if name in models else shipping

    def named(field: str, of_transforms: bool = False) -> frozenset[str]:
        owners = ((n, m.transforms if of_transforms else m) for n, m in models.items())
        return frozenset(origins[n].names[own] for n, m in owners for own in getattr(m, field))

    def once(each: Iterable[Iterable[str]]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(item for own in each for item in own))

    functions = {}
    for name, model in models.items():
        function, names = model.functions[name], origins[name].names
        taken = (
            a.replace(name=names[a.name]) if a.kind == "weight" else a for a in function.arguments
        )
        functions[name] = replace(function, arguments=tuple(taken))
    unused = {
        n: kind for n, kind in first.unused.items() if all(n in m.unused for m in models.values())
    }
    notes = account_for(
        unused,
        options.leave_out,
        options.checkpoint or request.source,
        user="the source, in all of its functions,",
        advice="Pass the checkpoint of this very model, and all the functions that it is for.",
        known={name: kind for name, kind in unused.items() if kind},
    )
    if twice := once([store.renamed]):
        notes.append(
            f"These are stored twice, as the functions take them differently: {some(twice)}."
        )
    stacked = {
        origins[n].names[own]: how for n, m in models.items() for own, how in m.stacked.items()
    }
    return replace(
        first,
        functions=functions,
        weights=shipping,
        origin=SeveralOrigins(origins),
        frontend="pytorch"
        if any(m.frontend == "pytorch" for m in models.values())
        else "stablehlo",
        transforms=Transforms(castable=named("castable", True), trained=named("trained", True)),
        buffers=named("buffers"),
        stacked=stacked,
        unused={},
        whole_loops=once(model.whole_loops for model in models.values()),
        notes=once([*(model.notes for model in models.values()), notes]),
    )
