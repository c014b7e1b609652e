"""The end-to-end check: the runtime that users get, against reference values."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from hloflow.runtime import arguments
from hloflow.runtime.check.alike import manifest_without, miswired
from hloflow.runtime.check.decode import check_generation
from hloflow.runtime.check.late import check_late, has_few_tokens
from hloflow.runtime.check.reference_values import UNLUCKY, ReferenceValues
from hloflow.runtime.check.rounding import known_rows, rounds, with_rounding
from hloflow.runtime.check.stretch import Stretch
from hloflow.runtime.check.tolerance import Rule, bundle_rule
from hloflow.runtime.check.verdict import Findings, failure, verdict
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.generation import LOGITS, generates, with_role
from hloflow.spec.manifest import Case
from hloflow.spec.report import Agreement, Check, Measure, Report
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import Stage, as_checked
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.formats.tensor_files import decode_npz
from hloflow.storage.fs import files


def reduced(loaded: LoadedBundle, left_out: Collection[str]) -> LoadedBundle:
    return loaded.rewired(manifest_without(loaded.manifest, left_out)) if left_out else loaded


def check_case(
    loaded: LoadedBundle,
    function: str,
    case: str,
    inputs: Arrays,
    values: ReferenceValues,
    rule: Rule,
    findings: Findings,
    stretch: Stretch,
    *,
    deep: bool,
) -> None:
    """Run a `stretch` of stages on our own results. If `deep`, a text is also decoded.

    The `values` of a case of full length are `reduced`.
    """
    if has_few_tokens(loaded.manifest.functions[function], case):
        check_late(loaded, function, case, inputs, values, rule, findings, stretch)
        return
    if rounds(loaded, rule):
        values = with_rounding(loaded, partial(known_rows, function, inputs, values), values)
        rule = replace(rule, rounds_products=True)
    functions = loaded.manifest.functions
    staged = functions[function]
    depths = {stage.name: depth for depth, stage in enumerate(staged.stages, 1)}
    outputs, seen = staged.values, Arrays()
    prefill = (
        functions[with_role(functions, "prefill")]
        if deep and staged.role == "forward" and generates(functions)
        else None
    )

    def observe(stage: Stage, made: Arrays) -> None:
        seen.update({name: made[name] for name in made if prefill and name in prefill.results})
        for spec in stage.outputs:
            if spec.dtype == TOKEN:
                continue
            names = [output for output, result in outputs.items() if result == spec.name]
            # Rounding upstream may honestly move an inner index; stages alone check those.
            inner = [spec.name] if dtypes.named(spec.dtype).inexact else []
            for name in names or inner:
                given = name, made[spec.name], values, depths[stage.name]
                measures, agreement = measure_end_to_end(rule, case, *given)
                findings.agreement += [agreement] if agreement else []
                for check, measure in measures:
                    findings.add(measure, check, function, case, stage.name, name)

    stretch.run(loaded, function, [arguments.bind(staged.inputs, inputs)], {}, observe)
    if prefill:  # Its stages are `forward`'s.
        prefilled = {n: seen.pop(result) for n, result in prefill.values.items() if result in seen}
        check_generation(loaded, case, inputs, prefilled, values, rule, findings, stretch)


def measure_end_to_end(
    rule: Rule,
    case: str,
    name: str,
    array: Array,
    values: ReferenceValues,
    depth: int,
    *,
    in_f32: bool = False,
) -> tuple[list[tuple[Check, Measure]], Agreement | None]:
    """A value that `depth` stages made, against all that is known of it.

    One that was computed `in_f32` has no half-precision noise to excuse it.
    """
    ours, truth, native = values.pick(name, array), values.truth.get(name), values.native.get(name)
    measures: list[tuple[Check, Measure]] = []
    agreement = None
    if in_f32 and truth is not None:
        measures.append(("chain", rule.logic(ours, truth, depth)))
    elif truth is not None or native is not None:
        unlucky = values.native.get(name + UNLUCKY)
        measures.append(("chain", rule.shipped(ours, truth, native, depth, unlucky)))
    is_language = name == LOGITS and array.ndim == 3 and array.size
    if is_language and truth is not None and not measures[0][1].problem:
        measure, agreement = rule.divergence(ours, truth, native, case)
        measures += [] if rule.overridden else [("chain", measure)]
    if name in values.expected:
        given = values.expected[name]
        measures.append(("expected", rule.expected(ours, given, truth, native, depth)))
    return measures, agreement


def stored_cases(bundle: Bundle) -> list[tuple[Case, Arrays, ReferenceValues]]:
    """Each stored case with its inputs and values, once they are known to apply."""
    validation = bundle.manifest.validation
    if not validation.cases:
        raise InputError(
            f"{bundle.root} has no reference values: it was converted with --no-validate"
            if validation.status == "skipped"
            else f"{bundle.root} has no reference values: only --inputs gave numbers, and those "
            "aren't published",
            "Validate it with --against SOURCE.",
        )
    if validation.weights_digest != bundle.manifest.weights_digest:
        raise ValidationError(
            f"the reference values in {bundle.root} were taken from other weights",
            "Validate it with --against SOURCE.",
        )

    def arrays(path: str) -> Arrays:
        return decode_npz(io.BytesIO(bundle.read(path)), files.join(bundle.root, path))

    return [
        (c, arrays(c.inputs), ReferenceValues.from_arrays(arrays(c.values)))
        for c in validation.cases
    ]


def check_stored(
    loaded: LoadedBundle,
    source: Bundle,
    rule: Rule,
    findings: Findings,
    advance: Callable[[], None] = lambda: None,
    *,
    any_machine: bool = True,
) -> Report:
    """Check a bundle on its device against the values that `source` carries."""
    cases = stored_cases(source)
    for number, part in enumerate(as_checked(loaded.manifest.functions)):
        own = [each for each in cases if each[0].function in part]
        alike = {layer: like for case, *_ in own for layer, like in case.left_out.items()}
        faults, alone = list(miswired(part, alike)), loaded.rewired(loaded.manifest.only(part))
        for function, layer in faults:
            findings.add_miswiring(function, layer, f"isn't wired as {alike[layer]} is")
        for case, inputs, values in (each for each in own if not (faults and each[0].left_out)):
            known, on = list(findings.agreement), reduced(alone, case.left_out)
            asked = case.function, case.name, inputs, values, rule, findings, Stretch()
            check_case(on, *asked, deep=case.left_out == alike)
            if case.left_out or number:  # What a model predicts without its layers means nothing.
                findings.agreement = known
            advance()
    recorded = source.manifest.validation
    reference = recorded.reference or ""
    reference = reference if recorded.carried_over else f"stored values from {reference}"
    return verdict(loaded, findings, reference, any_machine=any_machine)


def validate_stored(
    bundle: Bundle,
    rtol: float | None,
    atol: float | None,
    target: str | None,
    executables: bool,
    any_machine: bool = False,
) -> Report:
    """Check a bundle against its own reference values, and raise the diagnosis if it fails.

    To name a `target` is to ask about its stored executables, so they must suit this machine.
    """
    loaded = LoadedBundle.to_check(bundle, target, executables)
    rule = bundle_rule(bundle.manifest, rtol, atol)
    report = check_stored(loaded, bundle, rule, Findings(), any_machine=any_machine or not target)
    if report.status == "failed":
        raise failure(report, bundle.manifest.functions)
    return report
