"""Publish: gather what the workers wrote, and write the manifest last."""

from __future__ import annotations

import json
import socket
from collections.abc import Sequence
from datetime import UTC, datetime

from hloflow.runtime.targets.target import find_targets
from hloflow.runtime.targets.toolkit import versions
from hloflow.spec import manifest as format_
from hloflow.spec.errors import InputError, StorageError
from hloflow.spec.generation import context_length
from hloflow.spec.manifest import CompiledOnDevice, Executable, Manifest, Validation
from hloflow.spec.report import Summary
from hloflow.spec.timeline import Timeline
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.storage.bundle.weights import STORES
from hloflow.storage.fs import files
from hloflow.tasks.compile import Compiled
from hloflow.tasks.dest.draft import Draft
from hloflow.tasks.dest.workspace import Workspace, commit
from hloflow.tasks.job import Job
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.publish import provenance
from hloflow.tasks.stream import Streamed
from hloflow.tasks.validate.html_report import render

RUN_RECORD = "reports/run.json"


def assemble(
    plan: Plan, workspace: Workspace, shards: Sequence[Streamed], built: Sequence[Compiled]
) -> Draft:
    """Everything but the manifest is on disk after this; validation reads it through a draft."""
    options = plan.job.options
    stored = {name: w for shard in shards for name, w in shard.written.weights.items()}
    weights = {
        n: stored[n].replace(buffer=n in plan.buffers, split=plan.splits.get(n))
        for n in plan.weights
    }
    programs = {key: f"programs/{key}.mlirbc" for key in plan.programs.portable}
    small = {
        **{programs[key]: program for key, program in plan.programs.portable.items()},
        **{f"assets/{name}": content for name, content in plan.assets.items()},
        **STORES[options.store].index(weights),
    }
    records = write_recorded(workspace.root, small)
    records.update(item for shard in shards for item in shard.written.files.items())
    records.update(item for compiled in built for item in compiled.files.items())
    made = [compiled.executable for compiled in built]
    chosen = find_targets(options.target)
    targets = tuple(target.name for target in chosen)
    manifest = Manifest(
        format_version=plan.format_version,
        job=format_.Job(
            source_kind=plan.source_kind,
            options=plan.job.settings(),
            versions=versions(),
            recipe=plan.recipe(),
        ),
        functions=dict(plan.programs.functions),
        context_length=context_length(plan.programs.functions),
        programs=programs,
        store=options.store,
        weights=weights,
        targets=targets,
        gpus={t.name: t.gpu.target_config for t in chosen if t.gpu and t.spelling != t.name},
        layout=plan.layout,
        executables=tuple(each for each in made if isinstance(each, Executable)),
        compiled_on_device=tuple(each for each in made if isinstance(each, CompiledOnDevice)),
        validation=Validation(
            status="skipped",
            targets=dict.fromkeys(targets, format_.NOT_RUN),
            precision=plan.programs.precision,
            rtol=options.rtol,
            atol=options.atol,
        ),
        effects=plan.programs.effects,
        notes=plan.notes,
        files=records,
    )
    fresh = sum(each.fresh for each in built), sum(shard.fresh_bytes for shard in shards)
    return Draft(Bundle(workspace.root, manifest), *fresh)


def publish(
    job: Job,
    workspace: Workspace,
    draft: Draft,
    fingerprint: str,
    timeline: Timeline,
    sources: Sequence[Sequence[provenance.Descriptor]],
) -> Summary:
    """`fingerprint` is the source's from before it was read."""
    if job.fingerprint(workspace.dest) != fingerprint:
        raise InputError(
            f"{job.source} changed while it was being converted",
            "Run the command again once it is fully written.",
        )
    manifest, seconds = draft.bundle.manifest, timeline.seconds
    run = {
        "source": job.source,
        "source_fingerprint": fingerprint,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "host": socket.gethostname(),
        "seconds": seconds,
        "proof": draft.proof,
    }
    reports = {
        RUN_RECORD: json.dumps(run, indent=1).encode(),
        provenance.PROVENANCE: provenance.statement(job, manifest, sources),
        "reports/report.html": render(manifest, draft.report, seconds),
    }
    if draft.report:
        reports["reports/validation.json"] = draft.report.model_dump_json(indent=1).encode()
    records = {**manifest.files, **write_recorded(workspace.root, reports)}
    present = files.list_files(workspace.root)
    for path, record in records.items():
        if path not in present or present[path].size != record.size:
            raise StorageError(
                f"{files.join(workspace.root, path)} isn't as its worker wrote it",
                "DEST must be a place that every worker shares, and that nothing else changes.",
            )
    commit(workspace, manifest.replace(files=dict(sorted(records.items()))).encode())
    return draft.summary().replace(dest=workspace.dest, seconds=seconds)
