"""Asking the source framework for the truth. This runs in a child process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hloflow.runtime.reference_values import ReferenceValues
from hloflow.spec import dtypes
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.spec.sizes import GIB
from hloflow.spec.wiring import StagedFunction
from hloflow.storage import files
from hloflow.storage.tensor_files import read_arrays, write_arrays
from hloflow.tasks.read.model import Query, Reference
from hloflow.tasks.validate.cases import USER, Case, make_cases

_THOROUGH_BYTES = GIB


@dataclass(frozen=True)
class Answers:
    """The arrays wait in files, so that they don't pass through the scheduler."""

    description: str
    checksums: dict[str, str]
    cases: tuple[tuple[str, str, str], ...]
    """The function, name and file stem of each case."""

    def load(self) -> list[tuple[Case, ReferenceValues]]:
        return [
            (
                Case(function, name, read_arrays(f"{stem}-inputs.npz")),
                ReferenceValues.from_arrays(read_arrays(f"{stem}-values.npz")),
            )
            for function, name, stem in self.cases
        ]


def ask(
    reference: Reference,
    functions: Mapping[str, StagedFunction],
    half: bool,
    weight_bytes: int,
    options: Options,
    folder: str,
) -> Answers:
    cases = make_cases(functions, options, reference.examples())

    def query(case: Case, wide: bool) -> Query:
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
    answers = reference.answer(
        [*(query(c, half) for c in cases), *(query(c, False) for c in as_shipped)]
    )
    natives = dict(zip(map(id, as_shipped), answers[len(cases) :], strict=True))
    values = [
        ReferenceValues(truth, natives.get(id(case), {}), case.expected)
        for case, truth in zip(cases, answers, strict=False)
    ]
    _refuse_only_nan(functions, cases, values)
    stored = []
    for index, (case, value) in enumerate(zip(cases, values, strict=True)):
        stem = files.join(folder, f"case{index}")
        write_arrays(f"{stem}-inputs.npz", case.inputs)
        write_arrays(f"{stem}-values.npz", value.to_arrays())
        stored.append((case.function, case.name, stem))
    return Answers(reference.description, reference.checksums(), tuple(stored))


def _refuse_only_nan(
    functions: Mapping[str, StagedFunction], cases: list[Case], values: list[ReferenceValues]
) -> None:
    for name, function in functions.items():
        own = [(c, v) for c, v in zip(cases, values, strict=True) if c.function == name]
        if any(case.name in (USER, "empty") for case, _ in own):
            continue
        for spec in function.outputs:
            arrays = [(v.native or v.truth).get(spec.name) for _, v in own]
            known = [a for a in arrays if a is not None and a.size]
            inexact = known and dtypes.named(known[0].dtype.name).inexact
            if inexact and not any(np.isfinite(array).any() for array in known):
                raise ValidationError(
                    f"the generated inputs make {spec.name} all NaN or infinite in the source "
                    "itself, which proves nothing",
                    "Pass inputs that it is meant for with --inputs FILE, and check the weights.",
                    status="failed",
                    first_failure=spec.name,
                )
