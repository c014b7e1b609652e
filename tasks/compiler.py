"""One program through one target's compiler, by way of the cache. Planning uses it too."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from hloflow.runtime.targets import Target
from hloflow.spec import digests
from hloflow.spec.manifest import Memory
from hloflow.tasks import child
from hloflow.tasks.job import Job
from hloflow.tasks.read.model import Prebuilt, Programs

_COMPILER_SETTINGS = 2
"""Raise this when `runtime/xla/` changes what it asks of the compiler."""


@dataclass(frozen=True)
class CompileJob:
    """One distinct program for one target."""

    target: Target
    key: str
    program: bytes = field(repr=False)
    stage: str
    """The first stage that runs it, to name it by."""
    prebuilt: Prebuilt | None = None
    compiled: bool = False
    """Whether planning compiled it for its figures, so that it waits in the cache."""


def compile_jobs(
    programs: Programs,
    targets: Iterable[Target],
    prebuilt: Mapping[tuple[str, str], Prebuilt],
    compiled: Collection[tuple[str, str]] = (),
) -> tuple[CompileJob, ...]:
    stages = [stage for function in programs.functions.values() for stage in function.stages]
    first_use = {stage.program: stage.name for stage in reversed(stages)}
    return tuple(
        CompileJob(
            t, key, program, first_use[key], prebuilt.get((t.name, key)), (t.name, key) in compiled
        )
        for t in targets
        for key, program in programs.portable.items()
    )


def build(work: CompileJob, job: Job) -> tuple[bytes, Memory, bool]:
    """The executable, the compiler's memory figures, and whether it had to be compiled."""
    work.target.require_compiler()
    key = digests.digest_of(work.key, work.target, work.target.build(), _COMPILER_SETTINGS)
    if entry := job.cache.get("executables", key):
        figures, _, raw = entry.partition(b"\n")
        return raw, _fitting(Memory.model_validate_json(figures), work), False
    raw, memory = child.call(
        _compile,
        work.program,
        work.target,
        work.stage,
        doing=f"compiling {work.stage} for {work.target.name}",
        timeout=job.options.compile_timeout,
    )
    job.cache.put("executables", key, memory.model_dump_json().encode() + b"\n" + raw)
    return raw, _fitting(memory, work), True


def _fitting(memory: Memory, work: CompileJob) -> Memory:
    """The CUDA compiler only warns of a program that its device can't hold."""
    if work.target.memory_bytes and memory.total_bytes > work.target.memory_bytes:
        raise work.target.overfull(f"the stage {work.stage}", memory.total_bytes)
    return memory


def _compile(program: bytes, target: Target, stage: str) -> tuple[bytes, Memory]:
    from hloflow.runtime import xla

    with xla.compile_errors(target, stage):
        return xla.compile_ahead(program, target)
