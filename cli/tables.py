"""Bundles and plans as JSON documents, and those documents as text."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hloflow.cli.output import columns, complain, count
from hloflow.spec import dtypes
from hloflow.spec.generation import (
    context_length,
    long_steps,
    with_length,
    with_role,
)
from hloflow.spec.manifest import Manifest, Quality
from hloflow.spec.sizes import format_size
from hloflow.spec.wiring import StagedFunction, all_stages, is_traced, parts, sized_name

if TYPE_CHECKING:
    from hloflow.tasks.steps.plan.plan import Plan

Document = dict[str, Any]


def describe_bundle(manifest: Manifest) -> Document:
    document = manifest.model_dump(mode="json", exclude={"files"})
    return {"kind": "bundle", "source_kind": manifest.job.source_kind, **document}


def describe_plan(plan: Plan, workers: int) -> Document:
    from hloflow.tasks.base.process.memory import cores
    from hloflow.tasks.steps.plan.estimate import estimate

    projection = plan.projection
    weights: Document = {n: {"dtype": t.dtype, "shape": t.shape} for n, t in plan.weights.items()}
    for name, split in plan.splits.items():
        weights[name]["split"] = split
    return {
        "kind": "source",
        "source_kind": plan.source_kind,
        "functions": {n: f.model_dump(mode="json") for n, f in plan.programs.functions.items()},
        "context_length": context_length(plan.programs.functions),
        "weights": weights,
        "packed": {name: packing.model_dump(mode="json") for name, packing in plan.packed.items()},
        "stacked": {name: how.model_dump(mode="json") for name, how in plan.stacked.items()},
        "store": plan.job.options.store,
        "executables": [],
        "shards": [{"name": shard.name, "bytes": shard.nbytes} for shard in plan.shards],
        "compile_jobs": [{"target": j.target.name, "program": j.key} for j in plan.compile_jobs],
        "memory": {
            "task_bytes": projection.task_bytes,
            "worker_bytes": projection.worker_bytes,
            "working_bytes": {
                name: plan.programs.working_bytes(function)
                for name, function in plan.programs.functions.items()
            },
            "workers": workers,
            "total_bytes": projection.total_bytes(workers),
        },
        "disk_bytes": projection.disk_bytes,
        "temporary_bytes": projection.temporary_bytes,
        "time": estimate(plan, cores()).model_dump(mode="json"),
        "layout": plan.layout.model_dump(mode="json"),
        "fits": [fit.model_dump(mode="json") for fit in plan.fits],
        "notes": plan.notes,
        "warnings": plan.warnings,
    }


def _weight_bytes(weight: Document) -> int:
    return dtypes.byte_size(weight["dtype"], weight["shape"])


def _signature(function: Document, role: str) -> Iterator[tuple[str, str, str]]:
    """A row for each input or output, and one for each run of like tensors of state."""

    def likeness(spec: Document) -> tuple[str, str]:
        state = function.get("state", ())
        cached = any(spec["name"] in (each["name"], each.get("input")) for each in state)
        return "" if cached else spec["name"], dtypes.describe(spec["dtype"], spec["shape"])

    for (_, typed), run in itertools.groupby(function[f"{role}s"], likeness):
        first, *rest = (spec["name"] for spec in run)
        yield role, f"{first} to {rest[-1]}" if rest else first, typed


def _staged(stored: Document) -> dict[str, StagedFunction]:
    return {name: StagedFunction.model_validate(each) for name, each in stored.items()}


def _size_lines(document: Document) -> list[str]:
    """What each size adds. The weights are shared, so it adds none of those."""
    functions, seen = _staged(document["functions"]), set[str]()
    if not any(each.size_of for each in functions.values()):
        return []
    working = document.get("memory", {}).get("working_bytes", {})
    rows = [("size", "programs", "work", "inputs and outputs", "temporaries" * bool(working))]
    for part in parts(functions):
        name, main = next(iter(part.items()))
        programs = {stage.program for stage in all_stages(part)} - seen
        seen |= programs
        largest = functions[main.size_of or name]
        edges = (
            sum(spec.nbytes for spec in (*each.inputs, *each.outputs)) for each in part.values()
        )
        rows.append(
            (
                name if main.size_of or not main.sizes else sized_name(name, _varied(main)),
                str(len(programs)),
                f"{math.prod(main.sizes.values()) / math.prod(largest.sizes.values()):.2g}",
                format_size(max(edges)),
                format_size(max(working[n] for n in part)) if working else "",
            )
        )
    return ["", "sizes, with their work as a share of the largest's", *columns(rows)]


def _varied(function: StagedFunction) -> dict[str, int]:
    return {"batch": function.sizes["batch"]} if is_traced(function) else function.sizes


def _as_called(stored: Document) -> Document:
    """A bundle with chunks runs its three functions at the length of its context."""
    functions = parts(_staged(stored))[0]
    if not (steps := long_steps(functions)):
        return {name: each for name, each in stored.items() if "size_of" not in each}
    whole = (with_role(functions, "forward"), with_role(functions, "prefill"))
    called = {name: with_length(functions[name], steps[-1].slots) for name in whole}
    called[with_role(functions, "decode")] = functions[steps[-1].name]
    return {name: function.model_dump() for name, function in called.items()}


def model_lines(title: str, document: Document) -> list[str]:
    """The functions, their stages with equal neighbours folded, and the weights in sum."""
    lines, functions = [f"{title}: {document['source_kind']}"], _as_called(document["functions"])
    for name, function in functions.items():
        signature = [row for role in ("input", "output") for row in _signature(function, role)]
        stages = []
        for program, run in itertools.groupby(function["stages"], lambda stage: stage["program"]):
            first, *rest = (stage["name"] for stage in run)
            span = f"{first} to {rest[-1]}" if rest else first
            stages.append((count(len(rest) + 1, "stage"), span, f"program {program[:12]}"))
        lines += ["", f"function {name}", *columns(signature), *columns(stages)]
    lines += _size_lines(document)
    if context := document.get("context_length"):
        first = parts(_staged(document["functions"]))[0]
        longer = ", ".join(name for name in first if name not in functions)
        lines += [
            "",
            f"a context of {context} tokens" + (f", in chunks by {longer}" if longer else ""),
        ]
    weights = document["weights"].values()
    size = format_size(sum(map(_weight_bytes, weights)))
    kinds = ", ".join(sorted({weight["dtype"] for weight in weights}))
    lines += ["", f"{count(len(weights), 'weight')}, {size}" + (f" ({kinds})" if kinds else "")]
    if (layout := document.get("layout")) and layout["devices"] > 1:
        size, split = layout["tensor_parallel"], sum("split" in weight for weight in weights)
        groups = f"{count(layout['devices'] // size, 'group')} of {size}"
        lines.append(
            f"{layout['devices']} devices"
            + (f", in {groups}; {count(split, 'weight')} split" if size > 1 else ", in a pipeline")
        )
    return [*lines, *(f"note: {note}" for note in document["notes"])]


def show_warnings(warnings: Iterable[str]) -> None:
    for each in warnings:
        complain(f"warning: {each}")


def _fit_lines(fit: Document) -> list[str]:
    rows = [("device", "stages", "weights", "in, out, cache", "temporaries", "headroom")]
    for load in fit["loads"]:
        devices, stages = (
            " to ".join(dict.fromkeys((str(load[key][0]), str(load[key][-1]))))
            for key in ("devices", "stages")
        )
        rows.append(
            (
                devices,
                stages,
                format_size(load["weight_bytes"]),
                format_size(load["state_bytes"]),
                format_size(load["temporary_bytes"]),
                "-" if load["headroom_bytes"] is None else format_size(load["headroom_bytes"]),
            )
        )
    title = fit["target"]
    if fit["memory_bytes"]:
        verdict = "fits" if fit["fits"] else "doesn't fit at once"
        title += f", {format_size(fit['memory_bytes'])} a device, {count(fit['hosts'], 'host')}"
        title += f": {verdict}"
    source = "the compiler's figures" if fit["measured"] else "estimated; --compile measures"
    return ["", f"{title} ({source})", *columns(rows)]


def weight_lines(document: Document) -> list[str]:
    rows = (
        (
            name,
            dtypes.describe(weight["dtype"], weight["shape"]),
            format_size(_weight_bytes(weight)),
            f"split {'x'.join(map(str, weight['split']))}" if "split" in weight else "",
        )
        for name, weight in document["weights"].items()
    )
    return columns(rows, indent="") or ["no weight matches"]


def bundle_lines(title: str, document: Document) -> list[str]:
    validation = document["validation"]
    rows = []
    for target, status in validation["targets"].items():
        stored, deferred = (
            [each["memory"] for each in document.get(field, ()) if each["target"] == target]
            for field in ("executables", "compiled_on_device")
        )
        scratch = format_size(max(memory["temporary_bytes"] for memory in stored + deferred))
        held = count(len(stored), "executable")
        held += f", and {len(deferred)} that the device compiles" if deferred else ""
        rows.append((target, status, held, f"temporaries {scratch}"))
    fast = document["job"]["options"].get("matmul_precision") == "fast"
    against = f" against {validation['reference']}" if validation["reference"] else ""
    return [
        *model_lines(title, document),
        f"stored as {document['store']}",
        *["accelerators round the operands of f32 products (--matmul-precision fast)"] * fast,
        "",
        f"validation {validation['status']}{against}",
        *columns(rows),
        *(map(" ".join, Quality(**document["quality"]).rows()) if "quality" in document else ()),
        *(_run_lines(document["run"]) if "run" in document else ()),
    ]


def _run_lines(run: Document) -> list[str]:
    step = "" if run["step"] is None else f", at step {run['step']}"
    made = f"made on {run['finished'][:10]} from {run['source']}{step}"
    return ["", made, *columns(run["labels"].items())]


def _time_words(time: Document) -> str:
    def rounded(seconds: float) -> str:
        return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"

    here, worth = f"roughly {rounded(time['seconds'])} here", time["workers_worth_having"]
    if worth == 1:
        return f"{here}; more machines would save little"
    there = rounded(time["by_workers"][str(worth)])
    return f"{here}, and {there} on {worth} such machines; more would save little"


def plan_lines(title: str, document: Document) -> list[str]:
    memory = document["memory"]
    targets = dict.fromkeys(job["target"] for job in document["compile_jobs"])
    tasks = ", ".join(f"{step} {format_size(size)}" for step, size in memory["task_bytes"].items())
    executables = count(len(document["compile_jobs"]), "executable")
    workers = count(memory["workers"], "worker")
    temporary = document["temporary_bytes"]
    unpacked = f", and {format_size(temporary)} in one worker's TMPDIR" if temporary else ""
    rows = [
        ("stream", f"{count(len(document['shards']), 'shard')} of {document['store']}"),
        ("compile", f"{executables} for {', '.join(targets) or 'no target'}"),
        ("disk", format_size(document["disk_bytes"]) + unpacked),
        ("memory", f"at most {format_size(memory['total_bytes'])} with {workers}"),
        ("per task", tasks),
        ("time", _time_words(document["time"])),
    ]
    tables = (line for fit in document["fits"] for line in _fit_lines(fit))
    return [*model_lines(title, document), "", *columns(rows, indent=""), *tables]
