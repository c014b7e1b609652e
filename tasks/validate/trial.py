"""What goes into a validation, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field

from hloflow.runtime.compare import Rule
from hloflow.spec.manifest import NOT_RUN, PASSED, Case, FileRecord, Manifest, Validation
from hloflow.spec.report import Report
from hloflow.storage.bundle import Bundle


@dataclass(frozen=True)
class Trial:
    bundle: Bundle
    rule: Rule
    failure_folder: str
    is_draft: bool
    """A draft gets its reference values added; a published bundle is never changed."""
    target: str = "cpu"
    executables: bool = True


@dataclass(frozen=True)
class Validated:
    report: Report
    cases: tuple[Case, ...] = ()
    files: dict[str, FileRecord] = field(default_factory=dict)
    """What validation added to the bundle."""


def with_verdict(manifest: Manifest, validated: Validated) -> Manifest:
    report = validated.report
    ran = {
        target: all(
            e.path in report.executables_run for e in manifest.executables if e.target == target
        )
        for target in manifest.targets
    }
    verdict = {
        "status": report.status,
        "targets": {t: PASSED if ran[t] else NOT_RUN for t in manifest.targets},
        "reference": report.reference,
        "cases": validated.cases,
        "weights_digest": manifest.weights_digest,
    }
    validation = Validation(**{**dict(manifest.validation), **verdict})
    records = {**manifest.files, **validated.files}
    return manifest.model_copy(update={"validation": validation, "files": records})
