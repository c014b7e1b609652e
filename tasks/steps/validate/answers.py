"""The reference's parts of a proof: asking the source framework. This runs in a child process."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays, nested, under
from hloflow.spec.errors import HloflowError, ValidationError
from hloflow.spec.generation import SEEDS, generates, long_steps
from hloflow.spec.options import ZEROS
from hloflow.spec.packing import part_name
from hloflow.tasks.base.model import Query, Reference
from hloflow.tasks.steps.plan.wavefront import Part
from hloflow.tasks.steps.validate.bench import CASES, Bench
from hloflow.tasks.steps.validate.cases import USER, make_cases
from hloflow.tasks.steps.validate.errand import Brief, Finished
from hloflow.tasks.steps.validate.late_cases import END, late_cases
from hloflow.tasks.steps.validate.long_texts import long_answers
from hloflow.tasks.steps.validate.short_inputs import padding_fault, refused, short_samples


def _covered(brief: Brief, leg: int) -> list[int]:
    return [index for index, span in enumerate(brief.spans) if span.leg == leg]


def weigh(bench: Bench, part: Part) -> Finished:
    """The checksums of a leg's weights. Taking them also brings the weights to this worker."""
    brief, parcels = bench.brief, {}
    if part == CASES:
        functions = brief.functions if generates(brief.functions) else dict([brief.main])
        cases = make_cases(functions, brief.options, bench.oracle.examples())
        if long_steps(functions):
            cases += late_cases(functions, bench.oracle.windows(), brief.options.seed)
        parcels["cases"] = bench.pack_cases(cases)
    names = {name for index in _covered(brief, part.span) for name in brief.spans[index].weights}
    last = part.span == brief.spans[-1].leg
    assert isinstance(brief.reference, Reference)
    quantised = {n: pair for n, pair in brief.reference.quantised.items() if part_name(n) in names}
    checksums = bench.oracle.checksums(
        None if last and not part.span else {*names, *quantised}, last
    )
    for name, (values, original) in quantised.items():
        checksums[part_name(name)] = values.checksum()
        if name not in checksums:  # No file holds one that an adapter has changed.
            checksums[name] = original.checksum()
    return Finished(parcels=parcels, checksums=checksums)


def _queries(bench: Bench, part: Part) -> dict[str, Query]:
    brief, (name, function) = bench.brief, bench.brief.main
    probes = frozenset(n for stage in function.stages for n in stage.makes) - set(function.values)
    precision, queries = brief.rule.precision, {}
    if part.kind == "truth":
        for case in (*bench.cases, *bench.late):
            queries[f"truth/{case.name}"] = Query(name, case.inputs, bool(precision), probes)
    if precision and (part.kind == "native" or not brief.staggered):
        # Each case as it ships costs four more passes over the weights, on top of two for its
        # logic. In f16 any of them may overflow, which is worth those passes.
        every = brief.thorough or precision == "float16"
        chosen = [c for c in bench.cases if every or c.name == USER or c is bench.cases[0]]
        for case in (*chosen, *(c for c in bench.late if c.name.startswith(END))):
            queries[f"native/{case.name}"] = Query(name, case.inputs, False, probes)
    return queries


def _names(brief: Brief, spans: Iterable[int]) -> tuple[set[str], set[str]]:
    """The values that these spans take, and those that they make, with outputs by both names."""
    function = brief.main[1]
    stages = [function.stages[n] for index in spans for n in brief.spans[index].stages]
    taken = {name for stage in stages for name in stage.takes}
    made = {name for stage in stages for name in stage.makes}
    return taken, made | {name for name, value in function.values.items() if value in made}


def run_leg(bench: Bench, part: Part) -> Finished:
    """Take one chain's passes through a leg, and leave each span's values in a parcel."""
    brief, function, covered = bench.brief, bench.brief.main[1], _covered(bench.brief, part.span)
    spans, last = brief.spans, part.span == brief.spans[-1].leg
    previous = Part(part.kind, spans[part.span - 1].leg)
    before = bench.given[previous] if part.span else Finished()
    carried, queries = bench.unpack(previous, "carried") if part.span else {}, _queries(bench, part)
    found = {key: under(f"found/{key}", carried) for key in queries}
    made = _names(brief, covered)[1] - set(function.carried)
    probes = frozenset(name for name in made if not name.startswith("%"))
    until = probes.difference(*found.values())

    state: Arrays | None = under("state", carried) if "ended" not in carried else None
    if state is not None and queries and (until or last):
        answers, state = bench.oracle.advance(list(queries.values()), until, last, state)
        found = {key: found[key] | answer for key, answer in zip(found, answers, strict=True)}
    carry = nested("state", state) if state is not None else {"ended": np.zeros(0, bool)}
    fault = before.padding_fault
    if (part.kind == "native" or not brief.staggered) and not fault:
        short, fault = _run_short(bench, probes, last, under("short", carried))
        carry |= nested("short", short)

    def only(names: set[str]) -> Arrays:
        return {f"{key}/{n}": own[n] for key, own in found.items() for n in own if n in names}

    wanted = {index: set.union(*_names(brief, [index])) for index in covered}
    outputs = {spec.name for spec in function.outputs}
    for index in (n for n in range(part.span) if last and spans[n].late):
        wanted[index] = set.union(*_names(brief, [index])) & outputs
    later = set.union(*_names(brief, range(covered[-1] + 1, len(spans)))) | outputs
    carry |= {} if last else nested("found", only(later))
    parcels = {str(index): only(names) for index, names in wanted.items()} | {"carried": carry}
    regular = [own for key, own in found.items() if own and SEEDS not in queries[key].inputs]
    return Finished(
        parcels={name: bench.pack(part, name, arrays) for name, arrays in parcels.items()},
        answered=tuple(key for key in found if found[key] or key in before.answered),
        irregular=tuple(n for n in covered if _lacks(brief, n, regular)),
        padding_fault=fault,
    )


