"""What a child process keeps between its visits of one proof, so that nothing is read twice."""

from __future__ import annotations

import functools
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from hloflow.spec.dtypes import Arrays, nested, under
from hloflow.spec.sizes import MIB
from hloflow.storage.fs import files
from hloflow.storage.fs.spool import Spool
from hloflow.tasks.base.model import Oracle, Reference
from hloflow.tasks.steps.plan.wavefront import Part
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.errand import Brief, Candidate, Errand, Finished
from hloflow.tasks.steps.validate.parcels import Parcel

if TYPE_CHECKING:
    from hloflow.runtime.runner import LoadedBundle
    from hloflow.tasks.steps.validate.widened import WideStages

_MOST_PROOFS = 4
"""The jobs of a batch take turns on a worker."""

_SPOOL_SPANS, _SPOOL_SLACK = 4, 256 * MIB
"""A source may be several times its bundle: in a wider type, or as text."""

CASES = Part("weights", 0)
"""The part that chooses the inputs."""


class Bench:
    """One side's: the reference's or the bundle's."""

    def __init__(self, errand: Errand) -> None:
        self.brief: Brief = errand.brief.open()
        self.errand, self.given = errand, dict[Part, Finished]()
        self._spools: dict[int, Spool] = {}
        self._opened: dict[int, dict[str, Arrays]] = {}

    @functools.cached_property
    def oracle(self) -> Oracle:
        assert isinstance(self.brief.reference, Reference)
        return self.brief.reference.start()

    @functools.cached_property
    def candidate(self) -> Candidate:
        assert self.errand.candidate
        return self.errand.candidate.open()

    @functools.cached_property
    def loaded(self) -> LoadedBundle:
        from hloflow.runtime.runner import LoadedBundle  # Only the bundle's side imports XLA.

        own = self.candidate
        return LoadedBundle.to_check(own.bundle, own.target or "cpu", own.executables)

    @functools.cached_property
    def wide(self) -> WideStages:
        from hloflow.tasks.steps.validate.widened import WideStages

        return WideStages(self.candidate.bundle)

    @contextmanager
    def visited(self, errand: Errand) -> Iterator[None]:
        """A span's remote weights stay on the local disk until its last visit here."""
        self.errand, self.given, index = errand, dict(errand.given), errand.visit.span
        if index not in self._spools:
            room = _SPOOL_SPANS * sum(s.nbytes for s in errand.visit.covers(self.brief.spans))
            free = shutil.disk_usage(tempfile.gettempdir()).free
            self._spools[index] = Spool(min(room + _SPOOL_SLACK, free // 4))
        try:
            with files.spooled(self._spools[index]):
                yield
        finally:
            self.keep_only(errand.open_after)

    def keep_only(self, spans: Collection[int]) -> None:
        for index in self._spools.keys() - spans:
            self._spools.pop(index).close()
            self._opened.pop(index, None)

    def close(self) -> None:
        self.keep_only(())
        if "oracle" in vars(self):
            self.oracle.close()

    def pack(self, part: Part, name: str, arrays: Arrays) -> Parcel:
        parcel = Parcel.of(arrays, self.errand.url(part, name))
        self._opened.setdefault(self.errand.visit.span, {})[parcel.checksum] = arrays
        return parcel

    def unpack(self, part: Part, name: str) -> Arrays:
        """Nothing, if that part isn't one that this visit was given, or made no such parcel."""
        parcel = self.given[part].parcels.get(name) if part in self.given else None
        if parcel is None:
            return {}
        opened = self._opened.setdefault(self.errand.visit.span, {})
        if parcel.checksum not in opened:
            opened[parcel.checksum] = parcel.open()
        return dict(opened[parcel.checksum])

    def pack_cases(self, cases: list[InputCase]) -> Parcel:
        listed = json.dumps([(c.function, c.name, c.padded, c.long) for c in cases]).encode()
        arrays = {"cases": np.frombuffer(listed, np.uint8)}
        for case in cases:
            arrays |= nested(f"inputs/{case.name}", case.inputs)
            arrays |= nested(f"expected/{case.name}", case.expected)
        return self.pack(CASES, "cases", arrays)

    @functools.cached_property
    def every_case(self) -> list[InputCase]:
        held = self.unpack(CASES, "cases")
        return [
            InputCase(function, n, under(f"inputs/{n}", held), under(f"expected/{n}", held), *kind)
            for function, n, *kind in json.loads(held["cases"].tobytes())
        ]

    @property
    def cases(self) -> list[InputCase]:
        """Those that the main function takes in one call."""
        return [c for c in self.every_case if c.function == self.brief.main[0] and not c.long]

    @property
    def late(self) -> list[InputCase]:
        return [case for case in self.every_case if case.function != self.brief.main[0]]

    def values(self, index: int) -> Arrays:
        """All that the source gave for a span, as `truth/CASE/NAME` and `native/CASE/NAME`."""
        spans, found = self.brief.spans, Arrays()
        for leg in (spans[index].leg, spans[-1].leg):
            found |= self.unpack(Part("truth", leg), str(index))
            found |= self.unpack(Part("native", leg), str(index))
        return found

    @property
    def answered(self) -> set[str]:
        return {key for finished in self.given.values() for key in finished.answered}


_benches: dict[tuple[str, bool], Bench] = {}


@contextmanager
def bench_for(errand: Errand) -> Iterator[Bench]:
    key = errand.brief.name, errand.visit.on_source
    bench = _benches.pop(key, None) or Bench(errand)
    while len(_benches) >= _MOST_PROOFS:
        _benches.pop(next(iter(_benches))).close()
    try:
        with bench.visited(errand):
            yield bench
        if errand.open_after:
            _benches[key] = bench
    finally:
        if key not in _benches:
            bench.close()
