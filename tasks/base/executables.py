"""One program through one target's compiler, by way of the cache. Planning uses it too."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from hloflow.runtime.compile_cache import Built, CacheEntry
from hloflow.runtime.targets.target import Target
from hloflow.spec.manifest import Products
from hloflow.spec.wiring import all_stages
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import Programs
from hloflow.tasks.base.process import child


@dataclass(frozen=True)
class CompileJob:
    """One distinct program for one target."""

    target: Target
    key: str
    program: bytes = field(repr=False)
    stage: str
    """The first stage that runs it, to name it by."""
    products: Products
    compiled: bool = False
    """Whether planning compiled it for its memory figures, so that it is in the cache already."""


def compile_jobs(
    programs: Programs,
    targets: Iterable[Target],
    products: Products,
    compiled: Collection[tuple[str, str]] = (),
) -> tuple[CompileJob, ...]:
    first_use = {stage.program: stage.name for stage in reversed(all_stages(programs.functions))}
    return tuple(
        CompileJob(t, key, program, first_use[key], products, (t.name, key) in compiled)
        for t in targets
        for key, program in programs.portable.items()
    )


def build(work: CompileJob, job: Job) -> tuple[Built, bool]:
    """The compiled program, and whether it was compiled now and not found in the cache."""
    target = work.target
    target.require_compiler()
    entry = CacheEntry.of(job.cache, work.program, target, work.products)
    built = cached = entry.get()
    if built is None:
        doing = f"compiling {work.stage} for {target.name}"
        built = child.call(_compile, work, doing=doing, timeout=job.options.compile_timeout)
        entry.put(built)
    # The CUDA compiler only warns of a program that its device can't hold.
    if target.memory_bytes and built.memory.total_bytes > target.memory_bytes:
        raise target.overfull(f"the stage {work.stage}", built.memory.total_bytes)
    return built, cached is None


def _compile(work: CompileJob) -> Built:
    from hloflow.runtime import xla

    with xla.compile_errors(work.target, work.stage):
        return xla.build_ahead(work.program, work.target, work.products)
