"""What goes into a validation, and what comes out."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from hloflow.runtime.check.tolerance import Rule
from hloflow.spec.manifest import NOT_RUN, PASSED, Case, FileRecord, Manifest, Validation
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.validate.cases import USER


@dataclass(frozen=True)
class Trial:
    bundle: Bundle
    rule: Rule
    failure_folder: str
    is_draft: bool
    """A draft gets its reference values added; a published bundle is never changed."""
    target: str | None = None
    """Only one that the user named. By default it is the CPU."""
    executables: bool = True

    def may_store(self, case: str, inputs: Collection[object]) -> bool:
        """A user's inputs may be their customers' words, and the values made from them tell too."""
        asked = self.is_draft and self.bundle.manifest.job.options.get("publish_inputs")
        return case != USER or not inputs or bool(asked)


@dataclass(frozen=True)
class Validated:
    report: Report
    cases: tuple[Case, ...] = ()
    files: dict[str, FileRecord] = field(default_factory=dict)
    """What validation added to the bundle."""
    padding_fault: str | None = None
    """Why short inputs can't be padded after all."""


def with_verdict(manifest: Manifest, validated: Validated) -> Manifest:
    report = validated.report

    def ran(target: str) -> bool:
        stored = [each.path for each in manifest.executables if each.target == target]
        if not stored:  # Its device compiles every program.
            return any(each.target == target for each in report.comparisons)
        return set(stored) <= set(report.executables_run)

    verdict = {
        "status": report.status,
        "targets": {t: PASSED if ran(t) else NOT_RUN for t in manifest.targets},
        "reference": report.reference,
        "cases": validated.cases,
        "weights_digest": manifest.weights_digest,
    }
    validation = Validation(**{**dict(manifest.validation), **verdict})
    records = {**manifest.files, **validated.files}
    changes: dict[str, object] = {"validation": validation, "files": records}
    if validated.padding_fault:
        functions = manifest.functions.items()
        changes["functions"] = {name: f.model_copy(update={"lengths": ()}) for name, f in functions}
        note = f"Inputs must have the full length, since {validated.padding_fault}."
        changes["notes"] = (*manifest.notes, note)
    return manifest.model_copy(update=changes)
