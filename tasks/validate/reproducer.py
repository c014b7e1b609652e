"""A failing stage as three files that need nothing else: module, inputs and expected outputs."""

from __future__ import annotations

from collections.abc import Sequence

from hloflow.ir import mlir, widen
from hloflow.runtime import xla
from hloflow.runtime.reference_values import ReferenceValues
from hloflow.runtime.runner import LoadedBundle
from hloflow.runtime.verdict import first_failed
from hloflow.spec.report import Report
from hloflow.spec.signature import TOKEN
from hloflow.storage import files
from hloflow.storage.bundle import Bundle
from hloflow.storage.tensor_files import write_arrays
from hloflow.tasks.validate.cases import Case
from hloflow.tasks.validate.stagewise import StageChecker

_README = """\
module.mlir is the stage that failed validation. inputs.safetensors holds its arguments, weights
included, and expected.safetensors what the source gave for them. To see the difference again:

    hloflow convert module.mlir out --inputs inputs.safetensors --expected expected.safetensors
"""


def write_reproducer(
    bundle: Bundle,
    loaded: LoadedBundle,
    report: Report,
    checker: StageChecker,
    cases: Sequence[tuple[Case, ReferenceValues]],
    folder: str,
) -> Report:
    """In f32 where the logic check failed, since half-precision noise could hide the fault."""
    failed = first_failed(report)
    case, values = next(
        pair
        for pair in cases
        if not failed or (pair[0].function, pair[0].name) == (failed.function, failed.case)
    )
    stages = bundle.manifest.functions[case.function].stages
    stage = next((stage for stage in stages if stage.name == report.layer), stages[0])
    truth, native = checker.feeds[case.function, case.name]
    wide = bool(values.truth and values.native and (not failed or failed.check == "logic"))
    feed = truth if wide or not values.native else native

    weights = {i: loaded.weight(a) for i, a in enumerate(stage.arguments) if a.kind == "weight"}
    taken = [xla.to_host(array) for array in feed.arguments(stage, weights, wide)]
    program = bundle.program(stage.program)
    with mlir.context():
        module = mlir.parse(widen.widen_program(program, weights) if wide else program)
        text, types = (
            str(module),
            [a.type for a in mlir.body(mlir.functions(module)["main"]).arguments],
        )
        tokens = {i for i, value_type in enumerate(types) if TOKEN in str(value_type)}
    wanted = {
        **feed.reference,
        **(values.expected if failed and failed.check == "expected" else {}),
    }
    outputs = {f"out{i}": wanted[s.name] for i, s in enumerate(stage.outputs) if s.name in wanted}

    files.write_bytes(files.join(folder, "module.mlir"), text.encode())
    inputs = {f"arg{i}": array for i, array in enumerate(taken) if i not in tokens}
    write_arrays(files.join(folder, "inputs.safetensors"), inputs)
    write_arrays(files.join(folder, "expected.safetensors"), outputs)
    files.write_bytes(files.join(folder, "README.txt"), _README.encode())
    return report.model_copy(update={"reproducer": folder})
