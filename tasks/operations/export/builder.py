"""Writing an export and checking it. This runs in a child process."""

from __future__ import annotations

import importlib
import os
from types import ModuleType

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
        weights = {n: t.nbytes for each in subject.together for n, t in each.weights.items()}
        require_disk(os.path.dirname(path), "the export", sum(weights.values()))
    for each in () if options.no_validate else subject.together:
        refusals.require_expressible(each)
    progress.report("export")
    with files.explained("write", made.dest):
        written: Translation = exporter.write(subject, path)
    progress.report("export", finished=True)
    before, after = written.op_counts or (None, None)
    notes = (*written.notes, *{n: None for each in subject.together for n in refusals.notes(each)})
    made = made.replace(notes=notes, ops_before=before, ops_after=after)
    if options.no_validate:
        return made.replace(checked="nothing, as --no-validate asks")

    progress.report("check")
    shares, hows = zip(
        *(_check(each, exporter, path, written) for each in subject.together), strict=True
    )
    checked = hows[0] + ("; and so was each other signature" if hows[1:] else "")
    return made.replace(validation="passed", checked=checked, worst_share=max(shares))


def _check(
    subject: ExportedFunction, exporter: ModuleType, path: str, written: Translation
) -> tuple[float, str]:
    expected = check.expected_of(subject)
    cases = [case.inputs for case in expected.cases]
    refused = refusals.refused_inputs(subject, cases[0])
    ran: Replay = exporter.run(subject, path, written, cases + refused)
    share = check.judge(subject, expected, ran.outputs[: len(cases)], in_f32=ran.in_f32)
    for outputs in ran.outputs[len(cases) :]:
        refusals.require_no_answer(subject, outputs)
    return share, f"{ran.how}; outputs compared with {expected.origin}"
