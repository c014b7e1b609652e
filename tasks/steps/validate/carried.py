"""An export's real state: what one of its functions made, as the input of the next call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from hloflow.runtime import arguments
from hloflow.runtime.check.tolerance import Rule
from hloflow.runtime.generate.described import (
    DescribedContext,
    grown,
    has_room,
    pairs,
    rows_in,
    window_of,
)
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.base.model import Query
from hloflow.tasks.steps.validate.cases import CARRIED, InputCase, sample_inputs
from hloflow.tasks.steps.validate.running import RunningTask

_STEPS = 2
_SHARE_OF_ANOTHER_TEXT = 0.1
"""A cache that is rounded or quantised may move the logits by this share of what other words do."""


class _Source:
    """Calls the source's functions, and keeps the inputs of each one's last call."""

    def __init__(self, task: RunningTask, *, wide: bool = False) -> None:
        self.functions, self.last = task.plan.functions, dict[str, Arrays]()
        self._oracle, self._wide = task.opened.oracle, wide
        self._rng = np.random.default_rng([task.plan.options.seed, 4])

    def call(self, function: str, inputs: Arrays) -> Arrays:
        self.last[function] = inputs
        [made] = self._oracle.answer([Query(function, inputs, self._wide)])
        return made or self._oracle.answer([Query(function, inputs, wide=False)])[0]

    def context(self, pair: tuple[str, str]) -> DescribedContext:
        return DescribedContext(self.functions, pair, self.call, 0)

    def texts(self, pair: tuple[str, str], steps: int) -> list[list[int]]:
        """Of uneven lengths. Each fits `prefill`, if that has room for a token and the `steps`."""
        prefill, decode = (self.functions[name] for name in pair)
        assert prefill.text and decode.text
        limit = next(s.limit for s in prefill.inputs if s.name == prefill.text.tokens)
        vocabulary = next(s.shape[-1] for s in prefill.outputs if s.name == prefill.text.logits)
        longest = min(window_of(prefill), decode.text.context)
        counts = (max(longest - row % 3, steps + 1) for row in range(self.context(pair).batch))
        return [self._rng.integers(0, limit or vocabulary, n).tolist() for n in counts]

    def decoded(self, pair: tuple[str, str], texts: Sequence[Sequence[int]], steps: int) -> Array:
        """The logits after each text, whose last tokens go in one at a time."""
        context = self.context(pair)
        logits = context.start([text[: len(text) - steps] for text in texts])
        for left in range(steps, 0, -1):
            slots = np.array([len(text) - left for text in texts])
            logits = context.step(np.array([text[-left] for text in texts]), slots)
        return dtypes.widened(logits)


def _pair_with(functions: Mapping[str, StagedFunction], name: str) -> tuple[str, str] | None:
    return next((pair for pair in pairs(functions) if name in pair), None)


def carried_case(task: RunningTask) -> InputCase | None:
    """For the part's function: a text if it takes one, or else what its state's maker gives."""
    name, source = task.coverage.routes[0].main_name, _Source(task)
    functions, function = source.functions, source.functions[name]
    if pair := _pair_with(functions, name):
        steps = _STEPS * (name == pair[1])
        source.decoded(pair, source.texts(pair, steps), steps)
        return InputCase(name, CARRIED, source.last[name])
    makers = [
        other
        for other, each in functions.items()
        if function.state_inputs & {*each.state_outputs.values()} and has_room(function, each)
    ]
    if not makers or function.role == "forward":
        return None
    maker = min(makers, key=lambda other: len(functions[other].state_inputs))

    def inputs_of(own: StagedFunction, turn: int, known: Collection[str], state: Arrays) -> Arrays:
        drawn = sample_inputs(own.inputs, Options(seed=task.plan.options.seed), turn)
        return drawn | {s.name: grown(state.get(s.name), s) for s in own.inputs if s.name in known}

    keys = functions[maker].state_outputs
    with suppress(InputError):  # The state may hold an index that its taker refuses.
        made = source.call(maker, inputs_of(functions[maker], 0, {*keys.values()}, {}))
        state = {key: made[output] for output, key in keys.items()}
        inputs = inputs_of(function, 1, function.state_inputs & state.keys(), state)
        return InputCase(name, CARRIED, arguments.bind(function.inputs, inputs))
    return None


def require_consistent_text(task: RunningTask) -> None:
    """A description may name the wrong inputs, or too long a context, and no other check can tell.

    So `decode` must go on from `prefill` to the logits that `prefill` gives for the longer text.
    """
    name = task.coverage.routes[0].main_name
    source = _Source(task, wide=bool(task.plan.rule.precision))
    decode, pair = source.functions[name], _pair_with(source.functions, name)
    if not decode.text or decode.role != "decode":
        return
    if not pair and not decode.size_of:
        raise _wrong(f"no size of prefill has the {rows_in(decode)} rows of {name}, and its state")
    if not pair or not task.opened.oracle.runs(pair[0]):
        return
    if steps := min(_STEPS, window_of(source.functions[pair[0]]) - 1, decode.text.context - 1):
        texts, others = source.texts(pair, steps), source.texts(pair, steps)
        ours, whole = source.decoded(pair, texts, steps), source.decoded(pair, texts, 0)
        if not Rule(None).logic(ours, whole, len(task.coverage.routes[0].main.stages)).passed:
            changed = [[*o[:-steps], *t[-steps:]] for o, t in zip(others, texts, strict=True)]
            apart = np.linalg.norm(source.decoded(pair, changed, 0) - whole)
            if not np.linalg.norm(ours - whole) <= _SHARE_OF_ANOTHER_TEXT * apart:
                raise _wrong(f"{name} doesn't go on from {pair[0]} as a longer prompt does")
    _require_room(source, pair, decode.text.context)


def _require_room(source: _Source, pair: tuple[str, str], context: int) -> None:
    """Past its cache's end, a step writes to the last slot again, or nowhere."""
    own = source.context(pair)
    own.start([[0]] * own.batch)
    before = dict(own.state)

    def written(slot: int) -> list[Array]:
        own.state = dict(before)
        own.step(np.ones(own.batch, int), np.full(own.batch, slot))
        taken = source.last[pair[1]]
        return [np.flatnonzero(own.state[key] != taken[key]) for key in before if key in taken]

    def differ(slot: int) -> bool:
        return not all(map(np.array_equal, written(slot - 1), written(slot)))

    if context > 3 and not differ(context - 1) and differ(2):
        raise _wrong(f"context is {context}, and the state of {pair[1]} has fewer slots")


def _wrong(cause: str) -> ValidationError:
    return ValidationError(
        f"in the source itself, {cause}, so generated text would be wrong",
        "Check its description against docs/several-functions.md, or leave out its [prefill], "
        "[decode] and context.",
        first_failure="description",
    )
