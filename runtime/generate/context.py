"""A batch's state on its devices, and the loops that take text of any length into it.

The tokens after a row's last 1 in the mask are padding. They leave a recurrent state and a sliding
window's ring alone, and may write rubbish into other keys and values, at their own slots.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from hloflow.runtime import arguments, padding, xla
from hloflow.runtime.evaluate import Run
from hloflow.runtime.generate import argmax
from hloflow.runtime.generate.schedule import Call, cost_of, schedule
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


class Decoder(Protocol):
    """What is needed of a loaded bundle."""

    manifest: Manifest

    def call(self, function: str, steps: Sequence[Arrays], cache: Buffers) -> list[Buffers]: ...

    def advance(
        self, function: str, runs: list[Run], cache: Buffers, *, stages: range | None = None
    ) -> None: ...

    def likeliest(self, logits: xla.Buffer) -> xla.Buffer | None: ...


class Context:
    """The cache moves to a longer one when the text outgrows it."""

    def __init__(self, loaded: Decoder) -> None:
        self._loaded, self._functions = loaded, loaded.manifest.functions
        every = steps(self._functions)
        self._chunks = [step for step in every if step.tokens > 1]
        self._decodes = [step for step in every if step.tokens == 1]
        prefill = self._functions[name := with_role(self._functions, "prefill")]
        self._prefill = DecoderStep(name, prefill.sizes["tokens"], prefill.sizes["tokens"])
        self.batch, self._sequential = prefill.sizes["batch"], prefill.sequential
        longest = self._functions[every[-1].name]
        self.cuttable = not (self._sequential or any(each.ring for each in longest.state))
        """Whether a text may go on from any earlier token, and not only from the last."""
        self.last_logits: Array = np.empty(0)
        self._cache, self._slots = Buffers(), 0
        self._masks = Buffers()
        """By `decode` function, its mask of ones, which stays on the device."""
        self._chosen: tuple[list[int], xla.Buffer] = ([], None)
        """The tokens that the device chose last, and its own copy of them."""

    @property
    def state(self) -> Buffers:
        return self._cache

    def plan(self, count: int, done: int = 0) -> list[Call]:
        """The cheapest calls that take in `count` tokens, where a state has `done` of them.

        If the first starts at 0, that state is of no use.
        """
        plans = [[(self._prefill, 0)]] if count <= self._prefill.tokens else []
        if self._chunks:
            plans.append(list(schedule(self._chunks, count, sequential=self._sequential)))
        fresh = min(plans, key=cost_of)
        if done >= count:  # The same last call gives the same answer as before, bit for bit.
            return fresh[-1:] if self.cuttable else fresh
        for each in filter(None, (self._chunks, self._decodes) if done else ()):
            calls = list(schedule(each, count, done, sequential=self._sequential))
            plans += [calls] * (self.cuttable or calls[0][1] == done)
        return min(plans, key=cost_of)

    def start(self, prompts: Sequence[Sequence[int]]) -> Array:
        """Take in a prompt for each sequence, and give the logits of each one's last token."""
        for _ in self.taking(prompts, self.plan(max(map(len, prompts)))):
            pass
        return self.last_logits

    def taking(
        self, prompts: Sequence[Sequence[int]], calls: Sequence[Call], *, whole: bool = False
    ) -> Iterator[Array]:
        """Make one call at a time, and set `last_logits` with the last.

        If `whole`, it gives each call's logits. Otherwise only the last tokens' hidden states
        become logits, through `decode`'s last stages.
        """
        ends = np.array([len(prompt) - 1 for prompt in prompts])
        ids = np.array([np.pad(p, (0, ends.max() + 1 - len(p)), "edge") for p in prompts])
        spec = self._functions[self._prefill.name].inputs[0]
        ids, rows = arguments.conformed(spec.replace(shape=ids.shape), ids), dict[int, Array]()
        for number, (step, start) in enumerate(calls, 1):
            inputs = self._inputs_of(step, start, ids, _mask_to(ends, ids.shape[1]))
            made, decode = self._call(step, inputs, whole)
            for row in np.flatnonzero((start <= ends) & (ends < start + step.tokens)):
                rows[int(row)] = made[row, ends[row] - start].copy()
            if number == len(calls):
                last = np.stack([rows[row] for row in range(self.batch)])
                self.last_logits = self._through_head(decode, last) if decode else last
            yield made

    def _call(self, step: DecoderStep, inputs: Arrays, whole: bool) -> tuple[Array, str | None]:
        """Its logits; or its hidden states, and the `decode` whose last stages take those."""
        function = self._functions[step.name]
        if step == self._prefill:
            [made] = self._loaded.call(step.name, [inputs], {})
            self._cache, self._slots = {name: made[name] for name in function.carried}, step.slots
            return xla.to_host(made[LOGITS]), None
        decode, run = self._decode_for(step.slots).name, Run(inputs)
        head, own = self._functions[decode].head, function.head
        shared = own if head and own and head.input == own.input and not whole else None
        layers = range(shared.stage if shared else len(function.stages))
        self._loaded.advance(step.name, [run], self._cache, stages=layers)
        found = xla.to_host(run.values[shared.input if shared else LOGITS])
        return found, decode if shared else None

    def _through_head(self, decode: str, hidden: Array) -> Array:
        function = self._functions[decode]
        assert function.head
        run = Run({}, values={function.head.input: hidden[:, None]})
        stages = range(function.head.stage, len(function.stages))
        self._loaded.advance(decode, [run], {}, stages=stages)
        return xla.to_host(run.values[LOGITS])[:, 0]

    def read(self, ids: Array, mask: Array) -> Iterator[tuple[int, Array]]:
        """Fill the cache from its start, and give each chunk's first slot and its logits."""
        for step, start in schedule(self._chunks, ids.shape[1], sequential=self._sequential):
            inputs = self._inputs_of(step, start, ids, mask)
            [made] = self._loaded.call(step.name, [inputs], self._cache)
            yield start, xla.to_host(made[LOGITS])[:, : ids.shape[1] - start]

    def _inputs_of(self, step: DecoderStep, start: int, ids: Array, mask: Array) -> Arrays:
        own = _padded(ids[:, start : start + step.tokens], step.tokens)
        masked = {MASK: np.pad(mask, ((0, 0), (0, step.slots)))[:, : step.slots]}
        if step == self._prefill:
            return {IDS: own, **masked}
        return self._inputs(step, own, np.full(self.batch, start)) | masked

    def warm(self, *, reads: bool) -> None:
        """Run each `decode` once, and if it `reads` prompts, each function that does that."""
        ones = np.ones(self.batch, np.int64)
        for step in [self._prefill, *self._chunks] * reads + self._decodes:
            own = Context(self._loaded)
            list(own.taking([[0]] * self.batch, [(step, 0)]))
            own.greedy_step(ones, ones)
            own.put(0, dict[str, xla.Buffer](own.row(0, 1)), 0, 1)

    def _decode_for(self, slots: int) -> DecoderStep:
        return next(step for step in self._decodes if step.slots >= slots)

    def suits(self, slots: int) -> bool:
        """Whether its cache is the shortest that has so many slots."""
        return self._decode_for(slots).slots == self._slots

    def put(self, row: int, state: Buffers, source_row: int, slots: int) -> None:
        """Replace a row by one of another state. An empty context gets at least so many `slots`."""
        step = self._decode_for(self._slots or slots)
        for name, shape, axis in self._shapes(step):
            into = self._cache.pop(name, shape)
            # A call copies an array of the host's before it updates that.
            fits = (
                self.batch == 1
                and isinstance(state[name], np.ndarray)
                and state[name].shape == shape
            )
            self._cache[name] = (
                state[name] if fits else xla.with_row(into, row, state[name], source_row, axis)
            )
        self._slots = step.slots

    def row(self, row: int, slots: int, *, ended: bool = False) -> Arrays:
        """One row on the host, with at least so many slots. It is a copy, unless it has `ended`."""
        copied = {}
        for name, shape, axis in self._shapes(self._decode_for(slots)):
            alone = (*shape[:axis], 1, *shape[axis + 1 :])
            held = self._cache[name]
            whole = ended and held.shape == alone
            copied[name] = xla.to_host(held if whole else xla.with_row(alone, 0, held, row, axis))
        return copied

    def _shapes(self, step: DecoderStep) -> Iterator[tuple[str, tuple[int, ...], int]]:
        """Of each tensor of the state: its name, its shape and the axis of its rows."""
        carried = (function := self._functions[step.name]).carried
        for spec in (spec for spec in function.inputs if spec.name in carried):
            yield spec.name, spec.static_shape or (), carried[spec.name].batch_axis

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
        step = self._decode_for(max(int(slots.max()) + 1, self._slots))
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
