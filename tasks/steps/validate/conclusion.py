"""The task that turns every other's findings into the verdict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hloflow.runtime.check.chain import check_stored
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.verdict import Findings, failure, verdict
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import ValidationError
from hloflow.spec.manifest import LONG_TEXT, Case
from hloflow.spec.packing import part_name
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.storage.formats.tensor_files import encode_arrays
from hloflow.tasks.base.model import StoredValues
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.plan.coverage import WHOLE, Scope
from hloflow.tasks.steps.plan.graph import SOURCE
from hloflow.tasks.steps.validate.dimensions import with_dimensions
from hloflow.tasks.steps.validate.long_texts import check_long, stored_sample
from hloflow.tasks.steps.validate.reproducer import with_reproducer
from hloflow.tasks.steps.validate.results import (
    Answers,
    BundleFindings,
    ChainFindings,
    SourceFindings,
    StageFindings,
)
from hloflow.tasks.steps.validate.roles import Likeness
from hloflow.tasks.steps.validate.running import RunningTask

_CASES_A_PART = 1000
"""Each part has its own range of numbers for its cases' files."""


def conclude(task: RunningTask) -> Draft | Scope:
    """The bundle with its verdict, or else a wider scope. A failure raises its diagnosis."""
    if isinstance(task.plan.reference, StoredValues):
        return _carried_over(task, task.plan.reference.bundle)
    candidate, scope, source = (
        task.candidate,
        task.coverage.scope,
        task.result(SOURCE, SourceFindings),
    )
    if source.refusal:
        raise ValidationError(source.refusal[0], **source.refusal[1])
    manifest, alike = candidate.bundle.manifest, task.coverage.routes[-1].left_out
    layers = {n: each for own in task.results(Answers).values() for n, each in own.layers.items()}
    likeness = Likeness(manifest, alike, layers)
    if likeness.unconfirmed:
        return scope.replace(thorough=True) if scope.kinds else scope.replace(kinds=likeness.kinds)
    findings = _gathered(task)
    for layer, taken, wanted in likeness.misbound:
        findings.add_miswiring(
            task.route.main_name, layer, f"takes {taken} where the source has {wanted}"
        )

    # A tolerance of the user's own says that a source may differ a little; a conversion never may.
    exact_weights = candidate.is_draft or not task.plan.rule.overridden
    strictness = {"exact_weights": exact_weights, "any_machine": not candidate.target}
    report = verdict(task.opened.loaded, findings, task.reference.description, **strictness)
    if report.status == "failed":
        if _may_be_noise(task, findings):
            return scope.replace(thorough=True)
        unloaded = report.first_failure in report.executables_passed_over
        raise failure(report if unloaded else with_reproducer(task, report), manifest.functions)
    if source.damage:
        raise ValidationError(source.damage[0], **source.damage[1])
    if (fault := source.padding_fault) and not candidate.is_draft:
        raise ValidationError(
            f"the bundle pads short inputs, and {fault}",
            "Give it only inputs of its full length, or convert the source again.",
            first_failure="padding",
        )
    costs = {
        str(name): {"cpu_seconds": round(each.cpu_seconds, 3), "resumed": each.resumed}
        for name, each in task.given.items()
    }
    draft = replace(_with_samples(task).judged(report), costs=costs)
    draft = with_dimensions(draft, source.allowed, candidate.is_draft)
    if not fault:
        return draft
    manifest = draft.bundle.manifest
    return draft.changed(
        functions={name: f.replace(lengths=()) for name, f in manifest.functions.items()},
        notes=(*manifest.notes, f"Inputs must have the full length, since {fault}."),
    )


