"""A bundle whose files are all written, and whose manifest is still only in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from hloflow.spec.generation import context_length
from hloflow.spec.manifest import NOT_RUN, PASSED
from hloflow.spec.report import Report, Summary
from hloflow.storage.bundle.reader import Bundle


@dataclass(frozen=True)
class Draft:
    bundle: Bundle
    compiled: int = 0
    bytes_streamed: int = 0
    """Both count only what this run made, and didn't reuse."""
    report: Report | None = None
    costs: Mapping[str, object] = field(default_factory=dict)
    """What each task of its validation cost."""

    def changed(self, **fields: object) -> Self:
        """With these fields of its manifest replaced."""
        manifest = self.bundle.manifest.replace(**fields)
        return replace(self, bundle=Bundle(self.bundle.root, manifest))

    def judged(self, report: Report) -> Self:
        """A target has passed only if all its stored executables ran."""
        manifest = self.bundle.manifest

        def ran(target: str) -> bool:
            stored = [each.path for each in manifest.executables if each.target == target]
            if not stored:  # Its device compiles every program.
                return any(each.target == target for each in report.comparisons)
            return set(stored) <= set(report.executables_run)

        validation = manifest.validation.replace(
            status=report.status,
            targets={target: PASSED if ran(target) else NOT_RUN for target in manifest.targets},
            reference=report.reference,
            weights_digest=manifest.weights_digest,
        )
        return replace(self.changed(validation=validation), report=report)

    def summary(self) -> Summary:
        manifest = self.bundle.manifest
        return Summary(
            dest=self.bundle.root,
            up_to_date=False,
            stages=len(manifest.main.stages),
            programs=len(manifest.programs),
            weights=len(manifest.weights),
            weight_bytes=manifest.weight_bytes,
            store=manifest.store,
            context_length=context_length(manifest.functions),
            validation=manifest.validation,
            worst_share=self.report.worst_share if self.report else None,
            compiled=self.compiled,
            bytes_streamed=self.bytes_streamed,
            notes=manifest.notes,
            warnings=manifest.warnings,
            step=manifest.run.step if manifest.run else None,
            labels=manifest.run.labels if manifest.run else {},
            quality=manifest.quality,
        )
