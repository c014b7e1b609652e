"""Texts that share a batch, which each joins and leaves at any token.

A prompt is read in a state of its own, a chunk at a time between the batch's steps. Its row is then
copied into the batch, which is the smallest that holds all the rows.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hloflow.runtime.generate.context import Context
from hloflow.runtime.generate.continuation import Continuation
from hloflow.runtime.generate.described import DescribedContext
from hloflow.runtime.generate.saved import FEWEST_TOKENS, Saved, SavedStates
from hloflow.spec.errors import HloflowError
from hloflow.spec.manifest import Manifest

CHUNK_TOKENS = 256
"""The most of the prompts that is read between the batch's steps, unless one call is longer."""

_Reading = Iterator[Continuation | int]
"""Gives the tokens of each call before it makes it, and each text that has got its first token."""


class Generator(Protocol):
    """What is needed of a loaded bundle."""

    manifest: Manifest

    @property
    def batches(self) -> list[int]: ...

    def context(self, prompts: int, longest: int, slots: int) -> Context | DescribedContext: ...


class _Row(NamedTuple):
    text: Continuation
    context: Context | DescribedContext
    number: int


class Engine:
    """One thread takes its steps. Any thread may add to `waiting`."""

    def __init__(self, loaded: Generator, saved: SavedStates | None = None) -> None:
        self._loaded, self._saved, self._batches = loaded, saved, loaded.batches
        self.waiting = deque[Continuation]()
        self._readings = deque[tuple[_Reading, int, int]]()
        """Each with its number of texts, and the tokens of its next call."""
        self._rows = list[_Row]()
        self._batch: Context | DescribedContext | None = None

    @property
    def running(self) -> int:
        return len(self._rows) + sum(count for _, count, _ in list(self._readings))

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self._readings or self._rows)

    def step(self) -> Iterator[Continuation]:
        """Gives each text that has grown or failed. The caller may then set its `ended_by`."""
        spent = 0
        while self._admit() or self._readings:
            reading, count, tokens = self._readings[0]
            if spent and spent + tokens > CHUNK_TOKENS:
                break
            spent += tokens
            for event in reading:
                if isinstance(event, int):
                    self._readings.append((reading, count, event))
                    break
                yield event
            self._readings.popleft()
        self._regroup()
        yield from self._decode()
        self._regroup()

    def drop_running(self) -> None:
        """After a step has raised, when their state can't be trusted."""
        self._readings.clear()
        self._rows, self._batch = [], None

    def _admit(self) -> bool:
        """Start to read the next prompts, if the largest batch has rows for them."""
        self._release()
        while self.waiting and self.waiting[0].cancelled:
            self.waiting.popleft()
        if not self.waiting:
            return False
        if not self._batches:  # An export's rows can't be told apart, so none joins later.
            if self.running:
                return False
            waiting = list(self.waiting)
            longest = max(len(text.prompt) for text in waiting)
            most = max(len(text.prompt) + text.room - 1 for text in waiting)
            context = self._loaded.context(len(waiting), longest, most)
            own = [self.waiting.popleft() for _ in waiting[: context.batch]]
            self._readings.append((self._read_whole(context, own), len(own), 0))
            return True
        smallest, largest = self._batches[0], self._batches[-1]
        if self.running >= largest or len(self._readings) >= max(largest // smallest, 2):
            return False
        own, room = [self.waiting.popleft()], min(smallest, largest - self.running)
        while self.waiting and len(own) < room and self._go_together(own[0], self.waiting[0]):
            own.append(self.waiting.popleft())
        self._readings.append((self._read(own), len(own), 0))
        return True

    def _go_together(self, *texts: Continuation) -> bool:
        """The rows of one reading all start at the first token, and end in the same chunk."""
        chunks = {(len(text.prompt) - 1) // CHUNK_TOKENS for text in texts}
        return len(chunks) == 1 and not any(self._earlier(text)[0] for text in texts)

    def _earlier(self, text: Continuation) -> tuple[Saved | None, int]:
        wanted = self._saved and text.resumes and not text.scores_prompt
        return self._saved.best(text.prompt) if self._saved and wanted else (None, 0)

    def _context(self, rows: int) -> Context:
        context = self._loaded.context(rows, 0, 0)
        assert isinstance(context, Context)
        return context

    def _read(self, texts: Sequence[Continuation]) -> _Reading:
        context, longest = self._context(1), max(len(text.prompt) for text in texts)
        saved, done = (None, 0) if texts[1:] else self._earlier(texts[0])
        calls = context.plan(longest, done)
        if saved and (reused := calls[0][1]):
            context.put(0, saved.state, 0, calls[0][0].slots)
            texts[0].reused = reused
        scored = [(row, text) for row, text in enumerate(texts) if text.scores_prompt]
        taking = context.taking(_filled(texts, context.batch), calls, whole=bool(scored))
        try:
            for number, (step, start) in enumerate(calls, 1):
                yield step.tokens
                if all(text.cancelled for text in texts):
                    return
                # A chat's template may write this turn's end otherwise in the next prompt.
                if number == len(calls) > 1 and not context.cuttable:
                    for row, text in enumerate(texts):
                        self._save(_Row(text, context, row), min(start, len(text.prompt)))
                logits = next(taking)
                for row, text in scored:
                    text.score(start, logits[row])
        except HloflowError as error:
            yield from _failed(texts, error)
            return
        for row, text in enumerate(texts):
            text.grow(context.last_logits[row])
            self._rows.append(_Row(text, context, row))
        yield from texts

    def _read_whole(
        self, context: DescribedContext | Context, texts: list[Continuation]
    ) -> _Reading:
        try:
            logits = context.start(_filled(texts, context.batch))
        except HloflowError as error:
            yield from _failed(texts, error)
            return
        for row, text in enumerate(texts):
            text.grow(logits[row])
            self._rows.append(_Row(text, context, row))
        yield from texts

    def _release(self) -> None:
        """Before the next step spoils the rows that have ended."""
        rows, self._rows = self._rows, []
        for row in rows:
            if not row.text.is_over:
                self._rows.append(row)
            elif not row.text.error:
                self._save(row, row.text.length - bool(row.text.tokens), ended=True)

    def _save(self, row: _Row, count: int, *, ended: bool = False) -> None:
        text, context, number = row
        if self._saved and text.resumes and count >= FEWEST_TOKENS and isinstance(context, Context):
            tokens = np.array([*text.prompt, *text.tokens][:count])
            state = context.row(number, count, ended=ended)
            self._saved.add(Saved(tokens, state, context.cuttable))

    def _regroup(self) -> None:
        """Bring the rows into one state, of the smallest batch and the shortest cache for them."""
        self._release()
        if not self._rows:
            self._batch = None
            return
        batch, contexts = self._batch, {row.context for row in self._rows}
        size = next((size for size in self._batches if size >= len(self._rows)), None)
        if len(contexts) == 1 and batch not in contexts and size in (None, self._rows[0][1].batch):
            self._batch = self._rows[0].context  # Their reading's own state will do.
            return
        if contexts == {batch} and size in (None, self._rows[0].context.batch):
            return
        longest = max(row.text.length for row in self._rows)
        reusable = batch in contexts and isinstance(batch, Context) and batch.suits(longest)
        if not (reusable and isinstance(batch, Context) and batch.batch == size):
            self._batch = batch = self._context(len(self._rows))
        free = iter(sorted({*range(batch.batch)} - {n for _, c, n in self._rows if c is batch}))
        for at, (text, context, number) in enumerate(self._rows):
            if context is not batch and isinstance(context, Context):
                batch.put(row := next(free), context.state, number, longest)
                self._rows[at] = _Row(text, batch, row)

    def _decode(self) -> Iterator[Continuation]:
        if self._batch is None:
            return
        # A free row writes to its first slot, and is replaced whole before it is used.
        tokens, slots = np.zeros((2, self._batch.batch), np.int64)
        for text, _, number in self._rows:
            tokens[number], slots[number] = text.tokens[-1], text.length - 1
        needs_logits = any(row.text.needs_logits for row in self._rows)
        made = (self._batch.step if needs_logits else self._batch.greedy_step)(tokens, slots)
        for text, _, number in self._rows:
            text.grow(made[number])
            yield text


def _filled(texts: Sequence[Continuation], batch: int) -> list[Sequence[int]]:
    return [text.prompt for text in (*texts, *[texts[-1]] * (batch - len(texts)))]


def _failed(texts: Sequence[Continuation], error: HloflowError) -> Iterator[Continuation]:
    for text in texts:
        text.error = error
        yield text
