"""Ops: each distinct op of a function, compiled alone, for people who bring up a back end."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass

from hloflow.runtime.targets.target import CPU, Target, find_target
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.ops import OpResult, OpsReport, Trial, Variant
from hloflow.spec.options import Options
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.process import child, memory, progress
from hloflow.tasks.operations.ops import compilers
from hloflow.tasks.operations.ops.compilers import Command, Fields, Xla
from hloflow.tasks.operations.ops.function import IsolatedFunction
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.validate.cases import sample_inputs
from hloflow.tasks.steps.validate.devices import devices_here

_MOST_AT_ONCE = 8
_OUR_FILE = re.compile(r"op\d{3,}-[\w.]+\.(mlir|npz)")
_REFERENCE = "XLA's CPU back end with LLVM's optimisations off, and floats in float64"


@dataclass(frozen=True)
class OpsRequest:
    function: str | None
    target: str | None
    command: str | None
    timeout: float
    out: str
    """Where failures' modules go."""


class OpsFailedError(HloflowError):
    exit_code = 5


def try_ops(path: str, options: Options, request: OpsRequest) -> OpsReport:
    """Never stops at an op that fails: the report has them all."""
    if request.target and request.command is not None:
        raise InputError("--target and --compiler each name the compiler", "Pass only one.")
    target = None if request.command is not None else find_target(request.target or CPU.name)
    compiler: Xla | Command
    if target:
        target.require_compiler()
        compiler = Xla(target, request.timeout)
    else:
        compiler = Command.parse(request.command or "", request.timeout)
    out = files.destination(request.out)
    if files.stat(out):
        raise InputError(f"{out} is a file", "--out is a folder: choose another.")
    job = Job.prepare(path, options.replace(target=["none"], no_validate=True))
    model = read_model(job)
    subject = child.call(IsolatedFunction.of, model, request.function, doing=f"splitting {path}")
    progress.report("read", finished=True)
    variants = subject.ops.variants
    if target and any(spec.static_shape is None for spec in subject.inputs):
        raise InputError("XLA compiles only for fixed shapes", "Fix them with --input-shape.")

    trials = _compile_all(variants, compiler)
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        numerics = "not compared: the compiler's output can't be run here"
        if target and (target == CPU or devices_here(target)):
            trials = _compare_all(subject, trials, job.options, target, request.timeout, scratch)
            numerics = f"compared with {_REFERENCE}"
        results = _results(variants, trials, out, scratch)
    passed = all(result.status == "ok" for result in results)
    return OpsReport(
        status="passed" if passed else "failed",
        compiler=compiler.name,
        numerics=numerics,
        ops=tuple(results),
    )


def _compile_all(variants: Sequence[Variant], compiler: Xla | Command) -> list[Trial]:
    progress.report("compile", total=len(variants), unit="ops")

    def attempt(variant: Variant) -> Trial:
        status, detail = compiler.compile(variant.module)
        progress.report("compile", 1)
        return Trial(signature=variant.signature, count=variant.count, status=status, detail=detail)

    with ThreadPoolExecutor(min(memory.cores(), _MOST_AT_ONCE, compiler.most_at_once)) as pool:
        try:
            started = [pool.submit(copy_context().run, attempt, each) for each in variants]
            trials = [future.result() for future in started]
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            compiler.stop()
            raise

    # A loop isn't reported for an op in its body, which is reported on its own.
    pairs = list(zip(variants, trials, strict=True))
    failed = {(v.name, v.signature) for v, trial in pairs if trial.status != "ok"}
    for number, (variant, trial) in enumerate(pairs):
        if trial.status != "ok" and (culprits := variant.inner & failed):
            rest = child.call(_hollowed, variant.module, culprits, doing=f"editing {variant.name}")
            if rest and compiler.compile(rest)[0] == "ok":
                names = ", ".join(sorted({name for name, _ in culprits}))
                detail = f"compiles without its inner {names}"
                trials[number] = trial.replace(status="ok", detail=detail)
    return trials


def _hollowed(module: str, failed: frozenset[tuple[str, str]]) -> str | None:
    from hloflow.ir import mlir
    from hloflow.ir.partition import isolate

    with mlir.context():
        return isolate.hollowed(module, failed)


def _compare_all(
    subject: IsolatedFunction,
    trials: list[Trial],
    options: Options,
    target: Target,
    timeout: float,
    scratch: str,
) -> list[Trial]:
    variants = subject.ops.variants
    wanted = [
        n for n, t in enumerate(trials) if variants[n].runs and t.status == "ok" and not t.detail
    ]
    paths = {number: _operands_file(scratch, number) for number in wanted}
    inputs = sample_inputs(subject.inputs, options, -1 if options.inputs else 0)
    progress.report("trace")
    # If an op crashes or hangs here, those after it are given generated inputs.
    compilers.guarded(_trace, subject, inputs, paths, timeout=timeout * max(len(wanted), 1))
    progress.report("trace", finished=True)
    progress.report("compare", total=len(wanted), unit="ops")
    trials = list(trials)
    for number, path in paths.items():
        given = variants[number], target, path
        found = compilers.guarded(_compare, *given, timeout=timeout, accelerators=target != CPU)
        trials[number] = trials[number].replace(**found)
        progress.report("compare", 1)
    return trials


def _operands_file(scratch: str, number: int) -> str:
    return os.path.join(scratch, f"{number}.npz")


def _trace(subject: IsolatedFunction, inputs: Arrays, paths: dict[int, str]) -> Fields:
    from hloflow.tasks.operations.ops import numerics

    numerics.trace(subject, inputs, paths)
    return {}


def _compare(variant: Variant, target: Target, path: str) -> Fields:
    from hloflow.tasks.operations.ops import numerics

    return numerics.compare(variant, target, path)


def _results(
    variants: Sequence[Variant], trials: Sequence[Trial], out: str, scratch: str
) -> list[OpResult]:
    """Passing variants are grouped by name. Each failure stands alone, with its module in `out`."""
    for name in filter(_OUR_FILE.fullmatch, files.top_level(out)):
        Owned.named(out, _OUR_FILE).remove(name)
    passing: dict[str, list[Trial]] = {}
    results = []
    for number, (variant, trial) in enumerate(zip(variants, trials, strict=True)):
        if trial.status == "ok":
            passing.setdefault(variant.name, []).append(trial)
            continue
        plain = re.sub(r"[^\w.]", "_", variant.name, flags=re.ASCII)[:80]
        stem = files.join(out, f"op{number:03}-{plain}")
        files.write_bytes(f"{stem}.mlir", variant.module.encode())
        if files.stat(operands := _operands_file(scratch, number)):
            files.write_bytes(f"{stem}.npz", files.read_bytes(operands))
        results.append(_result(variant.name, [trial], f"{stem}.mlir"))
    return results + [_result(name, group) for name, group in sorted(passing.items())]


def _result(name: str, group: Sequence[Trial], module: str | None = None) -> OpResult:
    count, status = sum(trial.count for trial in group), group[0].status
    return OpResult(name=name, count=count, status=status, variants=tuple(group), module=module)
