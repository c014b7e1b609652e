"""Writing an export and checking it. This runs in a child process."""

from __future__ import annotations

import importlib
import os

from hloflow.spec.export import ExportSummary
from hloflow.storage.fs import files
from hloflow.tasks.base.process import progress
from hloflow.tasks.operations.export import check, refusals
from hloflow.tasks.operations.export.function import ExportedFunction, Replay, Translation
from hloflow.tasks.steps.dest.guards import require_disk


def build(subject: ExportedFunction, path: str, made: ExportSummary) -> ExportSummary:
    options = subject.options
    exporter = importlib.import_module(f"{__package__}.{options.to}")
    if options.to != "stablehlo":
        require_disk(os.path.dirname(path), "the export", subject.weight_bytes)
    if not options.no_validate:
        refusals.require_expressible(subject)
    progress.report("export")
    with files.explained("write", made.dest):
        written: Translation = exporter.write(subject, path)
    progress.report("export", finished=True)
    before, after = written.op_counts or (None, None)
    notes = (*written.notes, *refusals.notes(subject))
    made = made.replace(notes=notes, ops_before=before, ops_after=after)
    if options.no_validate:
        return made.replace(checked="nothing, as --no-validate asks")

    progress.report("check")
    expected = check.expected_of(subject)
    cases = [case.inputs for case in expected.cases]
    refused = refusals.refused_inputs(subject, cases[0])
    ran: Replay = exporter.run(subject, path, written, cases + refused)
    share = check.judge(subject, expected, ran.outputs[: len(cases)], in_f32=ran.in_f32)
    for outputs in ran.outputs[len(cases) :]:
        refusals.require_no_answer(subject, outputs)
    checked = f"{ran.how}; outputs compared with {expected.origin}"
    return made.replace(validation="passed", checked=checked, worst_share=share)
