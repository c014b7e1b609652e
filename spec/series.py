"""What a folder of bundles keeps beside them: names such as `prod`, and what was pruned."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from hloflow.spec.signature import Record

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
NAME_RULE = "a name has up to 64 letters, digits and ._-, and starts with a letter or digit"

NAMES_FILE = "hloflow-names.txt"
"""Lies beside the bundles of a folder that has names. Copies that skip hidden files take it."""

_DATE = re.compile(r"(?<!\d)20\d\d(-?)[01]\d\1[0-3]\d(?:[T_-]\d\d(?:[:-]?\d\d){1,2})?(?!\d)")
_STEP = re.compile(
    r"(?i)(?:(?<![a-z])(?:checkpoint|ckpt|step|iter|iteration)[-_=.]?|^(?=\d+$))"
    r"(\d{1,15})(?!\d|-\d\d-\d\d)"
)
_EPOCH = re.compile(r"(?i)(?:^epoch[-_]?|(?<![a-z])epoch=)(\d+)")
_METRIC = re.compile(
    r"(?i)(?<![a-z])(?:loss|acc|accuracy|ppl|perplexity|f1|auc|wer|cer|bleu|score|consumed_samples)"
    r"(?:_epoch|_step)?=(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf)"
)
"""Lightning writes what it monitors into a name. A setting such as `lr=0.1` is no metric."""

Child = Annotated[str, StringConstraints(pattern=r"^[^/]*[^/.][^/]*$")]
"""The last part of a bundle's path. It is relative, so that the folder can be moved."""


def step_in(name: str) -> int | None:
    """The training step in a name such as `checkpoint-900`, `global_step900` or `900`."""
    steps = _STEP.findall(name)
    return int(steps[-1]) if steps else None


def series_of(name: str, step: int | None) -> tuple[str, tuple[int, ...]]:
    """A bundle's name with `*` for what counts up in it, and those numbers.

    That is its step, its epoch and any date, or else a number at its end. A metric is starred
    too, and orders nothing. Names that differ in anything else may be of unrelated models.
    """
    name = _METRIC.sub(lambda found: found[0].removesuffix(found[1]) + "*", name)
    steps = [found.span() for found in re.finditer(r"\d+", name) if int(found[0]) == step][-1:]
    dates = [found.span() for found in _DATE.finditer(name)]
    spans = steps + [(a, b) for a, b in dates if not any(a <= start < b for start, _ in steps)]
    epochs = [found.span(1) for found in _EPOCH.finditer(name)]
    spans += [(a, b) for a, b in epochs if not any(start <= a < end for start, end in spans)]
    spans = sorted(spans) or [found.span() for found in re.finditer(r"\d+$", name)]
    numbers = tuple(int(re.sub(r"\D", "", name[start:end])) for start, end in spans)
    for start, end in reversed(spans):
        name = f"{name[:start]}*{name[end:]}"
    return name, numbers


class Pointer(Record):
    """A bundle that a name points to, or pointed to."""

    bundle: Child
    weights: str
    """The manifest's `weights_digest`."""
    step: int | None
    finished: datetime

    def is_older_than(self, other: Pointer) -> bool:
        """By steps, or else by the numbers in names of one series, or else by times."""
        if self.step is not None and other.step is not None and self.step != other.step:
            return self.step < other.step
        ours, theirs = (series_of(each.bundle, each.step) for each in (self, other))
        if ours[0] == theirs[0] and ours != theirs:
            return ours < theirs
        return self.finished < other.finished


class Hold(Record):
    """Why no job moves a name to some bundle, for as long as that has these weights."""

    weights: str
    reason: str


class Name(Record):
    moves: tuple[Pointer, ...] = Field(min_length=1)
    """Where it has pointed. The last is where it points now."""
    before: Child | None = None
    """The last bundle that its readers got. A batch makes many moves at once."""

    @property
    def now(self) -> Pointer:
        return self.moves[-1]


class Pruned(Record):
    manifest: str
    """The `digest` of its manifest, which tells it from a later bundle in the same place."""
    source: str
    at: datetime


class Ledger(Record):
    """One document for a folder, so that promoting and pruning can't race."""

    format_version: Literal[1] = 1
    change: str = ""
    """Unique to each version, so that a writer knows its own."""
    names: dict[str, Name] = Field(default_factory=dict)
    held: dict[str, dict[Child, Hold]] = Field(default_factory=dict)
    """By name, which needn't exist yet."""
    pruned: dict[Child, Pruned] = Field(default_factory=dict)

    def hold_on(self, name: str, bundle: Pointer) -> Hold | None:
        hold = self.held.get(name, {}).get(bundle.bundle)
        return hold if hold and hold.weights == bundle.weights else None

    def has_pruned(self, bundle: str, manifest: str | None) -> bool:
        return bundle in self.pruned and self.pruned[bundle].manifest == manifest

    def names_of(self, bundle: str) -> list[str]:
        return sorted(name for name, each in self.names.items() if each.now.bundle == bundle)


class Attempt(Record):
    """A conversion that failed."""

    source: str
    step: int | None
    finished: datetime
    labels: dict[str, str]
    error: str


class Promotion(Record):
    """The result of trying to point a name at a bundle."""

    name: str
    bundle: str
    status: Literal["promoted", "unchanged", "older", "refused", "held"]
    """`refused` is a bundle that is too much worse, and `held` one that was rejected before."""
    step: int | None
    previous: str | None = None
    """Where the name pointed before."""
    reason: str = ""
    stalled: bool = False
    """It is `older`, though it is newer work than the name's bundle, as after a run restarts."""

    def __str__(self) -> str:
        there, before = (url and url.rpartition("/")[2] for url in (self.bundle, self.previous))
        if self.status == "promoted":
            return f"{self.name} now points to {there}" + (f", after {before}" if before else "")
        if self.status == "unchanged":
            return f"{self.name} already points to {there}"
        return f"{self.name} wasn't moved to {there}: {self.reason}"
