"""Whether the runtime's padding holds: the source must give a short input the same answer.

The other checks show that the bundle equals the source at its full length, so this one compares
the source with itself, in f32.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hloflow.runtime import arguments, padding
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import HloflowError, InputError, ValidationError
from hloflow.spec.generation import generates
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.model import Oracle, Query
from hloflow.tasks.validate.cases import InputCase

_SIZES = (7, 22)
"""One odd and one even. Each costs a pass over the weights, so a large model takes the first."""


def padding_fault(
    oracle: Oracle,
    functions: Mapping[str, StagedFunction],
    truths: Sequence[tuple[InputCase, Arrays]],
    half: bool,
    thorough: bool,
) -> str | None:
    """What goes wrong if short inputs are padded on the right, or None if nothing does."""
    name, function = next(iter(functions.items()))
    if not function.lengths:
        return None
    case, truth = next(pair for pair in truths if pair[0].name == "unpadded")
    samples = [_cut(function, case.inputs, size) for size in _SIZES[: 2 if thorough else 1]]
    try:
        answers = oracle.answer([Query(name, sample, half) for sample in samples])
    except (HloflowError, MemoryError):
        raise
    except Exception as error:  # A model that takes only some lengths may refuse in any way.
        return _judged(f"the source refuses a short one ({type(error).__name__})", truths)

    def differing(sample: Arrays, short: Arrays, whole: Arrays) -> str | None:
        trimmed = padding.trim(whole, padding.pad(function, sample)[1])
        for output in (spec.name for spec in function.outputs):
            rows = as_rows(trimmed[output]), as_rows(short[output])
            if not Rule(None).logic(*rows, len(function.stages)).passed:
                return output
        return None

    # A causal model's answer is the start of the one for the whole text, whatever follows it.
    doubted = [pair for pair in zip(samples, answers, strict=True) if differing(*pair, truth)]
    if not doubted:
        return None
    if generates(functions):
        raise ValidationError(
            "the source's answer for a short text depends on what follows it, or on --seq-len, so "
            "generated text would be wrong",
            "Convert it with --forward-only.",
            status="failed",
            first_failure="padding",
        )
    padded = (arguments.bind(function.inputs, padding.pad(function, s)[0]) for s, _ in doubted)
    wholes = oracle.answer([Query(name, inputs, half) for inputs in padded])
    outputs = (differing(*pair, whole) for pair, whole in zip(doubted, wholes, strict=True))
    output = next(filter(None, outputs), None)
    return output and _judged(f"padding on the right changes {output}", truths)


def _judged(fault: str, truths: Sequence[tuple[InputCase, Arrays]]) -> str:
    if any(case.padded for case, _ in truths):
        raise InputError(
            f"--inputs are shorter than the bundle's, and {fault}",
            "Pad them as the model's tokenizer does, or convert with their length as --seq-len.",
        )
    return fault


def _cut(function: StagedFunction, inputs: Arrays, size: int) -> Arrays:
    """The first tokens, less the inputs that the runtime fills in for a caller who omits them."""
    sample = {spec.name: inputs[spec.name] for spec in function.inputs if spec.fill is None}
    for offset, length in enumerate(function.lengths):  # Equal lengths could hide a mix-up.
        for name in length.inputs.keys() & sample.keys():
            sample[name] = sample[name][
                ..., : max(min(size, sample[name].shape[-1] - 1) - offset, 1)
            ]
    return sample
