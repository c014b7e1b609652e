"""The bundle's parts of a proof: one span's checks against the reference. This runs in a child."""

from hloflow.runtime import arguments
from hloflow.runtime.check.chain import check_chain
from hloflow.runtime.check.late import check_late
from hloflow.runtime.check.reference_values import UNLUCKY, ReferenceValues
from hloflow.runtime.check.stretch import Stretch
from hloflow.runtime.check.verdict import Findings
from hloflow.spec.dtypes import Arrays, nested, under
from hloflow.spec.errors import ValidationError
from hloflow.spec.packing import part_name
from hloflow.spec.signature import TOKEN
from hloflow.storage.bundle.weights import ModelWeights
from hloflow.storage.tensors.packed import packed_among
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.plan.wavefront import Part
from hloflow.tasks.steps.validate.bench import Bench
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.errand import Finished
from hloflow.tasks.steps.validate.feed import Feed
from hloflow.tasks.steps.validate.late_cases import END
from hloflow.tasks.steps.validate.stagewise import StageChecker


def chained(bench: Bench) -> list[InputCase]:
    """The cases that are run end to end: those that the source ran as the bundle ships."""
    every = not bench.brief.rule.precision
    cases = [case for case in bench.cases if every or f"native/{case.name}" in bench.answered]
    return cases + [case for case in bench.late if case.name.startswith(END)]


def _finished(bench: Bench, part: Part, findings: Findings, **parcels: Arrays) -> Finished:
    executables = bench.loaded.executables
    return Finished(
        parcels={name: bench.pack(part, name, own) for name, own in parcels.items() if own},
        comparisons=tuple(findings.comparisons),
        agreement=tuple(findings.agreement),
        executables=(executables.in_use, executables.foreign, executables.broken),
    )


def fetch(bench: Bench, part: Part) -> Finished:
    """Read a span's weights back while its inputs are still on their way, if that is all to do."""
    loaded, stages = bench.loaded, bench.brief.main[1].stages
    for number in bench.brief.spans[part.span].stages if len(bench.errand.visit.parts) == 1 else ():
        loaded.executable(stages[number].program)
        for operand in stages[number].weights.values():
            loaded.bundle.weights.read(operand)
    return Finished()


def run_alone(bench: Bench, index: int, findings: Findings) -> tuple[StageChecker, Arrays]:
    """With the checker, what later parts need: our own values, and the unluckiest outputs."""
    (name, function), span, found = bench.brief.main, bench.brief.spans[index], bench.values(index)
    feeds, ours = {}, Arrays()
    for case in bench.cases:
        inputs = arguments.bind(function.inputs, case.inputs)
        keys = f"truth/{case.name}", f"native/{case.name}"
        truth, native = (Feed(inputs, under(key, found), {}, key in bench.answered) for key in keys)
        feeds[case.name] = truth, native
    for maker in span.makers:
        ours |= bench.unpack(Part("alone", maker), "ours")
    checker = StageChecker(bench.loaded, bench.wide, bench.brief.rule, findings)
    late = [(case, under(f"truth/{case.name}", found)) for case in bench.late]
    ours = checker.check(name, span, feeds, late, ours)
    for key, (_, native) in feeds.items():
        unlucky = {n: array for n, array in native.reference.items() if n.endswith(UNLUCKY)}
        ours |= nested(f"unlucky/{key}", unlucky)
    return checker, ours


def check_alone(bench: Bench, part: Part) -> Finished:
    ours = run_alone(bench, part.span, findings := Findings())[1]
    loaded, own = bench.loaded, set(bench.brief.spans[part.span].weights)
    weights = ModelWeights(loaded.bundle)
    packed = packed_among({n: weights[n] for n in loaded.manifest.packed if part_name(n) in own})
    decoded = {part_name(n): tensor.as_type("float32").checksum() for n, tensor in packed.items()}
    return _finished(bench, part, findings, ours=ours).replace(decoded=decoded)


def check_end_to_end(bench: Bench, part: Part) -> Finished:
    """It also leaves a sample of the span's reference values, for the bundle to carry."""
    loaded, (name, function) = bench.loaded, bench.brief.main
    span, found, findings = bench.brief.spans[part.span], bench.values(part.span), Findings()
    before = bench.unpack(Part("chain", part.span - 1), "carried")
    alone = bench.unpack(Part("alone", part.span), "ours")
    made = {value for number in span.stages for value in function.stages[number].makes}
    results = zip(function.outputs, function.results, strict=True)
    outputs = {spec.name for spec, value in results if value in made and spec.dtype != TOKEN}
    stages = {name: span.stages, **span.steps} if len(bench.brief.spans) > 1 else {}
    carried, samples = Arrays(), Arrays()
    progress.report("validate", doing=f"end to end at {span.name}")
    for case in chained(bench):
        truth, native = (under(f"{group}/{case.name}", found) for group in ("truth", "native"))
        if lacking := sorted(outputs - truth.keys() - native.keys()):
            raise ValidationError(
                f"the source doesn't give the bundle's output {lacking[0]}",
                "It is another model, or was exported otherwise.",
                first_failure=lacking[0],
            )
        stretch, rule = Stretch(stages, under(case.name, before)), bench.brief.rule
        if case.function == name:
            expected = {output: case.expected[output] for output in outputs & case.expected.keys()}
            values = ReferenceValues(truth, native | under(f"unlucky/{case.name}", alone), expected)
            rows = values.reduced(function.inputs, case.inputs)
            check_chain(loaded, name, case.name, case.inputs, rows, rule, findings, stretch)
            sample = values.reduced(function.inputs, case.inputs, function.values)
        else:
            kept = {spec.name for spec in bench.brief.functions[case.function].outputs}
            sample = ReferenceValues(*({n: g[n] for n in g if n in kept} for g in (truth, native)))
            check_late(loaded, case.name, case.inputs, sample, rule, findings, stretch)
        carried |= nested(case.name, stretch.after)
        samples |= nested(case.name, sample.to_arrays() if bench.candidate.is_draft else {})
    progress.report("validate", len(span.stages))
    return _finished(bench, part, findings, carried=carried, samples=samples)
