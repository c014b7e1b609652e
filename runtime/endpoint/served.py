"""One bundle, loaded and warm, with the thread that runs it."""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hloflow.runtime.generate import session
from hloflow.runtime.generate.context import Context
from hloflow.runtime.generate.continuation import Continuation
from hloflow.runtime.generate.engine import Engine
from hloflow.runtime.generate.saved import SavedStates
from hloflow.runtime.generate.settings import ALL_OFF
from hloflow.runtime.generate.tokenizer import Text
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import HloflowError, InputError, ValidationError
from hloflow.spec.generation import LOGITS, TEMPLATE, generates, with_role

logger = logging.getLogger("hloflow")

EMBEDDING = "sentence_embedding"


class Grown(NamedTuple):
    """A text as it was after one more token."""

    number: int
    piece: str
    tokens: int
    finish_reason: str | None


def log_bug(error: BaseException) -> None:
    """An exception's own message may quote a prompt, so only its type and its place are logged."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("this is a bug in hloflow (%s), at:\n%s", type(error).__name__, frames)


class Served:
    """Requests keep it alive, and it is freed when the last of them has ended."""

    def __init__(self, loaded: LoadedBundle) -> None:
        self.loaded, self.manifest, bundle = loaded, loaded.manifest, loaded.bundle
        self.name = bundle.root.rpartition("/")[2]
        self.fingerprint = self.manifest.weights_digest[:16]
        self.routes = routes_of(loaded)
        self._thread = ThreadPoolExecutor(1, "hloflow-engine")
        self._saved = SavedStates(max(2 * max(loaded.batches, default=1), 8))
        self.engine = Engine(loaded, self._saved)
        self._listeners: dict[Continuation, Callable[[HloflowError | None], None]] = {}
        self._to_embed = deque[tuple[list[Any], Future[Array]]]()
        if "embeddings" in self.routes:
            return
        self.text, functions = Text(bundle), self.manifest.functions
        decode = functions[with_role(functions, "decode")]
        logits = decode.text.logits if decode.text else LOGITS
        self.vocabulary = next(s.shape[-1] or 0 for s in decode.outputs if s.name == logits)

    def warm(self) -> None:
        """Read, load and run all that a request may need, since the files may be pruned."""
        loaded = self.loaded
        if "embeddings" in self.routes:
            self._embed_together([(loaded.texts.encode(["a"]), done := Future[Array]())])
            self.width = done.result().shape[1]
            return
        if "chat/completions" in self.routes:
            self.text.template(tools=False)
        first = session.Generation(
            self.text, self.manifest, [session.TokenIds([0])], False, ALL_OFF
        )
        next(first.pieces(loaded), None)
        for batch in loaded.batches:
            Context(loaded.at_batch(batch)).warm(reads=batch == loaded.batches[0])

    async def embed(self, encoded: list[Any]) -> Array:
        """A row of little-endian f32 for each text."""
        self._to_embed.append((encoded, done := Future[Array]()))
        self._thread.submit(self._embed_waiting)
        return await asyncio.wrap_future(done)

    def _embed_waiting(self) -> None:
        waiting = [self._to_embed.popleft() for _ in range(len(self._to_embed))]
        if wanted := [each for each in waiting if each[1].set_running_or_notify_cancel()]:
            self._embed_together(wanted)

    def _embed_together(self, requests: list[tuple[list[Any], Future[Array]]]) -> None:
        """If that fails, each runs alone, so that only the one at fault is refused."""
        try:
            made = self.loaded.run_encoded([text for texts, _ in requests for text in texts])
            if not np.isfinite(rows := made[EMBEDDING].astype("<f4")).all():
                raise ValidationError("the model's embeddings are NaN or infinite")
        except Exception as error:
            for each in requests:
                self._embed_together([each]) if requests[1:] else each[1].set_exception(error)
            return
        for texts, done in requests:
            done.set_result(rows[: len(texts)])
            rows = rows[len(texts) :]

    async def write(self, writing: session.Generation) -> AsyncGenerator[Grown, None]:
        """Each of the texts' tokens, as it comes. Closing it frees their rows."""
        texts = writing.texts
        loop, heard = asyncio.get_running_loop(), asyncio.Queue[Grown | HloflowError]()

        def listener(number: int, text: Continuation) -> Callable[[HloflowError | None], None]:
            def hear(error: HloflowError | None) -> None:
                piece = writing.piece(text) if text.tokens and not error else ""
                event = error or Grown(number, piece, len(text.tokens), text.finish_reason)
                loop.call_soon_threadsafe(heard.put_nowait, event)

            return hear

        self._listeners |= {text: listener(number, text) for number, text in enumerate(texts)}
        try:
            self.engine.waiting += texts
            self._thread.submit(self._run)
            left = len(texts)
            while left:
                if isinstance(event := await heard.get(), HloflowError):
                    raise event
                left -= bool(event.finish_reason)
                yield event
        finally:
            for text in texts:
                text.cancelled = True
                del self._listeners[text]

    def _run(self) -> None:
        while self.engine.is_busy:
            try:
                for text in self.engine.step():
                    if hear := self._listeners.get(text):
                        hear(text.error)
            except Exception as error:  # Such as a device that is full. The next request may do.
                log_bug(error)
                failure = HloflowError(f"the model failed to run ({type(error).__name__})")
                waiting = {*list(self.engine.waiting)}
                self.engine.drop_running()
                for text, hear in list(self._listeners.items()):
                    if text not in waiting:
                        hear(failure)


def routes_of(loaded: LoadedBundle) -> frozenset[str]:
    manifest = loaded.manifest
    if any(spec.name == EMBEDDING for spec in manifest.main.outputs):
        return frozenset({"embeddings"})
    if not generates(manifest.functions) and not manifest.job.options.get("forward_only"):
        raise InputError(
            f"{loaded.bundle.root} neither generates text nor embeds it",
            *manifest.notes,
            "An endpoint serves a causal language model, or one of sentence-transformers.",
        )
    session.require_generation(manifest)
    return frozenset({"completions", *["chat/completions"] * bool(loaded.bundle.asset(TEMPLATE))})
