"""A batch's state on its devices, and the loops that take text of any length into it.

The tokens after a row's last 1 in the mask are padding. They leave a recurrent state and a sliding
window's ring alone, and may write rubbish into other keys and values, at their own slots.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from hloflow.runtime import arguments, padding, xla
from hloflow.runtime.evaluate import Run
from hloflow.runtime.generate import argmax
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import (
    IDS,
    LOGITS,
    MASK,
    POSITIONS,
    DecoderStep,
    steps,
    with_length,
    with_role,
)
from hloflow.spec.manifest import Manifest
from hloflow.spec.wiring import StagedFunction

Buffers = dict[str, xla.Buffer]

_WEIGHTS_IN_TOKENS = 48
"""Reading the weights once takes about as long as multiplying them by this many tokens."""


class Decoder(Protocol):
    """What is needed of a loaded bundle."""

    manifest: Manifest

    def call(self, function: str, steps: Sequence[Arrays], cache: Buffers) -> list[Buffers]: ...

    def advance(
        self, function: str, runs: list[Run], cache: Buffers, *, stages: range | None = None
    ) -> None: ...

    def likeliest(self, logits: xla.Buffer) -> xla.Buffer | None: ...


def schedule(
    chunks: Sequence[DecoderStep], count: int, *, sequential: bool = False
) -> Iterator[tuple[DecoderStep, int]]:
    """The calls that take in `count` tokens, each with its first slot, in the shortest caches.

    A chunk that would pass its cache's end starts earlier, and computes some tokens again. That
    would spoil a `sequential` state, whose chunks may pass the end instead.
    """
    done = 0
    while done < count:
        fitting = [step for step in chunks if step.slots >= min(count, done + step.tokens)]
        *_, step = min((step.slots, _cost(step.tokens, count - done), step) for step in fitting)
        start = done if sequential else min(done, step.slots - step.tokens)
        yield step, start
        done, chunks = start + step.tokens, [each for each in chunks if each.slots >= step.slots]


def _cost(size: int, tokens: int) -> int:
    return math.ceil(tokens / size) * (size + _WEIGHTS_IN_TOKENS)


class Context:
    """The cache moves to a longer one when the text outgrows it."""

    def __init__(self, loaded: Decoder) -> None:
        self._loaded, self._functions = loaded, loaded.manifest.functions
        every = steps(self._functions)
        self._chunks = [step for step in every if step.tokens > 1]
        self._decodes = [step for step in every if step.tokens == 1]
        self._prefill = with_role(self._functions, "prefill")
        sizes = self._functions[self._prefill].sizes
        self.batch, self._window = sizes["batch"], sizes["tokens"]
        self._sequential = self._functions[self._prefill].sequential
        self._cache, self._slots = Buffers(), 0
        self._masks = Buffers()
        """By `decode` function, its mask of ones, which stays on the device."""
        self._chosen: tuple[list[int], xla.Buffer] = ([], None)
        """The tokens that the device chose last, and its own copy of them."""

    def start(self, prompts: Sequence[Sequence[int]]) -> Array:
        """Take in a prompt for each sequence, and give the logits of each one's last token."""
        ends = np.array([len(prompt) - 1 for prompt in prompts])
        longest = int(ends.max())
        ids = np.array(
            [np.pad(prompt, (0, longest + 1 - len(prompt)), "edge") for prompt in prompts]
        )
        ids = arguments.conformed(
            self._functions[self._prefill].inputs[0].replace(shape=ids.shape), ids
        )
        calls = schedule(self._chunks, longest + 1, sequential=self._sequential)
        cost = sum(_cost(step.tokens, 1) for step, _ in calls) if self._chunks else math.inf
        if longest >= self._window or cost < _cost(self._window, 1):
            return self._start_in_chunks(ids, ends)
        given = {IDS: _padded(ids, self._window), MASK: _mask_to(ends, self._window)}
        [made] = self._loaded.call(self._prefill, [given], {})
        logits = xla.to_host(made.pop(LOGITS))
        self._cache = {name: made[name] for name in self._functions[self._prefill].carried}
        self._slots = self._window
        last: Array = logits[np.arange(self.batch), ends]
        return last

    def _start_in_chunks(self, ids: Array, ends: Array) -> Array:
        """Only the last tokens' hidden states become logits, through `decode`'s last stages."""
        rows: dict[int, Array] = {}
        for step, start, inputs in self._calls(ids, _mask_to(ends, ids.shape[1])):
            decode = next(each for each in self._decodes if each.slots == step.slots)
            function, run = self._functions[step.name], Run(inputs)
            head, own = self._functions[decode.name].head, function.head
            shared = own if head and own and head.input == own.input else None
            layers = range(shared.stage if shared else len(function.stages))
            self._loaded.advance(step.name, [run], self._cache, stages=layers)
            for row in np.flatnonzero((start <= ends) & (ends < start + step.tokens)):
                made = xla.to_host(run.values[shared.input if shared else LOGITS])
                rows[int(row)] = made[row, ends[row] - start].copy()
        last = np.stack([rows[row] for row in range(self.batch)])
        if not (head and shared):
            return last
        run, count = (
            Run({}, values={head.input: last[:, None]}),
            len(self._functions[decode.name].stages),
        )
        self._loaded.advance(decode.name, [run], {}, stages=range(head.stage, count))
        return xla.to_host(run.values[LOGITS])[:, 0]

    def read(self, ids: Array, mask: Array) -> Iterator[tuple[int, Array]]:
        """Fill the cache from its start, and give each chunk's first slot and its logits."""
        for step, start, inputs in self._calls(ids, mask):
            [made] = self._loaded.call(step.name, [inputs], self._cache)
            yield start, xla.to_host(made[LOGITS])[:, : ids.shape[1] - start]

    def _calls(self, ids: Array, mask: Array) -> Iterator[tuple[DecoderStep, int, Arrays]]:
        for step, start in schedule(self._chunks, ids.shape[1], sequential=self._sequential):
            own = _padded(ids[:, start : start + step.tokens], step.tokens)
            inputs = self._inputs(step, own, np.full(self.batch, start))
            inputs[MASK] = np.pad(mask, ((0, 0), (0, step.slots)))[:, : step.slots]
            yield step, start, inputs

    def step(self, tokens: Array, slots: Array) -> Array:
        """The logits after one more token of each sequence, which goes into its slot."""
        return xla.to_host(self._decode(tokens, slots))[:, 0]

    def greedy_step(self, tokens: Array, slots: Array) -> Array:
        """`step`, giving only the likeliest tokens, or `argmax.NOT_FINITE`."""
        logits = self._decode(tokens, slots)
        if (ids := self._loaded.likeliest(logits)) is None:
            return argmax.on_host(xla.to_host(logits)[:, 0])
        chosen = xla.to_host(ids)[:, 0]
        self._chosen = chosen.tolist(), ids
        return chosen

    def _decode(self, tokens: Array, slots: Array) -> xla.Buffer:
        needed = max(int(slots.max()) + 1, self._slots)
        step = next(step for step in self._decodes if step.slots >= needed)
        run = Run(self._inputs(step, tokens[:, None], slots))
        if tokens.tolist() == self._chosen[0]:
            run.inputs[IDS] = self._chosen[1]
        self._loaded.advance(step.name, [run], self._cache)
        logits = run.values[LOGITS]
        if step.name not in self._masks and self._loaded.manifest.layout.devices == 1:
            self._masks[step.name] = xla.to_device(run.inputs[MASK], *logits.devices())
        return logits

    def _inputs(self, step: DecoderStep, ids: Array, slots: Array) -> Arrays:
        if step.slots != self._slots:
            self._cache, self._slots = dict(self.cache_of(step)), step.slots
        # Later slots are hidden by causality until they are written, so the mask is all ones.
        mask = self._masks.get(step.name)
        mask = np.ones((self.batch, step.slots), np.int64) if mask is None else mask
        return {IDS: ids.astype(np.int64), POSITIONS: slots[:, None].astype(np.int64), MASK: mask}

    def cache_of(self, step: DecoderStep) -> Iterator[tuple[str, Array]]:
        """Moves the cache to the host, at a step's length."""
        function = self._functions[step.name]
        carried = function.carried
        for spec in (spec for spec in function.inputs if spec.name in carried):
            longer = np.zeros(spec.static_shape or (), dtypes.named(spec.dtype).numpy)
            if self._slots:
                held = carried[spec.name].with_slots(spec, self._slots).shape
                longer[tuple(map(slice, held))] = xla.to_host(self._cache.pop(spec.name))
            yield spec.name, longer


