"""Which worker does which part of a proof, and when. Pure bookkeeping, so it can be simulated.

The reference's spans are dealt round a third of the workers, and the bundle's round the rest, so
that each worker imports one framework and holds a span's weights for all that needs them. Only
three chains are serial: `truth`, `native` and `chain`. They follow each other down the model.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hloflow.tasks.steps.plan.spans import Span

Kind = Literal["weights", "truth", "native", "doubts", "fetch", "alone", "chain", "verdict"]
"""The reference's checksums, its f32 pass, its other passes, and what it says of the whole. Then
the bundle's weights read back, each stage alone, the stages end to end, and the report."""

_OPEN_SPANS = 2
"""A worker fetches one span ahead of the one that it works on, and no further."""


class Part(NamedTuple):
    kind: Kind
    span: int


@dataclass(frozen=True)
class Visit:
    """Parts of one span that a worker does in one task."""

    parts: tuple[Part, ...]
    lane: int
    """Its worker. The reference's count up from 0, and the bundle's down from -1."""

    @property
    def span(self) -> int:
        return self.parts[0].span

    @property
    def on_source(self) -> bool:
        return self.lane >= 0

    def covers(self, spans: Sequence[Span]) -> list[Span]:
        """One of the bundle's spans, or all that the reference runs in one go."""
        return [s for n, s in enumerate(spans) if (s.leg if self.on_source else n) == self.span]


def many(workers: int) -> bool:
    """With fewer, each side has one worker, and smaller tasks would only cost time."""
    return workers >= 3


def lanes(workers: int) -> tuple[int, int]:
    """How many workers the reference has, and how many the bundle's checks. One does both."""
    for_source = max(round(workers / 3), 1)
    return for_source, max(workers - for_source, 1)


class Wavefront:
    def __init__(self, spans: Sequence[Span], workers: int) -> None:
        self.spans, self.legs = spans, sorted({span.leg for span in spans})
        for_source, for_bundle = lanes(workers)
        self.staggered = many(workers) and len(self.legs) > 1
        """Whether `native` is a chain of its own. Otherwise `truth` makes all the passes."""
        self.irregular: set[int] = set()
        """The spans for which the reference lacked a value, so that ours must stand in."""
        self.done: set[Part] = set()
        self._one_worker, self._running = workers == 1, set[Visit]()
        self.waiting: dict[int, list[Visit]] = {}
        """By lane, in the order of their spans."""
        chains: list[Kind] = ["truth", "native"] if self.staggered else ["truth"]
        for number, leg in enumerate(self.legs):
            kinds: list[Kind] = ["weights", *chains]
            kinds += ["doubts"] if leg == self.legs[-1] else []
            lane = 0 if spans[leg].one_worker else number % for_source
            self._deal(kinds, leg, lane, self.staggered)
        for index in range(len(spans)):
            kinds = ["fetch", "alone", "chain"]
            kinds += ["verdict"] if index == len(spans) - 1 else []
            self._deal(kinds, index, -1 - index % for_bundle, many(workers) and len(spans) > 1)

    def _deal(self, kinds: Sequence[Kind], span: int, lane: int, apart: bool) -> None:
        parts = tuple(Part(kind, span) for kind in kinds)
        # What others wait for goes first.
        ordered = sorted(parts, key=lambda part: part.kind in ("alone", "verdict"))
        groups = [(part,) for part in ordered] if apart else [parts]
        self.waiting.setdefault(lane, []).extend(Visit(group, lane) for group in groups)

    def needs(self, part: Part) -> set[Part]:
        """The parts whose results it takes, or that bring its weights to its worker."""
        (kind, index), span, cases = part, self.spans[part.span], Part("weights", 0)
        if kind == "verdict":
            last = (Part(k, n) for k in ("alone", "chain") for n in range(len(self.spans)))
            checksums = (Part("weights", leg) for leg in self.legs)
            return {*last, *checksums, *self._answers(*self.legs), Part("doubts", self.legs[-1])}
        if kind in ("weights", "fetch"):
            return set()
        if kind == "doubts":
            return {cases, *self._answers(index)}
        if kind in ("truth", "native"):
            before = {Part(kind, self.spans[index - 1].leg)} if index else set()
            return {cases, Part("weights", index), *before}
        legs = {span.leg, self.legs[-1]} if span.late else {span.leg}
        shared = {cases, Part("fetch", index), *self._answers(*legs)}
        if kind == "alone":
            all_ours = span.late or index in self.irregular
            return shared | {
                Part("alone", n) for n in (span.makers if all_ours else span.inner_makers)
            }
        before = {Part("chain", index - 1)} if index else set()
        return shared | before | ({Part("alone", index)} if span.late else set())

    def _answers(self, *legs: int) -> Iterator[Part]:
        yield from (Part("truth", leg) for leg in legs)
        yield from (Part("native", leg) for leg in legs if self.staggered)

    def start(self, bundle_is_written: bool) -> list[Visit]:
        """A visit for each idle worker that has one ready."""
        started = []
        for lane, visits in self.waiting.items():
            busy = any(self._one_worker or visit.lane == lane for visit in self._running)
            if busy or not (bundle_is_written or lane >= 0):
                continue
            by_span = itertools.groupby(visits, lambda visit: visit.span)
            near = (visit for _, own in itertools.islice(by_span, _OPEN_SPANS) for visit in own)
            if visit := next(filter(self._is_ready, near), None):
                visits.remove(visit)
                self._running.add(visit)
                started.append(visit)
        return started

    def _is_ready(self, visit: Visit) -> bool:
        return all(self.needs(part) - self.done <= set(visit.parts) for part in visit.parts)

    def finish(self, visit: Visit) -> None:
        self._running.remove(visit)
        self.done.update(visit.parts)

    def open_after(self, visit: Visit) -> set[int]:
        """The spans that its worker has still to do something for."""
        return {each.span for each in self.waiting.get(visit.lane, ())}
