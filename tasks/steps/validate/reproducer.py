"""A failing stage as three files that need nothing else: module, inputs and expected outputs."""

from __future__ import annotations

from hloflow.ir import mlir
from hloflow.ir.rewrite import retype
from hloflow.runtime.check.verdict import first_failed
from hloflow.spec import dtypes
from hloflow.spec.report import Comparison, Report
from hloflow.spec.signature import TOKEN
from hloflow.storage.formats.tensor_files import write_arrays
from hloflow.storage.fs import files
from hloflow.tasks.base.locate.training import step_of
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.plan.coverage import WHOLE
from hloflow.tasks.steps.validate.bundle_checks import run_stages
from hloflow.tasks.steps.validate.html_report import Subject, render
from hloflow.tasks.steps.validate.request import make_private
from hloflow.tasks.steps.validate.results import BundleFindings
from hloflow.tasks.steps.validate.running import RunningTask
from hloflow.tasks.steps.validate.stagewise import StageRun

_README = """\
module.mlir is the stage that failed validation. inputs.safetensors holds its arguments, weights
included, and expected.safetensors what the source gave for them. To see the difference again:

    hloflow convert module.mlir out --inputs inputs.safetensors --expected expected.safetensors
"""


def with_reproducer(task: RunningTask, report: Report) -> Report:
    """The report, once it lies in the failure's folder with a reproducer, if there can be one."""
    candidate, failed = task.candidate, first_failed(report)
    run, folder = _run_again(task, report.layer, failed), candidate.failure_folder
    # A bucket has no folder that only its owner can read.
    if not run or (
        files.is_remote(folder) and not candidate.may_store(run.trial.case, run.trial.inputs)
    ):
        return report
    _write(task, run, bool(failed and failed.check == "expected"))
    report, source, options = report.replace(reproducer=folder), task.plan.source, task.plan.options
    subject = Subject(source, options.checkpoint, step_of(source, options, folder))
    page = render(subject, candidate.bundle.manifest, report, {})
    files.write_bytes(files.join(folder, "report.html"), page)
    return report


def _run_again(task: RunningTask, layer: str | None, failed: Comparison | None) -> StageRun | None:
    """The call at fault. Where the logic failed it is in f32, since noise could hide that."""
    failed = None if failed and failed.check == "wiring" else failed
    plain = failed and failed.replace(target=None)
    found = (t.route for t, own in task.results(BundleFindings).items() if plain in own.comparisons)
    route = task.coverage.routes[number := next(found, WHOLE)]
    name = failed.function if failed else task.coverage.short or route.main_name
    names = [stage.name for stage in route.functions[name].stages]
    at, runs = names.index(layer) if layer in names else 0, list[StageRun]()

    def keep(run: StageRun) -> None:
        same_case = not failed or run.trial.case == failed.case
        # Where only a run of several tokens failed, no stage alone shows it.
        shows = not (failed and run.passed and run.trial.function.state)
        if same_case and shows and (run.trial.name, run.stage.name) == (name, names[at]):
            runs.append(run)

    index = next(n for n, span in enumerate(route.spans) if at in span.steps.get(name, span.stages))
    with progress.listening(lambda _: None):
        run_stages(task, number, index, keep)
    wide = not failed or failed.check == "logic"
    return min(runs, key=lambda run: (run.trial.wide != wide, run.passed), default=None)


def _write(task: RunningTask, run: StageRun, as_expected: bool) -> None:
    bundle, folder, stage = task.candidate.bundle, task.candidate.failure_folder, run.stage
    wide = run.trial.wide and bool(bundle.manifest.validation.precision)
    given = {name: dtypes.widened(array) if wide else array for name, array in run.taken.items()}
    taken = [
        bundle.weights.read(a) if a.kind == "weight" else given[a.name] for a in stage.arguments
    ]
    program, weights = bundle.program(stage.program), stage.weights
    with mlir.parsed(retype.widen_program(program, weights) if wide else program) as module:
        text, declared = str(module), mlir.main_block(module).arguments
        tokens = {i for i, value in enumerate(declared) if TOKEN in str(value.type)}
    expected = {case.name: case.expected for case in task.cases(WHOLE)}
    wanted = run.trial.wanted(run.made) | (expected[run.trial.case] if as_expected else {})
    outputs = {f"out{i}": wanted[s.name] for i, s in enumerate(stage.outputs) if s.name in wanted}

    make_private(folder)
    files.write_bytes(files.join(folder, "module.mlir"), text.encode())
    inputs = {f"arg{i}": array for i, array in enumerate(taken) if i not in tokens}
    write_arrays(files.join(folder, "inputs.safetensors"), inputs)
    write_arrays(files.join(folder, "expected.safetensors"), outputs)
    files.write_bytes(files.join(folder, "README.txt"), _README.encode())
