"""Bundles and plans as JSON documents, and those documents as text."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from hloflow.cli.output import columns, count
from hloflow.spec import dtypes
from hloflow.spec.sizes import format_size

if TYPE_CHECKING:
    from hloflow.spec.manifest import Manifest
    from hloflow.tasks.plan.plan import Plan

Document = dict[str, Any]


def describe_bundle(manifest: Manifest) -> Document:
    document = manifest.model_dump(mode="json", exclude={"files"})
    return {"kind": "bundle", "source_kind": manifest.job.source_kind, **document}


def describe_plan(plan: Plan, workers: int) -> Document:
    projection = plan.projection
    return {
        "kind": "source",
        "source_kind": plan.source_kind,
        "functions": {n: f.model_dump(mode="json") for n, f in plan.programs.functions.items()},
        "weights": {n: {"dtype": t.dtype, "shape": t.shape} for n, t in plan.weights.items()},
        "store": plan.job.options.store,
        "executables": [],
        "shards": [{"name": shard.name, "bytes": shard.nbytes} for shard in plan.shards],
        "compile_jobs": [{"target": j.target.name, "program": j.key} for j in plan.compile_jobs],
        "memory": {
            "task_bytes": projection.task_bytes,
            "worker_bytes": projection.worker_bytes,
            "workers": workers,
            "total_bytes": projection.total_bytes(workers),
        },
        "disk_bytes": projection.disk_bytes,
        "notes": plan.notes,
    }


def _weight_bytes(weight: Document) -> int:
    return dtypes.byte_size(weight["dtype"], weight["shape"])


def model_lines(title: str, document: Document) -> list[str]:
    """The functions, their stages with equal neighbours folded, and the weights in sum."""
    lines = [f"{title}: {document['source_kind']}"]
    for name, function in document["functions"].items():
        signature = [
            (role, spec["name"], dtypes.describe(spec["dtype"], spec["shape"]))
            for role in ("input", "output")
            for spec in function[f"{role}s"]
        ]
        stages = []
        for program, run in itertools.groupby(function["stages"], lambda stage: stage["program"]):
            first, *rest = (stage["name"] for stage in run)
            span = f"{first} to {rest[-1]}" if rest else first
            stages.append((count(len(rest) + 1, "stage"), span, f"program {program[:12]}"))
        lines += ["", f"function {name}", *columns(signature), *columns(stages)]
    weights = document["weights"].values()
    size = format_size(sum(map(_weight_bytes, weights)))
    kinds = ", ".join(sorted({weight["dtype"] for weight in weights}))
    lines += ["", f"{count(len(weights), 'weight')}, {size}" + (f" ({kinds})" if kinds else "")]
    return [*lines, *(f"note: {note}" for note in document["notes"])]


def weight_lines(document: Document) -> list[str]:
    rows = (
        (
            name,
            dtypes.describe(weight["dtype"], weight["shape"]),
            format_size(_weight_bytes(weight)),
        )
        for name, weight in document["weights"].items()
    )
    return columns(rows, indent="") or ["no weight matches"]


def bundle_lines(title: str, document: Document) -> list[str]:
    validation = document["validation"]
    rows = []
    for target, status in validation["targets"].items():
        figures = [e["memory"] for e in document["executables"] if e["target"] == target]
        scratch = format_size(max(memory["temporary_bytes"] for memory in figures))
        rows.append((target, status, count(len(figures), "executable"), f"temporaries {scratch}"))
    against = f" against {validation['reference']}" if validation["reference"] else ""
    return [
        *model_lines(title, document),
        f"stored as {document['store']}",
        "",
        f"validation {validation['status']}{against}",
        *columns(rows),
    ]


def plan_lines(title: str, document: Document) -> list[str]:
    memory = document["memory"]
    targets = dict.fromkeys(job["target"] for job in document["compile_jobs"])
    tasks = ", ".join(f"{step} {format_size(size)}" for step, size in memory["task_bytes"].items())
    rows = [
        ("stream", f"{count(len(document['shards']), 'shard')} of {document['store']}"),
        (
            "compile",
            f"{count(len(document['compile_jobs']), 'executable')} for {', '.join(targets) or 'no target'}",
        ),
        ("disk", format_size(document["disk_bytes"])),
        (
            "memory",
            f"at most {format_size(memory['total_bytes'])} with {count(memory['workers'], 'worker')}",
        ),
        ("per task", tasks),
    ]
    return [*model_lines(title, document), "", *columns(rows, indent="")]
