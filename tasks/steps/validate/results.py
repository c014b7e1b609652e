"""What each kind of task gives. A result is also kept as a receipt, so that no rerun repeats it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict

from hloflow.spec.report import Agreement, Comparison
from hloflow.spec.signature import Record
from hloflow.spec.wiring import Allowance
from hloflow.tasks.base.model import SourceLayer
from hloflow.tasks.steps.validate.array_file import ArrayFile

Refusal = tuple[str, dict[str, Any]]
"""The message and the details of a validation error."""


class TaskResult(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    cpu_seconds: float = 0
    resumed: bool = False

    def array_files(self) -> Iterator[ArrayFile]:
        for _, value in self:
            held = value.values() if isinstance(value, dict) else [value]
            yield from (each for each in held if isinstance(each, ArrayFile))


class ChosenInputs(TaskResult):
    routes: list[list[dict[str, Any]]]
    """For each route, its cases without their arrays."""
    inputs: ArrayFile
    expected: ArrayFile


class Answers(TaskResult):
    """What the source gave for some spans of a route. Each file has a group for each case."""

    truth: dict[int, ArrayFile]
    native: dict[int, ArrayFile]
    """By span: computed in f32, and at the shipped precision."""
    carried: ArrayFile
    """What the next task needs to go on."""
    ended: bool
    """Whether the source has run to its end already."""
    answered: tuple[tuple[str, str], ...]
    """Each precision and case that it can run."""
    checksums: dict[str, str]
    layers: dict[str, SourceLayer]


class SourceFindings(TaskResult):
    """What only the whole model's outputs can tell."""

    refusal: Refusal | None = None
    damage: Refusal | None = None
    """What rounding did, which is reported only if the bundle matches its source."""
    padding_fault: str | None = None
    allowed: dict[str, Allowance | None] = {}  # noqa: RUF012  (pydantic copies it)
    """What a call may do along each dimension of a function's largest size."""
    long_texts: ArrayFile = ArrayFile()


class BundleFindings(TaskResult):
    comparisons: tuple[Comparison, ...]
    executables_run: set[str]
    executables_foreign: dict[str, str]
    executables_broken: dict[str, str]


class StageFindings(BundleFindings):
    ours: ArrayFile
    """By trial, our values that later spans take and that the source doesn't report."""
    unlucky: ArrayFile
    """By case, the worst that the source's noise could make of an output of a few numbers."""
    decoded: dict[str, str]
    """For the `values` of each packed weight, the checksum of what our parts decode to in f32."""


class ChainFindings(BundleFindings):
    agreement: tuple[Agreement, ...]
    carried: ArrayFile
    samples: ArrayFile
    """By case: the values that the next span takes, and those for the bundle to keep."""
