"""What goes into a validation, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field

from hloflow.runtime.compare import Rule
from hloflow.spec.manifest import Case, FileRecord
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
