"""Compile: one program for one target, unless the cache has it.

A source bundle's executables are never taken over: they are machine code, which validation runs.
"""

from __future__ import annotations

from dataclasses import dataclass

from hloflow.spec.manifest import CompiledOnDevice, Executable, FileRecord
from hloflow.storage.bundle.store import write_recorded
from hloflow.tasks.base.executables import CompileJob, build
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.dest.workspace import Workspace


@dataclass(frozen=True)
class Compiled:
    executable: Executable | CompiledOnDevice
    files: dict[str, FileRecord]
    fresh: bool
    """Built in this run, and not reused."""


def compile_program(work: CompileJob, job: Job, workspace: Workspace) -> Compiled:
    progress.report("compile", doing=f"{work.stage} for {work.target.name}")
    built, fresh = build(work, job)
    made: Executable | CompiledOnDevice
    name, records = work.target.name, {}
    if reason := built.needs_device:
        made = CompiledOnDevice(target=name, program=work.key, reason=reason, memory=built.memory)
    else:
        made = Executable(
            target=name,
            program=work.key,
            path=f"executables/{work.target.folder}/{work.key}",
            build=work.target.build(work.products),
            memory=built.memory,
        )
        workspace.confirm()
        records = write_recorded(workspace.root, {made.path: built.raw})
    progress.report("compile", 1)
    return Compiled(made, records, fresh or work.compiled)
