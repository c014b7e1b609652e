"""Manifests of earlier formats, in today's terms. No other module knows those formats.

Formats 1 to 4 didn't say what a function is for. Only hloflow's own tracing of a language model
gave one a cache, always under the same names and in one layout, so the record can be filled in.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from hloflow.spec.generation import DECODE, FORWARD, IDS, MASK, PREFILL, SHORT
from hloflow.spec.manifest import FORMAT_VERSION, RUN_RECORD, VALIDATION_RECORD, RunRecord
from hloflow.spec.report import Report
from hloflow.spec.series import step_in
from hloflow.spec.wiring import StagedFunction, State, find_head

_PYTORCH = ("Hugging Face", "PyTorch", "torch.export")
"""How `source_kind` began where the frontend was PyTorch."""

_WARNING = "warning: "
"""How the notes that were warnings began."""


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """It keeps its `format_version`, which says what is on disk."""
    if manifest["format_version"] == FORMAT_VERSION:
        return manifest
    functions, job = manifest["functions"], manifest["job"]
    generates = all("cache" in functions.get(name, ()) for name in (PREFILL, DECODE))
    if generates:
        functions = {name: _declared(name, each) for name, each in functions.items()}
    if manifest["format_version"] == 1:  # The first release had no chunks, and a short default.
        job = {"implied": {"seq_len": SHORT} | ({"no_chunks": True} if generates else {}), **job}
    job = job | {"frontend": "pytorch" if job["source_kind"].startswith(_PYTORCH) else "stablehlo"}
    said = manifest.get("notes", ())
    notes = [note for note in said if not note.startswith(_WARNING)]
    warnings = [note.removeprefix(_WARNING) for note in said if note.startswith(_WARNING)]
    return manifest | {"functions": functions, "job": job, "notes": notes, "warnings": warnings}


def _declared(name: str, stored: dict[str, Any]) -> StagedFunction:
    function = StagedFunction.model_validate(stored)
    shapes = {spec.name: spec.shape for spec in function.inputs}
    (batch, tokens), (_, slots) = shapes[IDS], shapes[MASK]
    state = (
        State(
            name=own, holds="values" if own.endswith("value") else "keys", batch_axis=0, slot_axis=2
        )
        for own in stored.get("cache", ())
    )
    function = function.replace(
        role=name if name in (FORWARD, PREFILL) else "decode" if tokens == 1 else "chunk",
        sizes={"batch": batch, "tokens": tokens, "slots": slots},
        state=tuple(state),
    )
    made = (value for stage in function.stages for value in stage.makes)
    return function.replace(head=find_head(function, {n for n in made if n.endswith(":out")}))


def run_from_reports(dest: str, fetch: Callable[[str], bytes | None], thorough: bool) -> RunRecord:
    """The first release kept a bundle's `run` under `reports/` alone."""
    record = json.loads(fetch(RUN_RECORD) or b"")
    run = RunRecord.model_validate({**record, "seconds": None})  # It has only those of each step.
    steps = (step_in(url.rpartition("/")[2]) for url in (run.source, dest))
    found = fetch(VALIDATION_RECORD) if thorough else None
    return run.replace(
        step=next((step for step in steps if step is not None), None),
        worst_share=Report.model_validate(json.loads(found)).worst_share if found else None,
    )
