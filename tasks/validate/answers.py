"""Asking the source framework for the truth. This runs in a child process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.tolerance import Rule
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.spec.sizes import GIB
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.formats.tensor_files import read_arrays, write_arrays
from hloflow.storage.fs import files
from hloflow.tasks.model import Query, Reference
from hloflow.tasks.validate.cases import USER, InputCase, make_cases
from hloflow.tasks.validate.short_inputs import padding_fault

_THOROUGH_BYTES = GIB


@dataclass(frozen=True)
class Answers:
    """The arrays wait in files, so that they don't pass through the scheduler."""

    description: str
    checksums: dict[str, str]
    cases: tuple[tuple[str, str, str], ...]
    """The function, name and file stem of each case."""
    padding_fault: str | None = None

    def load(self) -> list[tuple[InputCase, ReferenceValues]]:
        return [
            (
                InputCase(function, name, read_arrays(f"{stem}-inputs.npz")),
                ReferenceValues.from_arrays(read_arrays(f"{stem}-values.npz")),
            )
            for function, name, stem in self.cases
        ]


def ask(
    reference: Reference,
    functions: Mapping[str, StagedFunction],
    rule: Rule,
    weight_bytes: int,
    options: Options,
    folder: str,
) -> Answers:
    oracle = reference.start()
    cases, half = make_cases(functions, options, oracle.examples()), rule.precision is not None

    def query(case: InputCase, wide: bool) -> Query:
        stages = functions[case.function].stages
        probes = frozenset(spec.name for stage in stages for spec in stage.outputs)
        outputs = {spec.name for spec in functions[case.function].outputs}
        return Query(case.function, case.inputs, wide, probes - outputs)

    # Each case as it ships costs four more passes over the weights, on top of two for its logic.
    firsts = {case.function: case for case in reversed(cases)}
    thorough = weight_bytes <= _THOROUGH_BYTES
    as_shipped = [
        c for c in cases if half and (thorough or c.name == USER or c is firsts[c.function])
    ]
    answers = oracle.answer(
        [*(query(c, half) for c in cases), *(query(c, False) for c in as_shipped)]
    )
    natives = dict(zip(map(id, as_shipped), answers[len(cases) :], strict=True))
    truths = list(zip(cases, answers, strict=False))
    if rule.precision == "float16":  # A set of inputs that may overflow is worth those passes.
        risky = [c for c, truth in truths if id(c) not in natives and _past_f16(truth)]
        more = oracle.answer([query(c, False) for c in risky]) if risky else []
        natives.update(zip(map(id, risky), more, strict=True))
    values = [
        ReferenceValues(truth, natives.get(id(case), {}), case.expected) for case, truth in truths
    ]
    _refuse_only_nan(functions, cases, values, rule)
    stored = []
    if options.inputs:
        make_private(folder)
    for index, (case, value) in enumerate(zip(cases, values, strict=True)):
        stem = files.join(folder, f"case{index}")
        write_arrays(f"{stem}-inputs.npz", case.inputs)
        write_arrays(f"{stem}-values.npz", value.to_arrays())
        stored.append((case.function, case.name, stem))
    fault = padding_fault(oracle, functions, truths, half, thorough)
    return Answers(reference.description, oracle.checksums(), tuple(stored), fault)


def make_private(folder: str) -> None:
    """Make a local folder that only this user can read, for weights or a user's inputs."""
    if not files.is_remote(folder):
        with files.explained("write", folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)


def _past_f16(values: Arrays) -> bool:
    most = float(np.finfo(np.float16).max)
    return any(a.size and max(a.max(), -a.min()) > most for a in values.values() if a.dtype == "f4")


def _refuse_only_nan(
    functions: Mapping[str, StagedFunction],
    cases: list[InputCase],
    values: list[ReferenceValues],
    rule: Rule,
) -> None:
    """An overflow of the shipped type alone is left to a `finite` rule, which names the layer."""
    for name, function in functions.items():
        own = [(c, v) for c, v in zip(cases, values, strict=True) if c.function == name]
        if any(case.name == "empty" for case, _ in own):
            continue
        foretold = {output for case, _ in own for output in case.expected}
        for spec in (spec for spec in function.outputs if spec.name not in foretold):
            arrays = [((not rule.finite and v.native) or v.truth).get(spec.name) for _, v in own]
            known = [a for a in arrays if a is not None and a.size]
            inexact = known and dtypes.named(known[0].dtype.name).inexact
            if inexact and not any(np.isfinite(array).any() for array in known):
                raise ValidationError(
                    f"every set of inputs makes {spec.name} all NaN or infinite in the source "
                    "itself, which proves nothing",
                    "Pass inputs that it is meant for with --inputs FILE, and check the weights. "
                    "If that result is meant, give it with --expected.",
                    status="failed",
                    first_failure=spec.name,
                )
