"""What a job will do, as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hloflow.spec import digests
from hloflow.spec.generation import predicts_text
from hloflow.spec.layout import Layout
from hloflow.spec.manifest import Frontend, Quality, Quantised
from hloflow.spec.packing import Packing
from hloflow.spec.stacking import Stacking
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.store import Shard
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.executables import CompileJob
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import Programs, Reference, StoredValues
from hloflow.tasks.steps.plan.coverage import Coverage, Scope, cover
from hloflow.tasks.steps.plan.placement import Fit
from hloflow.tasks.steps.plan.projection import Projection
from hloflow.tasks.steps.quantise.quantising import Quantising


@dataclass(frozen=True)
class Plan:
    job: Job
    source_kind: str
    frontend: Frontend
    programs: Programs
    weights: Mapping[str, LazyTensor] = field(repr=False)
    """As they are stored, so with the parts of those that are `packed`."""
    packed: Mapping[str, Packing] = field(repr=False)
    stacked: Mapping[str, Stacking] = field(repr=False)
    buffers: frozenset[str]
    shards: tuple[Shard, ...] = field(repr=False)
    compile_jobs: tuple[CompileJob, ...]
    reference: Reference | StoredValues | None = field(repr=False)
    assets: Mapping[str, bytes] = field(repr=False)
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    projection: Projection
    layout: Layout
    splits: Mapping[str, tuple[int, ...]] = field(repr=False)
    """For each weight that is split over devices, the parts along each dimension."""
    fits: tuple[Fit, ...] = field(repr=False)
    """What each device would hold, for each target."""
    quantising: Quantising | None = field(repr=False)
    quantised: Quantised | None = field(repr=False)
    """Where a source bundle's quantised weights came from."""
    quality: Quality | None = field(repr=False)
    """What they cost, if a source bundle says so."""
    left_out: dict[str, str] | None = field(repr=False)
    """As in the manifest."""

    @property
    def main(self) -> StagedFunction:
        return next(iter(self.programs.functions.values()))

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights.values())

    @property
    def validates(self) -> bool:
        return not self.job.options.no_validate

    def coverage(self, scope: Scope | None = None, part: int = 0) -> Coverage | None:
        """What the validation of one part of its functions runs. None if no source is run."""
        if not self.validates or not isinstance(self.reference, Reference):
            return None
        functions, scope = (
            self.programs.functions,
            scope or Scope(thorough=self.job.options.thorough),
        )
        causal = predicts_text(functions, self.assets.get)
        return cover(functions, Weights(self.weights), self.reference, scope, part, causal=causal)

    def recipe(
        self, settings: Mapping[str, object] | None = None, assets: Mapping[str, str] | None = None
    ) -> str:
        """A digest of all that the bundle will hold, but for the weights' values.

        With another bundle's `settings` or digests of `assets`, it is what it would be with those.
        """
        functions = {name: f.identity for name, f in self.programs.functions.items()}
        types = {name: (tensor.dtype, tensor.shape) for name, tensor in self.weights.items()}
        if assets is None:
            assets = {name: digests.digest(content) for name, content in self.assets.items()}
        return digests.digest_of(settings or self.job.settings(), functions, types, assets)