def _gathered(task: RunningTask) -> Findings:
    manifest, executables = task.candidate.bundle.manifest, task.opened.loaded.executables
    findings, found = Findings(), task.results(BundleFindings)
    # Each stage alone comes before the chain, and the deepest checks come first.
    for name in sorted(found, key=lambda each: (each.kind == "chain", -each.route, each.span)):
        findings.comparisons += found[name].comparisons
        executables.in_use |= found[name].executables_run
        executables.foreign |= found[name].executables_foreign
        executables.broken |= found[name].executables_broken
    executables.in_use -= executables.broken.keys()
    findings.agreement += [
        a for each in task.results(ChainFindings).values() for a in each.agreement
    ]
    check_long(task, findings)
    theirs = {n: c for each in task.results(Answers).values() for n, c in each.checksums.items()}
    ours = manifest.checksums
    ours |= {n: c for each in task.results(StageFindings).values() for n, c in each.decoded.items()}
    compared = [name for name in ours if name in theirs]
    differing = (name for name in compared if ours[name] != theirs[name])
    stored = (name if name in manifest.weights else part_name(name) for name in differing)
    findings.weights_compared, findings.differing_weights = (
        len(set(compared) - task.coverage.earlier),
        list(dict.fromkeys(stored)),
    )
    return findings


def _may_be_noise(task: RunningTask, findings: Findings) -> bool:
    """A few tokens, or a model that lacks layers, may round worse than the real thing does."""
    failed = [each for each in findings.comparisons if not each.passed]
    found = task.results(BundleFindings).items()
    certain = any(
        c.problem for name, each in found if name.route == WHOLE for c in each.comparisons
    )
    only_rounding = bool(failed) and all(each.check in ("shipped", "chain") for each in failed)
    return (
        task.coverage.deep != WHOLE
        and only_rounding
        and not (certain or findings.differing_weights)
    )


def _with_samples(task: RunningTask) -> Draft:
    candidate, contents, stored = task.candidate, dict[str, bytes](), list[Case]()
    first = _CASES_A_PART * task.plan.part
    for number, route in enumerate(task.coverage.routes if candidate.is_draft else ()):
        if number != WHOLE and route.main.size_of and route.main.role == "plain":
            continue  # The whole route's values run every program of a smaller size.
        chains = (
            each for name, each in task.results(ChainFindings).items() if name.route == number
        )
        samples = [each.samples.open() for each in chains]
        tokens = {spec.name for spec in route.main.inputs if spec.dtype == TOKEN}
        for case in (case for case in task.cases(number) if case.shipped):
            sample: Arrays = {n: array for own in samples for n, array in own[case.name].items()}
            given = {name: array for name, array in case.inputs.items() if name not in tokens}
            useless = _only_nan(route.main, ReferenceValues.from_arrays(sample))
            if candidate.may_store(case.name, given) and not useless:
                inputs, values = (
                    f"reference/case{first + len(stored)}-{p}.npz" for p in ("inputs", "values")
                )
                contents |= {
                    inputs: encode_arrays(given, ".npz"),
                    values: encode_arrays(sample, ".npz"),
                }
                stored.append(
                    Case(
                        name=case.name,
                        function=case.function,
                        inputs=inputs,
                        values=values,
                        left_out=dict(route.left_out),
                    )
                )
    contents |= stored_sample(task) if candidate.is_draft and not task.plan.part else {}
    return _with_cases(candidate.bundle, stored, contents)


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


def _carried_over(task: RunningTask, source: Bundle) -> Draft:
    """For a bundle made from another with the same weights, whose reference values still hold."""
    candidate, loaded = task.candidate, task.opened.loaded
    bundle, cases = candidate.bundle, source.manifest.validation.cases
    progress.report("validate", total=len(cases), unit="sets of inputs")
    findings = Findings(weights_compared=len(source.weights))
    findings.differing_weights += [
        name
        for name, weight in source.manifest.weights.items()
        if bundle.manifest.weights[name].checksum != weight.checksum
    ]
    report = check_stored(
        loaded, source, task.plan.rule, findings, lambda: progress.report("validate", 1)
    )
    if report.status == "failed":
        raise failure(report, bundle.manifest.functions)
    takes = {
        n: [s for s in f.inputs if s.dtype != TOKEN] for n, f in source.manifest.functions.items()
    }
    cases = tuple(case for case in cases if candidate.may_store(case.name, takes[case.function]))
    contents = {path: source.read(path) for case in cases for path in (case.inputs, case.values)}
    contents |= {path: source.read(path) for path in {LONG_TEXT} & source.manifest.files.keys()}
    return _with_cases(bundle, cases, contents, carried_over=True).judged(report)
