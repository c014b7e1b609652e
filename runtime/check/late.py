"""Chunks and tokens far into a long context, over a cache that is seeded and not computed.

A late case has a few tokens, their first slot and a mask. Each earlier slot holds a copy of the key
and value that the source made for one of those tokens, so they are of the size that the layer
expects, and no time goes into the text before them. The short case is run in the same way, from
the first slot, and a function that takes more tokens is filled up with copies. A recurrent state
starts from zeros, and the tokens are shared out among several calls, so that it is carried.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.check.late_calls import LateCall, late_calls
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.rounding import rounds, with_rounding
from hloflow.runtime.check.stretch import Stretch
from hloflow.runtime.check.tolerance import Rule
from hloflow.runtime.check.verdict import Findings
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import (
    LOGITS,
    SHORT_CASE,
    long_steps,
)
from hloflow.spec.wiring import StagedFunction

_NOISY_STEPS = 5
"""One token says too little where rounding may send it to another expert."""


def has_few_tokens(function: StagedFunction, case: str) -> bool:
    """Whether a case of this function is a late one or the short one."""
    return bool(function.state) or case == SHORT_CASE


def functions_for(functions: Mapping[str, StagedFunction], function: str, case: str) -> list[str]:
    """Those that run such a case. A late one is for every step of its length."""
    if case == SHORT_CASE:
        return [function]
    slots = functions[function].sizes["slots"]
    return [step.name for step in long_steps(functions) if step.slots == slots]


def check_late(
    loaded: LoadedBundle,
    function_name: str,
    case: str,
    inputs: Arrays,
    values: ReferenceValues,
    rule: Rule,
    findings: Findings,
    stretch: Stretch,
) -> None:
    """Each function for the case end to end: its logits, and the other values that are known."""
    functions, rounding = loaded.manifest.functions, rounds(loaded, rule)
    rule = replace(rule, rounds_products=rounding)
    for step in functions_for(functions, function_name, case):
        function, stages = functions[step], functions[step].stages
        noisy = function.role == "decode" and (rule.precision or rounding)
        calls = late_calls(function, inputs, _NOISY_STEPS if noisy else 1)

        def run(on: LoadedBundle, name: str = step, calls: list[LateCall] = calls) -> Arrays:
            return dict(_run(on, name, calls, values.truth, stretch))

        found = run(loaded)
        theirs = ReferenceValues(*(_rows(calls, g, found) for g in (values.truth, values.native)))
        theirs = with_rounding(loaded, run, theirs) if rounding else theirs
        makers = {spec.name: n for n, stage in enumerate(stages) for spec in stage.outputs}
        for name, ours in found.items():
            truth, native = theirs.truth.get(name, ours[:0]), theirs.native.get(name)
            measure = rule.shipped(ours, truth, native, makers[name] + 1)
            if name in values.native:
                measure = rule.for_few_tokens(measure, values.truth[name], values.native[name])
            findings.add(measure, "chain", step, case, stages[makers[name]].name, name)
            if (name, case) == (LOGITS, SHORT_CASE) and not measure.problem:
                findings.agreement.append(rule.divergence(ours, truth, native, case)[1])


def _rows(calls: Sequence[LateCall], group: Arrays, names: Arrays) -> Arrays:
    known = (name for name in names if name in group)
    return {
        name: np.concatenate([call.theirs(name, group[name]) for call in calls]) for name in known
    }


def _run(
    loaded: LoadedBundle, name: str, calls: Sequence[LateCall], truth: Arrays, stretch: Stretch
) -> Iterator[tuple[str, Array]]:
    """A layer at a time, so that only that layer's cache is ever held."""
    function, carried = loaded.manifest.functions[name], stretch.before
    specs = {spec.name: spec for spec in function.inputs if spec.name in function.carried}
    for group in function.by_state(stretch.stages.get(name, range(len(function.stages)))):
        made = [value for number in group for value in function.stages[number].makes]
        cache = {n: calls[0].cache(specs[n], truth, specs[n].dtype) for n in made if n in specs}
        part = Stretch({name: group}, carried)
        runs = part.run(loaded, name, [call.inputs for call in calls], cache)
        hidden = {name for name in calls[0].hidden(truth) if name in runs[0].values}
        for value in (value for value in made if value in {*cache, *hidden, LOGITS}):
            own = (cache.get(value, run.values[value]) for run in runs)
            yield (
                value,
                np.concatenate(
                    [c.ours(value, xla.to_host(a)) for c, a in zip(calls, own, strict=True)]
                ),
            )
        carried = part.after
    stretch.after |= {key: array for key, array in carried.items() if key.startswith(f"{name}/")}
