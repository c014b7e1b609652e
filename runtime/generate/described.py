"""Generating with an export's own `prefill` and `decode`, whose inputs its description names.

Validation runs this same code on the source, so it imports no XLA.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hloflow.runtime import arguments
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.wiring import StagedFunction, TextInputs

Functions = Mapping[str, StagedFunction]
Call = Callable[[str, dict[str, Any]], Mapping[str, Any]]
"""Runs a function on inputs that are exactly right. Its outputs may stay on a device."""


def _text(function: StagedFunction) -> TextInputs:
    assert function.text
    return function.text


def _shape(function: StagedFunction, name: str | None) -> tuple[int, ...]:
    return next((spec.static_shape or () for spec in function.inputs if spec.name == name), ())


def window_of(prefill: StagedFunction) -> int:
    """The tokens of a row that it takes at once."""
    return _shape(prefill, _text(prefill).tokens)[-1]


def rows_in(function: StagedFunction) -> int:
    count = math.prod(_shape(function, _text(function).tokens))
    return count // window_of(function) if function.role == "prefill" else count


def has_room(taker: StagedFunction, maker: StagedFunction) -> bool:
    """Whether one function's inputs are at least as large as the state that another makes."""
    keys, taken = maker.state_outputs, {spec.name: spec.shape for spec in taker.inputs}
    shared = ((s.shape, taken[keys[s.name]]) for s in maker.outputs if keys.get(s.name) in taken)
    return all((a or 0) <= (b or 0) for shapes in shared for a, b in zip(*shapes, strict=True))


def pairs(functions: Functions) -> list[tuple[str, str]]:
    """Each `prefill` with each `decode` that has as many rows, and room for its state."""

    def follows(prefill: StagedFunction, decode: StagedFunction) -> bool:
        return rows_in(prefill) == rows_in(decode) and has_room(decode, prefill)

    described = [(name, each) for name, each in functions.items() if each.text]
    return [
        (first, then)
        for first, prefill in described
        for then, decode in described
        if (prefill.role, decode.role) == ("prefill", "decode") and follows(prefill, decode)
    ]


class DescribedContext:
    """A batch's state, as the export's functions hand it on."""

    def __init__(
        self, functions: Functions, pair: tuple[str, str], call: Call, longest: int
    ) -> None:
        """`longest` is the length of the longest prompt."""
        self._names, self._call = pair, call
        self._prefill, self._decode = (functions[name] for name in pair)
        self._rows, self.window = rows_in(self._prefill), window_of(self._prefill)
        first, then = _text(self._prefill), _text(self._decode)
        by_row = (self._prefill, first.length), (self._decode, then.positions)
        shared = any(name and math.prod(_shape(own, name)) < self._rows for own, name in by_row)
        self.batch = 1 if shared or longest > self.window else self._rows
        """The prompts that it takes at once. It is one where the rows can't be out of step."""
        self.state: dict[str, Any] = {}

    @classmethod
    def cheapest(
        cls, functions: Functions, call: Call, prompts: int, longest: int, slots: int
    ) -> DescribedContext:
        """For so many `prompts`, of which one may grow to fill so many `slots`."""

        def cost(pair: tuple[str, str]) -> tuple[object, ...]:
            own, context = cls(functions, pair, call, longest), _text(functions[pair[1]]).context
            lacks = context < slots, max(longest - own.window, 0), -min(own.batch, prompts)
            return *lacks, own._rows, context, own.window

        return cls(functions, min(pairs(functions), key=cost), call, longest)

    def start(self, prompts: Sequence[Sequence[int]]) -> Array:
        """Take in a prompt for each sequence, and give the logits of each one's last token.

        What `prefill` has no room for goes through `decode`.
        """
        counts = np.array([min(len(prompt), self.window) for prompt in prompts])
        ids = [
            np.pad(p[:n], (0, self.window - n), "edge")
            for p, n in zip(prompts, counts, strict=True)
        ]
        text, steps = _text(self._prefill), np.arange(self.window)
        self.state = {}
        given = {text.tokens: np.array(ids), text.length: counts, text.positions: steps[None]}
        logits = self._run(0, given | {text.mask: steps < counts[:, None]})
        last: Array = logits[np.arange(self.batch), counts - 1 if logits.shape[1] > 1 else 0]
        for slot in range(self.window, len(prompts[0])):
            last = self.step(np.array([prompts[0][slot]]), np.array([slot]))
        return last

    def step(self, tokens: Array, slots: Array) -> Array:
        """The logits after one more token of each sequence, which goes into its slot."""
        text = _text(self._decode)
        seen = np.arange(_shape(self._decode, text.mask)[-1] if text.mask else 0) <= slots[:, None]
        return self._run(1, {text.tokens: tokens, text.positions: slots, text.mask: seen})[:, 0]

    def greedy_step(self, tokens: Array, slots: Array) -> Array:
        """`step`, giving only the likeliest tokens, or `argmax.NOT_FINITE`."""
        from hloflow.runtime.generate.argmax import on_host

        return on_host(self.step(tokens, slots))

    def _run(self, turn: int, given: Mapping[str | None, Array]) -> Array:
        function, inputs = (self._prefill, self._decode)[turn], dict[str, Any]()
        for spec in function.inputs:
            if spec.name in given:
                inputs[spec.name] = arguments.conformed(spec, _for_each_row(given[spec.name], spec))
            elif spec.dtype == TOKEN:
                inputs[spec.name] = np.zeros(0, bool)
            else:
                inputs[spec.name] = grown(self.state.get(spec.name), spec)
        made = self._call(self._names[turn], inputs)
        self.state |= {key: made[name] for name, key in function.state_outputs.items()}
        logits = np.asarray(made[_text(function).logits])
        return logits.reshape(self._rows, -1, logits.shape[-1])[: self.batch]


def _for_each_row(values: Array, spec: TensorSpec) -> Array:
    """One row's values stand for every row's."""
    shape = spec.static_shape or ()
    return np.resize(values, math.prod(shape)).reshape(shape)


def grown(state: Any, spec: TensorSpec) -> Any:
    """Zeros follow a state that is shorter than its input, and stand for one that is missing."""
    if state is not None and state.shape == spec.shape:
        return state
    whole = np.zeros(
        spec.static_shape or (), dtypes.named(spec.dtype).numpy if state is None else state.dtype
    )
    if state is not None:
        whole[tuple(map(slice, state.shape))] = np.asarray(state)
    return whole
