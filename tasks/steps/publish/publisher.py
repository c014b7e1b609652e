"""Publish: gather what the workers wrote, and write the manifest last."""

from __future__ import annotations

import json
import socket
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from hloflow.runtime.targets.target import find_targets
from hloflow.runtime.targets.toolkit import versions
from hloflow.spec import manifest as format_
from hloflow.spec.errors import InputError, StorageError
from hloflow.spec.generation import context_length
from hloflow.spec.manifest import (
    RUN_RECORD,
    VALIDATION_RECORD,
    CompiledOnDevice,
    Executable,
    Manifest,
    Quantised,
    Validation,
)
from hloflow.spec.report import Summary
from hloflow.spec.timeline import Timeline
from hloflow.storage.bundle import ledger, signature
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.storage.bundle.weights import STORES
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate.training import step_of
from hloflow.tasks.steps.compile import Compiled
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.dest.workspace import Workspace, commit
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.publish import provenance
from hloflow.tasks.steps.stream import Streamed
from hloflow.tasks.steps.validate.html_report import Subject, render

REPORT = "reports/report.html"


def assemble(
    plan: Plan,
    workspace: Workspace,
    quantised: Quantised | None,
    shards: Sequence[Streamed],
    built: Sequence[Compiled],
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
        job=format_.JobRecord(
            source_kind=plan.source_kind,
            frontend=plan.frontend,
            options=plan.job.settings(),
            versions=versions(),
            recipe=plan.recipe(),
            reader=format_.READER,
        ),
        functions=dict(plan.programs.functions),
        context_length=context_length(plan.programs.functions),
        programs=programs,
        store=options.store,
        stacked=dict(plan.stacked),
        weights=weights,
        packed=dict(plan.packed),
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
        warnings=plan.warnings,
        files=records,
        quantised=quantised or plan.quantised,
        quality=plan.quality,
        left_out=plan.left_out,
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
    sha256: Mapping[str, bytes],
    run_id: str | None = None,
) -> Summary:
    """`fingerprint` is the source's from before it was read, and `run_id` is Prefect's.

    `sha256` has the digests of the bundle's files, by path, if it is to be signed.
    """
    if job.fingerprint(workspace.dest) != fingerprint:
        raise InputError(
            f"{job.source} changed while it was being converted",
            "Run the command again once it is fully written.",
        )
    now, options = datetime.now(UTC), job.options
    subject = Subject(job.source, options.checkpoint, step_of(job.source, options, workspace.dest))
    draft = draft.changed(
        run=format_.RunRecord(
            source=job.source,
            step=subject.step,
            finished=now,
            seconds=timeline.elapsed,
            saved=datetime.fromtimestamp(job.modified(workspace.dest), UTC),
            labels=options.labels,
            worst_share=draft.report.worst_share if draft.report else None,
        )
    )
    manifest, seconds = draft.bundle.manifest, timeline.seconds
    run = {
        "source": job.source,
        "source_fingerprint": fingerprint,
        "finished": now.isoformat(timespec="seconds"),
        "host": socket.gethostname(),
        "seconds": seconds,
        "validation_tasks": draft.costs,
    }
    reports = {
        RUN_RECORD: json.dumps(run, indent=1).encode(),
        provenance.PROVENANCE: provenance.statement(job, manifest, sources, run_id),
        REPORT: render(subject, manifest, draft.report, seconds),
    }
    if draft.report:
        reports[VALIDATION_RECORD] = draft.report.model_dump_json(indent=1).encode()
    records = {**manifest.files, **write_recorded(workspace.root, reports)}
    present = files.list_files(workspace.root)
    for path, record in records.items():
        if path not in present or present[path].size != record.size:
            raise StorageError(
                f"{files.join(workspace.root, path)} isn't as its worker wrote it",
                "DEST must be a place that every worker shares, and that nothing else changes.",
            )
    manifest = manifest.replace(files=dict(sorted(records.items())))
    key = options.sign
    signed = signature.sign(workspace.root, manifest, key, sha256) if key else None
    _require_names_keep_their_model(workspace.dest, manifest)
    commit(workspace, manifest.encode(), signed)
    return draft.summary().replace(dest=workspace.dest, seconds=seconds)


def _require_names_keep_their_model(dest: str, manifest: Manifest) -> None:
    """Replacing the bundle behind a name would put another model in use, with no promotion."""
    known = ledger.beside(dest)
    for name in known.names_of(ledger.split(dest)[1]):
        same = known.names[name].now.weights == manifest.weights_digest
        if not same or manifest.validation.status != "passed":
            what = "that wasn't validated" if same else "with other weights"
            raise InputError(
                f"the name {name} points to {dest}, so a bundle {what} can't replace it",
                "Convert to another DEST and promote that, or move the name first.",
                occupied=True,
            )
