"""What goes into a validation."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from hloflow.runtime.check.tolerance import Rule
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.validate.cases import USER


@dataclass(frozen=True)
class Candidate:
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
