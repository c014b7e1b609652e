"""From every part's findings to the verdict, and the values that a bundle carries. In a child."""

from collections.abc import Iterable

import numpy as np

from hloflow.runtime.check.chain import check_stored
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.verdict import Findings, failure, first_failed, verdict
from hloflow.spec.dtypes import Arrays, under
from hloflow.spec.errors import ValidationError
from hloflow.spec.manifest import Case
from hloflow.spec.packing import part_name
from hloflow.spec.report import Report
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.storage.formats.tensor_files import encode_arrays
from hloflow.storage.fs import files
from hloflow.tasks.base.locate.training import step_of
from hloflow.tasks.base.model import StoredValues
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.plan.wavefront import Part
from hloflow.tasks.steps.validate.bench import Bench
from hloflow.tasks.steps.validate.check import chained, run_alone
from hloflow.tasks.steps.validate.html_report import Subject, render
from hloflow.tasks.steps.validate.long_texts import check_long
from hloflow.tasks.steps.validate.reproducer import write_reproducer


def conclude(bench: Bench) -> Draft:
    """The bundle with its verdict, or else the diagnosis."""
    candidate, loaded, brief = bench.candidate, bench.loaded, bench.brief
    if isinstance(brief.reference, StoredValues):
        return _carried_over(bench, brief.reference.bundle)
    manifest, executables = loaded.manifest, loaded.executables
    findings, checksums = Findings(), dict[str, str]()
    ours = manifest.checksums
    for _, finished in sorted(bench.given.items()):  # Each stage alone comes before the chain.
        findings.comparisons += finished.comparisons
        findings.agreement += finished.agreement
        checksums |= finished.checksums
        ours |= finished.decoded
        executables.in_use |= finished.executables[0]
        executables.foreign |= finished.executables[1]
        executables.broken |= finished.executables[2]
    executables.in_use -= executables.broken.keys()
    check_long(bench, findings)
    compared = [name for name in ours if name in checksums]
    findings.weights_compared = len(compared)
    differing = (name for name in compared if ours[name] != checksums[name])
    stored = (name if name in manifest.weights else part_name(name) for name in differing)
    findings.differing_weights = list(dict.fromkeys(stored))

    # A tolerance of the user's own says that a source may differ a little; a conversion never may.
    exact_weights = candidate.is_draft or not brief.rule.overridden
    strictness = {"exact_weights": exact_weights, "any_machine": not candidate.target}
    report = verdict(loaded, findings, brief.reference.description, **strictness)
    if report.status == "failed":
        unloaded = report.first_failure in report.executables_passed_over
        raise failure(report if unloaded else _with_reproducer(bench, report), manifest.functions)
    doubts = bench.given[Part("doubts", brief.spans[-1].leg)]
    if doubts.damage:
        raise ValidationError(doubts.damage[0], **doubts.damage[1])
    fault = doubts.padding_fault
    if fault and not candidate.is_draft:
        raise ValidationError(
            f"the bundle pads short inputs, and {fault}",
            "Give it only inputs of its full length, or convert the source again.",
            first_failure="padding",
        )
    draft = _with_samples(bench).judged(report)
    if not fault:
        return draft
    return draft.changed(
        functions={name: f.replace(lengths=()) for name, f in manifest.functions.items()},
        notes=(*manifest.notes, f"Inputs must have the full length, since {fault}."),
    )


def _with_reproducer(bench: Bench, report: Report) -> Report:
    """The span at fault is run again, for what its stages were fed."""
    loaded, (name, _), failed = bench.loaded, bench.brief.main, first_failed(report)
    name = failed.function if failed and failed.function in bench.brief.spans[0].steps else name
    names = [stage.name for stage in loaded.manifest.functions[name].stages]
    number = names.index(report.layer) if report.layer in names else 0
    held = (span.steps.get(name, span.stages) for span in bench.brief.spans)
    index = next(index for index, stages in enumerate(held) if number in stages)
    with progress.listening(lambda _: None):
        checker = run_alone(bench, index, Findings())[0]
    report = write_reproducer(bench, report, checker)
    if report.reproducer:
        source, options = bench.errand.source, bench.brief.options
        subject = Subject(source, options.checkpoint, step_of(source, options, report.reproducer))
        page = render(subject, loaded.manifest, report, {})
        files.write_bytes(files.join(report.reproducer, "report.html"), page)
    return report


def _with_samples(bench: Bench) -> Draft:
    candidate, (_, function), samples = bench.candidate, bench.brief.main, Arrays()
    for index in range(len(bench.brief.spans)):
        samples |= bench.unpack(Part("chain", index), "samples")
    contents, stored, tokens = {}, [], {s.name for s in function.inputs if s.dtype == TOKEN}
    for index, case in enumerate(chained(bench) if candidate.is_draft else []):
        sample = under(case.name, samples)
        paths = {part: f"reference/case{index}-{part}.npz" for part in ("inputs", "values")}
        given = {name: array for name, array in case.inputs.items() if name not in tokens}
        useless = _only_nan(function, ReferenceValues.from_arrays(sample))
        if candidate.may_store(case.name, given) and not useless:
            contents[paths["inputs"]] = encode_arrays(given, ".npz")
            contents[paths["values"]] = encode_arrays(sample, ".npz")
            stored.append(Case(name=case.name, function=case.function, **paths))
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


def _carried_over(bench: Bench, source: Bundle) -> Draft:
    """For a bundle made from another with the same weights, whose reference values still hold."""
    candidate, loaded = bench.candidate, bench.loaded
    bundle, cases = candidate.bundle, source.manifest.validation.cases
    progress.report("validate", total=len(cases), unit="sets of inputs")
    findings = Findings(weights_compared=len(source.weights))
    findings.differing_weights += [
        name
        for name, weight in source.manifest.weights.items()
        if bundle.manifest.weights[name].checksum != weight.checksum
    ]
    report = check_stored(
        loaded, source, bench.brief.rule, findings, lambda: progress.report("validate", 1)
    )
    if report.status == "failed":
        raise failure(report, bundle.manifest.functions)
    takes = {
        n: [s for s in f.inputs if s.dtype != TOKEN] for n, f in source.manifest.functions.items()
    }
    cases = tuple(case for case in cases if candidate.may_store(case.name, takes[case.function]))
    contents = {path: source.read(path) for case in cases for path in (case.inputs, case.values)}
    return _with_cases(bundle, cases, contents, carried_over=True).judged(report)
