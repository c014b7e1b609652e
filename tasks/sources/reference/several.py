"""The reference of a source with several functions or sizes: an oracle for each, by its name."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

from hloflow.spec.dtypes import Arrays
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.model import Oracle, Query, Reference

Member = tuple[Reference, Mapping[str, str]]
"""A function's own reference, and for its own name of each weight, the model's."""


class SeveralOracles(Oracle):
    """It is one `function`'s oracle, and starts another's for as long as a query needs it."""

    def __init__(
        self,
        members: Mapping[str, Member],
        quantised: Mapping[str, LazyTensor] | None = None,
        function: str | None = None,
    ) -> None:
        self._members, self._quantised = members, quantised or {}
        self._function = function or next(iter(members))
        self._own = self._start(self._function)

    def _start(self, function: str) -> Oracle:
        reference, names = self._members[function]
        replaced = {own: self._quantised[n] for own, n in names.items() if n in self._quantised}
        return reference.start(quantised=replaced)

    def examples(self) -> Arrays | None:
        return self._own.examples()

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        found = []
        for function, own in itertools.groupby(queries, lambda query: query.function):
            if function == self._function:
                found += self._own.answer(list(own))
            else:
                with closing(self._start(function)) as other:
                    found += other.answer(list(own))
        return found

    def advance(
        self, queries: Sequence[Query], until: frozenset[str], last: bool, state: Arrays
    ) -> tuple[list[Arrays], Arrays | None]:
        return self._own.advance(queries, until, last, state)

    def checksums(self, names: Collection[str] | None = None, last: bool = True) -> dict[str, str]:
        known = self._members[self._function][1]
        wanted = None if names is None else [own for own, name in known.items() if name in names]
        return {known[own]: each for own, each in self._own.checksums(wanted, last).items()}

    def close(self) -> None:
        self._own.close()
