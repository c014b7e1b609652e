"""Validate: what was written, read back from the bundle, against the source's own numbers.

This side only hands out visits and collects what they found. It holds no weights.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from hloflow.runtime.check.tolerance import Rule
from hloflow.spec import digests
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.ledger import failure_folder
from hloflow.storage.code_digest import code_digest
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate.model_folder import CONFIG
from hloflow.tasks.base.model import Reference, StoredValues
from hloflow.tasks.base.process import progress
from hloflow.tasks.base.process.pending import Pending
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.dest.workspace import Workspace
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.plan.spans import divide, span_bytes
from hloflow.tasks.steps.plan.wavefront import Part, Visit, Wavefront, many
from hloflow.tasks.steps.validate.errand import (
    Brief,
    Candidate,
    Errand,
    Finished,
    Sealed,
    Visited,
    make_private,
)
from hloflow.tasks.steps.validate.parcels import TRAVELLING_BYTES
from hloflow.tasks.steps.validate.visits import visit


@dataclass(frozen=True)
class Crew:
    """The workers that a proof is dealt round. By default, this process alone."""

    size: int = 1
    submit: Callable[[Errand], Pending[Visited]] = lambda errand: Pending.of(lambda: visit(errand))
    one_machine: bool = True


class Proof:
    """The reference starts at once. It needs nothing that we write, so it overlaps streaming."""

    def __init__(
        self,
        job: Job,
        reference: Reference | StoredValues,
        functions: Mapping[str, StagedFunction],
        weights: Weights[LazyTensor],
        rule: Rule,
        crew: Crew,
        target: str = "cpu",
    ) -> None:
        # A device is one worker's, and what its rounding does is found for the whole model.
        size = span_bytes(weights.nbytes, many(crew.size)) if target == "cpu" else math.inf
        spans = (
            divide(functions, weights, reference, size) if isinstance(reference, Reference) else ()
        )
        self._wavefront, self._crew = Wavefront(spans, crew.size), crew
        self._brief = Brief(
            reference, functions, rule, job.options, spans, self._wavefront.staggered
        )
        self._sealed, self._source, self._target = Sealed(self._brief), job.source, target
        self._candidate: Sealed[Candidate] | None = None
        self._folders: dict[bool, str] = {}
        self._running: dict[Visit, Pending[Visited]] = {}
        self._finished: dict[Part, Finished] = {}
        self._travelling: list[Part] = []
        self._judged: Draft | None = None

    @classmethod
    def of(cls, plan: Plan, workspace: Workspace, crew: Crew) -> Self:
        """For a conversion. What an earlier attempt at this very proof finished is kept."""
        if plan.reference is None:
            raise InputError(
                f"{plan.job.source} has no reference values to validate against",
                "Convert its own source instead, or pass --no-validate.",
            )
        programs, options = plan.programs, plan.job.options
        rule = Rule(programs.precision, options.rtol, options.atol, finite=CONFIG in plan.assets)
        proof = cls(plan.job, plan.reference, programs.functions, Weights(plan.weights), rule, crew)
        made_from = plan.recipe(), plan.shards, plan.job.fingerprint(workspace.dest)
        described = getattr(plan.reference, "description", ""), code_digest(__name__)
        key = digests.digest_of(made_from, described, many(crew.size))[:16]
        scratch = Owned.private(workspace.state("scratch"))
        scratch.clear(keep=[path for path in scratch.present() if path.startswith(key)])
        return proof.begin(workspace.state("scratch", key))

    def begin(self, folder: str | None) -> Self:
        """With no `folder` that every worker shares, the values travel with the tasks."""
        if folder:
            self._folders[True] = folder
            if self._brief.options.inputs:
                make_private(folder)
        if spans := self._brief.spans:
            chains = 1 + self._brief.staggered
            progress.report("reference", total=chains * spans[-1].stages.stop, unit="stage runs")
            progress.report("validate", total=2 * spans[-1].stages.stop, unit="stage checks")
            progress.report("reference")
        self._start()
        return self

    def check(self, draft: Draft, dest: str) -> Draft:
        """Check a bundle that has no manifest yet, and raise the diagnosis if it is wrong."""
        judged = self.judge(Candidate(draft.bundle, failure_folder(dest), is_draft=True))
        costs = {f"{part.kind} {part.span}": self._cost(part) for part in self._finished}
        return replace(draft, bundle=judged.bundle, report=judged.report, proof=costs)

    def judge(self, candidate: Candidate) -> Draft:
        self._candidate = Sealed(candidate)
        if folder := self._folders.get(True):  # A check holds only for the bytes that it ran.
            self._folders[False] = files.join(
                folder, digests.digest_of(candidate.bundle.manifest.files)[:16]
            )
        progress.report("validate")
        if not self._brief.spans:
            self._send(Visit((Part("verdict", 0),), -1), "against stored values", {})
        self._start()
        while self._running:
            next(iter(self._running.values())).wait()
        assert self._judged
        progress.report("validate", finished=True)
        return self._judged

    def _start(self) -> None:
        wavefront, refusals = self._wavefront, (each.refusal for each in self._finished.values())
        # Streaming is over by now, so a weight that is NaN has had the first word.
        if self._candidate and (refusal := next(filter(None, refusals), None)):
            raise ValidationError(refusal[0], **refusal[1])
        for each in wavefront.start(bundle_is_written=self._candidate is not None):
            needed = {need for part in each.parts for need in wavefront.needs(part)}
            given = {part: self._finished[part] for part in needed.difference(each.parts)}
            if each.parts[-1].kind == "verdict" and len(each.parts) == 1:
                given = {part: finished.lightened("samples") for part, finished in given.items()}
            kinds = each.parts[0].kind if len(each.parts) == 1 else ""
            self._send(each, f"{self._name(each)} {kinds}".strip(), given)

    def _name(self, each: Visit) -> str:
        own, stages = each.covers(self._brief.spans), self._brief.main[1].stages
        ends = stages[own[0].stages.start], stages[own[-1].stages.stop - 1]
        return " to ".join(dict.fromkeys(stage.name for stage in ends))

    def _send(self, each: Visit, label: str, given: Mapping[Part, Finished]) -> None:
        errand = Errand(
            visit=each,
            label=label,
            source=self._source,
            brief=self._sealed,
            candidate=None if each.on_source else self._candidate,
            folder=self._folders.get(each.on_source),
            given=given,
            open_after=self._wavefront.open_after(each),
            target=self._target,
        )
        self._running[each] = self._crew.submit(errand)
        self._running[each].then(functools.partial(self._collect, each))

    def _collect(self, each: Visit, visited: Visited) -> None:
        del self._running[each]
        self._finished |= visited.finished
        self._judged = self._judged or visited.judged
        if not self._brief.spans:
            return
        stages = sum(len(span.stages) for span in each.covers(self._brief.spans))
        for part, finished in visited.finished.items():
            self._wavefront.irregular.update(finished.irregular)
            if part.kind in ("truth", "native"):
                progress.report("reference", stages)
            elif part.kind in ("alone", "chain") and finished.resumed:
                progress.report("validate", stages)
        self._travelling += [part for part in visited.finished if self._held(part)]
        while sum(map(self._held, self._travelling)) > TRAVELLING_BYTES:
            oldest = self._travelling.pop(0)
            self._finished[oldest] = self._finished[oldest].lightened()
        self._wavefront.finish(each)
        self._start()

    def _held(self, part: Part) -> int:
        return sum(len(each.data) for each in self._finished[part].parcels.values() if each.url)

    def _cost(self, part: Part) -> dict[str, float]:
        finished = self._finished[part]
        return {
            "cpu_seconds": round(finished.cpu_seconds, 3),
            "bytes_left": sum(parcel.size for parcel in finished.parcels.values()),
            "resumed": finished.resumed,
        }