def _lacks(brief: Brief, index: int, answers: Iterable[Arrays]) -> bool:
    stages, taken = (
        brief.main[1].stages[: brief.spans[index].stages.start],
        _names(brief, [index])[0],
    )
    earlier = (spec for stage in stages for spec in stage.outputs)
    specs = [spec for spec in earlier if spec.name in taken and not spec.name.startswith("%")]
    return any(
        spec.name not in own or own[spec.name].shape != spec.shape
        for own in answers
        for spec in specs
    )


def _run_short(
    bench: Bench, until: frozenset[str], last: bool, state: Arrays
) -> tuple[Arrays, str | None]:
    """The state of the short inputs, or after the last leg their answers; or why there is none."""
    (name, function), half = bench.brief.main, bool(bench.brief.rule.precision)
    samples = short_samples(function, bench.cases, bench.brief.thorough)
    if not samples or under("answer", state):
        return state, None
    try:
        queries = [Query(name, sample, half) for sample in samples]
        answers, left = bench.oracle.advance(queries, until, last, under("state", state))
    except (HloflowError, MemoryError):
        raise
    except Exception as error:  # A model that takes only some lengths may refuse in any way.
        return {}, f"the source refuses a short one ({type(error).__name__})"
    if left is not None:
        return nested("state", left), None
    return {f"answer/{n}/{key}": a for n, own in enumerate(answers) for key, a in own.items()}, None


def settle_doubts(bench: Bench, part: Part) -> Finished:
    """What only the whole model's outputs can tell: what they prove, rounding, and padding."""
    brief, found = bench.brief, Arrays()
    for index in (index for index, span in enumerate(brief.spans) if span.late):
        found |= bench.values(index)
    shorts = Part("native" if brief.staggered else "truth", part.span)
    try:
        _refuse_only_nan(bench, found)
        _refuse_constant(bench, found)
        damage = _damage(bench, found)
        if fault := bench.given[shorts].padding_fault:
            return Finished(padding_fault=refused(fault, bench.cases), damage=damage)
        samples = short_samples(brief.main[1], bench.cases, brief.thorough)
        answers = under("short/answer", bench.unpack(shorts, "carried"))
        pairs = [(sample, under(str(n), answers)) for n, sample in enumerate(samples)]
        whole, half = under("truth/unpadded", found), bool(brief.rule.precision)
        fault = padding_fault(bench.oracle, brief.functions, pairs, whole, half)
    except ValidationError as error:
        return Finished(refusal=(str(error), error.details))
    parcels = {"long": bench.pack(part, "long", texts)} if (texts := long_answers(bench)) else {}
    return Finished(
        padding_fault=fault and refused(fault, bench.cases), parcels=parcels, damage=damage
    )


def _damage(bench: Bench, found: Arrays) -> tuple[str, dict[str, Any]] | None:
    from hloflow.tasks.steps.validate.damage import require_undamaged

    try:
        require_undamaged(bench, found)
    except ValidationError as error:
        return str(error), error.details
    return None


def _refuse_only_nan(bench: Bench, found: Arrays) -> None:
    """An overflow of the shipped type alone is left to a `finite` rule, which names the layer."""
    if any(case.name == "empty" for case in bench.cases):
        return
    foretold = {output for case in bench.cases for output in case.expected}
    keys = [f"native/{case.name}" for case in bench.cases]
    keys = [
        key if key in bench.answered and not bench.brief.rule.finite else f"truth/{case.name}"
        for key, case in zip(keys, bench.cases, strict=True)
    ]
    for spec in (spec for spec in bench.brief.main[1].outputs if spec.name not in foretold):
        known = [a for key in keys if (a := found.get(f"{key}/{spec.name}")) is not None and a.size]
        inexact = known and dtypes.named(known[0].dtype.name).inexact
        if inexact and not any(np.isfinite(array).any() for array in known):
            raise ValidationError(
                f"every set of inputs makes {spec.name} all NaN or infinite in the source "
                "itself, which proves nothing",
                "Pass inputs that it is meant for with --inputs FILE, and check the weights. "
                "If that result is meant, give it with --expected.",
                first_failure=spec.name,
            )


def _refuse_constant(bench: Bench, found: Arrays) -> None:
    """A trained network answers its input. An export may be meant to give the same every time."""
    function, cases = bench.brief.main[1], bench.cases
    if not bench.brief.rule.finite or ZEROS in bench.brief.options.allow:
        return
    given = [spec.name for spec in function.inputs if not spec.mask]
    if all(np.array_equal(case.inputs[n], cases[0].inputs[n]) for case in cases for n in given):
        return
    for spec in function.outputs:
        first, *others = (found.get(f"truth/{case.name}/{spec.name}") for case in cases)
        if first is None or not all(o is not None and np.array_equal(first, o) for o in others):
            return
    raise ValidationError(
        f"the source itself gives the same {function.outputs[0].name} for every input",
        "Some of its weights are probably zeros, as in a file that was only partly downloaded. "
        "Fetch or save it again.",
        f"If the model is meant to be so, pass --allow {ZEROS}.",
        first_failure=function.outputs[0].name,
    )
