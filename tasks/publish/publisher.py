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
from hloflow.spec.manifest import CompiledOnDevice, Executable, Manifest, Validation
from hloflow.spec.report import Summary
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.storage.bundle.weights import STORES
from hloflow.storage.fs import files
from hloflow.tasks import job as jobs
from hloflow.tasks.compile import Compiled
from hloflow.tasks.dest.workspace import Workspace, commit
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.publish import provenance
from hloflow.tasks.stream import Streamed
from hloflow.tasks.validate.html_report import render
from hloflow.tasks.validate.trial import Validated, with_verdict

RUN_RECORD = "reports/run.json"


def assemble(
    plan: Plan, workspace: Workspace, shards: Sequence[Streamed], built: Sequence[Compiled]
) -> Bundle:
    """Everything but the manifest is on disk after this; validation reads it through a draft."""
    options = plan.job.options
    stored = {name: w for shard in shards for name, w in shard.written.weights.items()}
    weights = {
        n: stored[n].model_copy(update={"buffer": n in plan.buffers, "split": plan.splits.get(n)})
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
        job=format_.Job(
            source_kind=plan.source_kind,
            options=plan.job.settings(),
            versions=versions(),
            recipe=plan.recipe(),
        ),
        functions=dict(plan.programs.functions),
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
    return Bundle(workspace.root, manifest)


def publish(
    job: jobs.Job,
    workspace: Workspace,
    draft: Bundle,
    validated: Validated | None,
    fingerprint: str,
    seconds: Mapping[str, float],
    sources: Sequence[Sequence[provenance.Descriptor]],
) -> Manifest:
    """`fingerprint` is the source's from before it was read; `seconds` is the time by step."""
    if job.fingerprint(workspace.dest) != fingerprint:
        raise InputError(
            f"{job.source} changed while it was being converted",
            "Run the command again once it is fully written.",
        )
    manifest = with_verdict(draft.manifest, validated) if validated else draft.manifest
    run = {
        "source": job.source,
        "source_fingerprint": fingerprint,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "host": socket.gethostname(),
        "seconds": dict(seconds),
    }
    reports = {
        RUN_RECORD: json.dumps(run, indent=1).encode(),
        provenance.PROVENANCE: provenance.statement(job, manifest, sources),
        "reports/report.html": render(manifest, validated.report if validated else None, seconds),
    }
    if validated:
        reports["reports/validation.json"] = validated.report.model_dump_json(indent=1).encode()
    records = {**manifest.files, **write_recorded(workspace.root, reports)}
    present = files.list_files(workspace.root)
    for path, record in records.items():
        if path not in present or present[path].size != record.size:
            raise StorageError(
                f"{files.join(workspace.root, path)} isn't as its worker wrote it",
                "DEST must be a place that every worker shares, and that nothing else changes.",
            )
    manifest = manifest.model_copy(update={"files": dict(sorted(records.items()))})
    commit(workspace, manifest.encode())
    return manifest


def summarise(
    dest: str,
    manifest: Manifest,
    shards: Sequence[Streamed] = (),
    built: Sequence[Compiled] = (),
    validated: Validated | None = None,
    *,
    up_to_date: bool = False,
) -> Summary:
    return Summary(
        dest=dest,
        up_to_date=up_to_date,
        stages=len(next(iter(manifest.functions.values())).stages),
        programs=len(manifest.programs),
        weights=len(manifest.weights),
        weight_bytes=manifest.weight_bytes,
        store=manifest.store,
        validation=manifest.validation,
        worst_share=validated.report.worst_share if validated else None,
        compiled=sum(compiled.fresh for compiled in built),
        bytes_streamed=sum(shard.fresh_bytes for shard in shards),
        notes=manifest.notes,
    )
