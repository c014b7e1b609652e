"""A failing stage as three files that need nothing else: module, inputs and expected outputs."""

from __future__ import annotations

from hloflow.ir import mlir
from hloflow.ir.rewrite import retype
from hloflow.runtime import xla
from hloflow.runtime.check.verdict import first_failed
from hloflow.spec.report import Report
from hloflow.spec.signature import TOKEN
from hloflow.storage.formats.tensor_files import write_arrays
from hloflow.storage.fs import files
from hloflow.tasks.steps.validate.bench import Bench
from hloflow.tasks.steps.validate.errand import make_private
from hloflow.tasks.steps.validate.stagewise import StageChecker

_README = """\
module.mlir is the stage that failed validation. inputs.safetensors holds its arguments, weights
included, and expected.safetensors what the source gave for them. To see the difference again:

    hloflow convert module.mlir out --inputs inputs.safetensors --expected expected.safetensors
"""


def write_reproducer(bench: Bench, report: Report, checker: StageChecker) -> Report:
    """In f32 where the logic check failed, since half-precision noise could hide the fault."""
    candidate, cases, failed = bench.candidate, bench.every_case, first_failed(report)
    bundle, folder = candidate.bundle, candidate.failure_folder
    key = (failed.function, failed.case) if failed else (cases[0].function, cases[0].name)
    if key not in checker.feeds:  # Only a run of several tokens failed, and no stage alone.
        return report
    if files.is_remote(folder) and not candidate.may_store(key[1], checker.feeds[key][0].inputs):
        return report  # A bucket has no folder that only its owner can read.
    function = bundle.manifest.functions[key[0]]
    expected = next(case.expected for case in cases if case.name == key[1])
    stages = function.stages
    stage = next((stage for stage in stages if stage.name == report.layer), stages[0])
    (truth, native), half = checker.feeds[key], bundle.manifest.validation.precision
    wide = bool(truth.fed and half and (not failed or failed.check == "logic"))
    feed = truth if wide or not native.fed else native
    if any(name not in feed.values for name in stage.takes):
        return report  # It takes an earlier stage's part of the cache, which isn't kept.

    weights = {i: bench.loaded.weight(a) for i, a in stage.weights.items()}
    taken = [xla.to_host(array) for array in feed.arguments(stage, weights, wide)]
    program = bundle.program(stage.program)
    with mlir.parsed(retype.widen_program(program, weights) if wide else program) as module:
        text, given = str(module), mlir.main_block(module).arguments
        tokens = {i for i, value in enumerate(given) if TOKEN in str(value.type)}
    wanted = feed.reference | (expected if failed and failed.check == "expected" else {})
    outputs = {f"out{i}": wanted[s.name] for i, s in enumerate(stage.outputs) if s.name in wanted}

    make_private(folder)
    files.write_bytes(files.join(folder, "module.mlir"), text.encode())
    inputs = {f"arg{i}": array for i, array in enumerate(taken) if i not in tokens}
    write_arrays(files.join(folder, "inputs.safetensors"), inputs)
    write_arrays(files.join(folder, "expected.safetensors"), outputs)
    files.write_bytes(files.join(folder, "README.txt"), _README.encode())
    return report.replace(reproducer=folder)
