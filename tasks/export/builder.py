"""Writing an export and checking it. This runs in a child process."""

from __future__ import annotations

import importlib
import os

from hloflow.spec.export import ExportSummary
from hloflow.storage.fs import files
from hloflow.tasks.dest.guards import require_disk
from hloflow.tasks.export import check
from hloflow.tasks.export.function import ExportedFunction, Replay, Translation
from hloflow.tasks.process import progress


def build(subject: ExportedFunction, path: str, made: ExportSummary) -> ExportSummary:
    options = subject.options
    exporter = importlib.import_module(f"{__package__}.{options.to}")
    if options.to != "stablehlo":
        require_disk(os.path.dirname(path), "the export", subject.weight_bytes)
    progress.report("export")
    with files.explained("write", made.dest):
        written: Translation = exporter.write(subject, path)
    progress.report("export", finished=True)
    before, after = written.op_counts or (None, None)
    made = made.replace(notes=written.notes, ops_before=before, ops_after=after)
    if options.no_validate:
        return made.replace(checked="nothing, as --no-validate asks")

    progress.report("check")
    expected = check.expected_of(subject)
    ran: Replay = exporter.run(subject, path, written, [case.inputs for case in expected.cases])
    if ran.outputs is None:
        return made.replace(checked=ran.how)
    share = check.judge(subject, expected, ran.outputs, in_f32=ran.in_f32)
    checked = f"{ran.how}; outputs compared with {expected.origin}"
    return made.replace(validation="passed", checked=checked, worst_share=share)
