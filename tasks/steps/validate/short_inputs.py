"""Whether the runtime's padding holds: the source must give a short input the same answer.

The other checks show that the bundle equals the source at its full length, so this one compares
the source with itself, in f32.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hloflow.runtime import arguments, padding
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.generation import generates
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.base.model import Oracle, Query
from hloflow.tasks.steps.validate.cases import InputCase

_SIZES = (7, 22)
"""One odd and one even. Each costs a pass over the weights, so a large model takes the first."""


def short_samples(
    function: StagedFunction, cases: Sequence[InputCase], thorough: bool
) -> list[Arrays]:
    """The starts of the unpadded case, for a function that pads."""
    sizes = _SIZES[: 2 if thorough else 1] if function.lengths else ()
    return [_cut(function, c.inputs, size) for c in cases if c.name == "unpadded" for size in sizes]


def padding_fault(
    oracle: Oracle,
    functions: Mapping[str, StagedFunction],
    shorts: Sequence[tuple[Arrays, Arrays]],
    truth: Arrays,
    half: bool,
) -> str | None:
    """What goes wrong if short inputs are padded on the right, or None if nothing does.

    `shorts` are the samples with the source's answers, and `truth` is its answer for the whole.
    """
    name, function = next(iter(functions.items()))

    def differing(sample: Arrays, short: Arrays, whole: Arrays) -> str | None:
        trimmed = padding.trim(whole, padding.pad(function, sample)[1])
        for output in (spec.name for spec in function.outputs):
            rows = as_rows(trimmed[output]), as_rows(short[output])
            if not Rule(None).logic(*rows, len(function.stages)).passed:
                return output
        return None

    # A causal model's answer is the start of the one for the whole text, whatever follows it.
    doubted = [pair for pair in shorts if differing(*pair, truth)]
    if not doubted:
        return None
    if generates(functions):
        raise ValidationError(
            "the source's answer for a short text depends on what follows it, or on --seq-len, so "
            "generated text would be wrong",
            "Convert it with --forward-only.",
            first_failure="padding",
        )
    padded = (arguments.bind(function.inputs, padding.pad(function, s)[0]) for s, _ in doubted)
    wholes = oracle.answer([Query(name, inputs, half) for inputs in padded])
    outputs = (differing(*pair, whole) for pair, whole in zip(doubted, wholes, strict=True))
    output = next(filter(None, outputs), None)
    return output and f"padding on the right changes {output}"


def refused(fault: str, cases: Sequence[InputCase]) -> str:
    """The fault, unless the user's own inputs were padded, which it then rules out."""
    if any(case.padded for case in cases):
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
            count = max(min(size, sample[name].shape[-1] - 1) - offset, 1)
            sample[name] = sample[name][..., :count]
    return sample
