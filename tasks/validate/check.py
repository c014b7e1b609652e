"""All the checks of one bundle against fresh answers. This runs in a child process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from hloflow.runtime.check.chain import check_chain, check_stored
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.verdict import Findings, verdict
from hloflow.runtime.effects import stand_in
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec.errors import ValidationError
from hloflow.spec.generation import DECODE, FORWARD, generates
from hloflow.spec.manifest import Case, Manifest
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.storage.formats.tensor_files import encode_arrays
from hloflow.tasks.dest.draft import Draft
from hloflow.tasks.model import StoredValues
from hloflow.tasks.process import progress
from hloflow.tasks.validate.answers import Answers
from hloflow.tasks.validate.candidate import Candidate
from hloflow.tasks.validate.reproducer import write_reproducer
from hloflow.tasks.validate.stagewise import StageChecker


def _advance() -> None:
    progress.report("validate", 1)


def _announce(manifest: Manifest, alone: Iterable[str], chained: Sequence[str]) -> None:
    """By the functions that are checked stage by stage, and end to end."""
    decoded = [DECODE] * chained.count(FORWARD) if generates(manifest.functions) else []
    stages = sum(len(manifest.functions[name].stages) for name in (*alone, *chained, *decoded))
    progress.report("validate", total=stages, unit="stage runs")


def _load(candidate: Candidate) -> LoadedBundle:
    return LoadedBundle(
        candidate.bundle,
        target=candidate.target or "cpu",
        executables=candidate.executables,
        resident=False,
        host=stand_in,
    )


def check_afresh(candidate: Candidate, answers: Answers) -> Draft:
    bundle, rule, loaded = candidate.bundle, candidate.rule, _load(candidate)
    manifest, cases = bundle.manifest, answers.load()
    compared = [name for name in manifest.weights if name in answers.checksums]
    differing = [n for n in compared if manifest.weights[n].checksum != answers.checksums[n]]
    findings = Findings(weights_compared=len(compared), differing_weights=differing)
    chained = [(case, values) for case, values in cases if values.native or not rule.precision]
    alone = dict.fromkeys(case.function for case, _ in cases)
    _announce(manifest, alone, [case.function for case, _ in chained])

    checker = StageChecker(loaded, rule, findings)
    for name in alone:
        checker.check(name, [pair for pair in cases if pair[0].function == name], _advance)
    for case, values in chained:
        function = manifest.functions[case.function]
        wanted = {spec.name for spec in function.outputs if spec.dtype != TOKEN}
        if lacking := sorted(wanted - values.truth.keys() - values.native.keys()):
            raise ValidationError(
                f"the source doesn't give the bundle's output {lacking[0]}",
                "It is another model, or was exported otherwise.",
                status="failed",
                first_failure=lacking[0],
            )
        rows = values.reduced(function.inputs, case.inputs)
        check_chain(loaded, case.function, case.name, case.inputs, rows, rule, findings, _advance)

    # A tolerance of the user's own says that a source may differ a little; a conversion never may.
    exact_weights = candidate.is_draft or not rule.overridden
    strictness = {"exact_weights": exact_weights, "any_machine": not candidate.target}
    report = verdict(loaded, findings, answers.description, **strictness)
    if report.status == "failed" and report.first_failure in report.executables_passed_over:
        return Draft(bundle, report=report)
    if report.status == "failed":
        return Draft(bundle, report=write_reproducer(candidate, loaded, report, checker, cases))
    if answers.padding_fault and not candidate.is_draft:
        raise ValidationError(
            f"the bundle pads short inputs, and {answers.padding_fault}",
            "Give it only inputs of its full length, or convert the source again.",
            status="failed",
            first_failure="padding",
        )
    contents, stored = {}, []
    for index, (case, values) in enumerate(chained if candidate.is_draft else []):
        function = manifest.functions[case.function]
        sample = values.reduced(function.inputs, case.inputs, {s.name for s in function.outputs})
        paths = {part: f"reference/case{index}-{part}.npz" for part in ("inputs", "values")}
        given = {s.name: case.inputs[s.name] for s in function.inputs if s.dtype != TOKEN}
        if not candidate.may_store(case.name, given) or _only_nan(function, sample):
            continue
        contents[paths["inputs"]] = encode_arrays(given, ".npz")
        contents[paths["values"]] = encode_arrays(sample.to_arrays(), ".npz")
        stored.append(Case(name=case.name, function=case.function, **paths))
    draft = _with_cases(bundle, stored, contents).judged(report)
    if not answers.padding_fault:
        return draft
    return draft.changed(
        functions={name: f.replace(lengths=()) for name, f in manifest.functions.items()},
        notes=(
            *manifest.notes,
            f"Inputs must have the full length, since {answers.padding_fault}.",
        ),
    )


def _with_cases(
    bundle: Bundle, cases: Iterable[Case], contents: dict[str, bytes], carried_over: bool = False
) -> Draft:
    files = bundle.manifest.files | write_recorded(bundle.root, contents)
    validation = bundle.manifest.validation.replace(cases=tuple(cases), carried_over=carried_over)
    return Draft(bundle).changed(files=files, validation=validation)


def _only_nan(function: StagedFunction, values: ReferenceValues) -> bool:
    """Such a case would pass whatever the bundle computed."""
    outputs = ((values.truth or values.native).get(spec.name) for spec in function.outputs)
    known = [array for array in outputs if array is not None and array.size]
    return bool(known) and not values.expected and all(np.isnan(a).all() for a in known)


def check_carried_over(candidate: Candidate, stored: StoredValues) -> Draft:
    """For a bundle made from another with the same weights, whose reference values still hold."""
    bundle, source = candidate.bundle, stored.bundle
    cases = source.manifest.validation.cases
    _announce(bundle.manifest, (), [case.function for case in cases])
    findings = Findings(weights_compared=len(source.weights))
    findings.differing_weights += [
        name
        for name, weight in source.manifest.weights.items()
        if bundle.manifest.weights[name].checksum != weight.checksum
    ]
    report = check_stored(_load(candidate), source, candidate.rule, findings, _advance)
    takes = {
        n: [s for s in f.inputs if s.dtype != TOKEN] for n, f in source.manifest.functions.items()
    }
    cases = tuple(case for case in cases if candidate.may_store(case.name, takes[case.function]))
    contents = {path: source.read(path) for case in cases for path in (case.inputs, case.values)}
    return _with_cases(bundle, cases, contents, carried_over=True).judged(report)
