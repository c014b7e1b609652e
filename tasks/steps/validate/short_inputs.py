"""Whether the runtime's padding holds: the source must give a short input the same answer.

The other checks show that the bundle equals the source at its full length, so this one compares
the source with itself, in f32.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hloflow.runtime import arguments, padding
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import HloflowError, InputError, ValidationError
from hloflow.spec.generation import generates
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.base.model import Query
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.running import RunningTask

_SIZES = (7, 22)
"""One odd and one even."""


def padding_fault(
    task: RunningTask, cases: Sequence[InputCase], truth: Mapping[str, Arrays]
) -> str | None:
    """What goes wrong if short inputs are padded on the right, or None if nothing does."""
    fault = _fault(task, cases, truth)
    if fault and any(case.padded for case in cases):
        raise InputError(
            f"--inputs are shorter than the bundle's, and {fault}",
            "Pad them as the model's tokenizer does, or convert with their length as --seq-len.",
        )
    return fault


def _fault(
    task: RunningTask, cases: Sequence[InputCase], truth: Mapping[str, Arrays]
) -> str | None:
    route, half = task.coverage.routes[-1], bool(task.plan.rule.precision)
    function, left_out = route.main, frozenset(route.left_out)
    whole = (case.inputs for case in cases if case.name == "unpadded" and function.lengths)
    if not (samples := [_cut(function, inputs, size) for inputs in whole for size in _SIZES]):
        return None

    def ask(inputs: Iterable[Arrays]) -> list[Arrays]:
        queries = [Query(route.main_name, each, half, left_out=left_out) for each in inputs]
        return task.opened.oracle.answer(queries)

    def differing(sample: Arrays, short: Arrays, whole: Arrays) -> str | None:
        trimmed = padding.trim(whole, padding.pad(function, sample)[1])
        for output in (spec.name for spec in function.outputs):
            rows = as_rows(trimmed[output]), as_rows(short[output])
            if not Rule(None).logic(*rows, len(function.stages)).passed:
                return output
        return None

    try:
        shorts = zip(samples, ask(samples), strict=True)
    except (HloflowError, MemoryError):
        raise
    except Exception as error:  # A model that takes only some lengths may refuse in any way.
        return f"the source refuses a short one ({type(error).__name__})"
    # A causal model's answer is the start of the one for the whole text, whatever follows it.
    doubted = [pair for pair in shorts if differing(*pair, truth["unpadded"])]
    if not doubted:
        return None
    if generates(route.functions) or task.coverage.short:
        raise ValidationError(
            "the source's answer for a short text depends on what follows it, or on --seq-len, so "
            "generated text would be wrong",
            "Convert it with --forward-only.",
            first_failure="padding",
        )
    wholes = ask(arguments.bind(function.inputs, padding.pad(function, s)[0]) for s, _ in doubted)
    outputs = (differing(*pair, whole) for pair, whole in zip(doubted, wholes, strict=True))
    output = next(filter(None, outputs), None)
    return output and f"padding on the right changes {output}"


def _cut(function: StagedFunction, inputs: Arrays, size: int) -> Arrays:
    """The first tokens, less the inputs that the runtime fills in for a caller who omits them."""
    sample = {spec.name: inputs[spec.name] for spec in function.inputs if spec.fill is None}
    for offset, length in enumerate(function.lengths):  # Equal lengths could hide a mix-up.
        for name in length.inputs.keys() & sample.keys():
            count = max(min(size, sample[name].shape[-1] - 1) - offset, 1)
            sample[name] = sample[name][..., :count]
    return sample