def _padded(rows: Array, width: int) -> Array:
    return np.pad(rows, ((0, 0), (0, width - rows.shape[1])), "edge")


def _mask_to(ends: Array, width: int) -> Array:
    return (np.arange(width) <= ends[:, None]).astype(np.int64)


def run_looped(loaded: Decoder, name: str, given: Mapping[str, Any]) -> Arrays | None:
    """`forward` or `prefill` of a bundle with chunks. None if the stored `forward` will do."""
    functions, longest = loaded.manifest.functions, steps(loaded.manifest.functions)[-1]
    whole = with_length(functions[name], longest.slots)
    padded, trims = padding.pad(whole, given)
    inputs = arguments.bind(whole.inputs, padded)
    count = trims.get(LOGITS, {}).get(1, longest.slots)
    if whole.role == "forward" and count <= functions[name].sizes["tokens"]:
        return None
    context, spec = Context(loaded), whole.outputs[0]
    logits = np.empty((context.batch, count, spec.shape[2] or 0), dtypes.named(spec.dtype).numpy)
    for start, own in context.read(inputs[IDS][:, :count], inputs[MASK]):
        logits[:, start : start + own.shape[1]] = own
    return {LOGITS: logits, **dict(context.cache_of(longest) if whole.role == "prefill" else ())}


def decode_for(functions: Mapping[str, StagedFunction], given: Mapping[str, Any]) -> str:
    """The `decode` whose cache is as long as the one given, or else the longest."""
    decodes = [step for step in steps(functions) if step.tokens == 1]
    sized = given.keys() & {MASK, *functions[decodes[0].name].carried}
    shapes = {name: arguments.as_array(name, given[name]).shape for name in sized}

    def misfits(step: DecoderStep) -> int:
        specs = functions[step.name].inputs
        return sum(spec.shape != shapes.get(spec.name, spec.shape) for spec in specs)

    return min(reversed(decodes), key=misfits).name
