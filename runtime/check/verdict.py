"""From comparisons to a verdict that names the first layer at fault."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hloflow.spec.errors import ValidationError, some
from hloflow.spec.generation import SHORT_CASE, long_steps
from hloflow.spec.report import Agreement, Check, Comparison, Measure, Report
from hloflow.spec.wiring import StagedFunction, parts

if TYPE_CHECKING:
    from hloflow.runtime.runner import LoadedBundle

_CHECKS = {
    "logic": "run alone in f32",
    "shipped": "run alone as it ships",
    "chain": "run end to end",
    "expected": "compared with --expected",
}


@dataclass
class Findings:
    comparisons: list[Comparison] = field(default_factory=list)
    agreement: list[Agreement] = field(default_factory=list)
    weights_compared: int = 0
    differing_weights: list[str] = field(default_factory=list)

    def add(
        self, measure: Measure, check: Check, function: str, case: str, stage: str, value: str
    ) -> None:
        where = {"check": check, "function": function, "case": case, "stage": stage, "value": value}
        self.comparisons.append(Comparison.model_validate(measure.model_dump() | where))

    def add_miswiring(self, function: str, stage: str, problem: str) -> None:
        self.add(
            Measure(error=0, bound=0, metric="exact", problem=problem),
            "wiring",
            function,
            "",
            stage,
            stage,
        )


def verdict(
    loaded: LoadedBundle,
    findings: Findings,
    reference: str,
    *,
    exact_weights: bool = True,
    any_machine: bool = True,
) -> Report:
    """A stored executable that doesn't load, or that fails on its first call, is a failure.

    So is one that was built for other machines, unless the check may run on `any_machine`.
    """
    manifest = loaded.manifest
    failed = [comparison for comparison in findings.comparisons if not comparison.passed]
    # A stage that fails alone is the cause; along the chain, errors are also inherited.
    causes = [c for c in failed if c.check in ("logic", "shipped", "wiring")] or failed
    failing = {(comparison.function, comparison.stage) for comparison in causes}
    differing = findings.differing_weights if exact_weights or failed else []
    stored = {name for name in differing if not manifest.weights[name].buffer}

    layer = weight = None
    stages = ((name, stage) for name, f in manifest.functions.items() for stage in f.stages)
    for function, stage in stages:
        suspects = [(n, a.index) for a in stage.weights.values() for n in a.names if n in stored]
        fails = (function, stage.name) in failing
        # A stacked weight is one checksum, so only the numbers can tell which slice differs.
        weight = next((n for n, index in suspects if fails or index is None or not failing), None)
        if weight or fails:
            layer = stage.name
            break
    unloaded = {**({} if any_machine else loaded.executables.foreign), **loaded.executables.broken}
    culprit = weight or layer or next(iter((*differing, *unloaded)), None)
    weight = weight or next((name for name in differing if name not in stored), None)
    excusable = failed and not any(comparison.problem for comparison in failed)
    atol = _rounded_up(max(c.max_abs for c in findings.comparisons)) if excusable else None
    return Report(
        status="failed" if culprit else "passed",
        target=loaded.target,
        reference=reference,
        executables_run=tuple(sorted(loaded.executables.in_use)),
        executables_passed_over=loaded.executables.foreign | loaded.executables.broken,
        comparisons=tuple(c.replace(target=loaded.target) for c in findings.comparisons),
        agreement=tuple(findings.agreement),
        weights_compared=findings.weights_compared,
        differing_weights=tuple(findings.differing_weights),
        first_failure=culprit,
        layer=layer,
        weight=weight,
        passing_atol=atol,
    )


def _rounded_up(value: float) -> float:
    """To two digits, so that the figure as printed passes."""
    return float(f"{value * 1.05:.1e}")


def first_failed(report: Report) -> Comparison | None:
    failed = (c for c in report.comparisons if not c.passed and c.stage == report.layer)
    return next(failed, None)


def failure(report: Report, functions: Mapping[str, StagedFunction]) -> ValidationError:
    """A failed report as a diagnosis."""
    lines = [f"validation failed at {report.layer or report.first_failure}"]
    if reason := report.executables_passed_over.get(report.first_failure or ""):
        lines.append(f"That stored executable doesn't load or run here: {reason}.")
        lines.append(
            "The portable programs ran instead, and passed; --no-executables checks only those. "
            "`hloflow convert BUNDLE NEW` compiles them again."
        )
    if report.weight:
        others = [name for name in report.differing_weights if name != report.weight]
        also = f" So do {some(others, most=3)}." if others else ""
        lines.append(f"The weight {report.weight} differs from the source's.{also}")
    if found := first_failed(report):
        how = (
            f"in {found.function}"
            if found.check == "wiring"
            else f"{_CHECKS[found.check]} on the {found.case} inputs"
        )
        lines.append(f"{found.value}, {how}, {found.fault}.")
        if len(parts(functions)) > 1:
            lines[0] = f"{found.function}: {lines[0]}"
        main = next(iter(functions))  # What fails on the short text may fail in any function.
        failing = {
            main if c.case == SHORT_CASE else c.function for c in report.comparisons if not c.passed
        }
        if failing <= {step.name for step in long_steps(functions)}:
            lines.append(f"That is in {found.function}, far into the context. Short texts passed.")
        elif all(functions[name].state for name in failing) and any(
            functions[c.function].role == "forward" for c in report.comparisons
        ):
            lines.append(
                f"That is in {found.function}; forward passed, and --forward-only keeps it."
            )
    if report.passing_atol is not None:
        lines.append(
            f"The smallest tolerance that the values would pass: --atol {report.passing_atol:g}"
        )
    if report.reproducer:
        lines.append(f"The report and a stand-alone reproducer are in {report.reproducer}")
    lines.append("docs/validation-failed.md says what to try next.")
    return ValidationError(*lines, **report.model_dump(mode="json"))
