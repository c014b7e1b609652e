"""Writing an export and checking it. This runs in a child process."""

from __future__ import annotations

import importlib
import os
import shutil

from hloflow.spec.errors import DoesNotFitError
from hloflow.spec.export import ExportSummary
from hloflow.spec.sizes import format_size
from hloflow.storage.fs import files
from hloflow.tasks.export import checking, running
from hloflow.tasks.export.subject import Ran, Subject, Written
from hloflow.tasks.process import progress


def build(subject: Subject, path: str, made: ExportSummary) -> ExportSummary:
    options = subject.options
    exporter = importlib.import_module(f"{__package__}.{options.to}")
    free = shutil.disk_usage(os.path.dirname(path)).free
    if options.to != "stablehlo" and subject.weight_bytes > free:
        raise DoesNotFitError(
            f"the export needs {format_size(subject.weight_bytes)} of disk, and there is "
            f"{format_size(free)} at {os.path.dirname(path)}",
            "Free some space, or choose another DEST.",
        )
    progress.report(progress.Progress("export"))
    with files.explained("write", made.dest):
        written: Written = exporter.write(subject, path)
    progress.report(progress.Progress("export", finished=True))
    before, after = written.op_counts or (None, None)
    made = made.model_copy(
        update={"notes": written.notes, "ops_before": before, "ops_after": after}
    )
    if options.no_validate:
        return made.model_copy(update={"checked": "nothing, as --no-validate asks"})

    progress.report(progress.Progress("check"))
    expected = checking.expected_of(subject, running.run_on_xla)
    ran: Ran = exporter.run(subject, path, written, [case.inputs for case in expected.cases])
    if ran.outputs is None:
        return made.model_copy(update={"checked": ran.how})
    share = checking.judge(subject, expected, ran.outputs, in_f32=ran.in_f32)
    checked = f"{ran.how}; outputs compared with {expected.origin}"
    return made.model_copy(
        update={"validation": "passed", "checked": checked, "worst_share": share}
    )
