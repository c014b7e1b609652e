"""One request for text: its prompts for the engine, and their tokens in OpenAI's forms."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from hloflow.runtime.endpoint.asked import Chat, Completion, RequestError, Writing
from hloflow.runtime.endpoint.served import Grown, Served
from hloflow.runtime.generate import settings
from hloflow.runtime.generate.chat import CONTINUE, NEW_TURN
from hloflow.runtime.generate.continuation import Logprob
from hloflow.runtime.generate.session import Generation, TokenIds

Json = dict[str, Any]

_USUAL_TOKENS = 16
"""OpenAI's default for a completion."""


class Answer:
    """Making one checks and tokenises its prompts."""

    kinds: tuple[str, str]
    """The `object` of a whole answer, and of a chunk."""
    writing: Generation

    def __init__(self, served: Served, asked: Writing, prefix: str) -> None:
        self._served, self._asked = served, asked
        self._sent: dict[int, int] = {}
        """By choice, how many tokens its earlier chunks had."""
        self.head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.fingerprint,
        }
        _require_known([int(token) for token in asked.logit_bias], served, "logit_bias")

    def _prepare(self, prompts: Sequence[object], given: Json, top: int | None) -> None:
        served, copies, given = self._served, self._asked.n, settings.ALL_OFF | given
        self.writing = Generation(served.text, served.manifest, prompts, False, given, top, copies)
        for text in self.writing.texts:
            text.ended_by, text.resumes = None, True

    def choice(self, grown: Grown, *, chunk: bool) -> Json:
        """With all that the text has gained since its last choice."""
        sent, self._sent[grown.number] = self._sent.get(grown.number), grown.tokens
        text = self.writing.texts[grown.number]
        scores = None if text.top is None else text.logprobs[sent : grown.tokens]
        content = self._content(grown, scores, first=sent is None, chunk=chunk)
        return {"index": grown.number, **content, "finish_reason": grown.finish_reason}

    def _content(
        self, grown: Grown, scores: list[Logprob] | None, first: bool, chunk: bool
    ) -> Json:
        raise NotImplementedError

    def _spelled(self, token: int) -> str:
        if self._asked.return_tokens_as_token_ids:
            return f"token_id:{token}"
        data = self._served.text.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @property
    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        texts = self.writing.texts
        prompts = texts[:: self._asked.n]
        read, written = sum(len(t.prompt) for t in prompts), sum(len(t.tokens) for t in texts)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(text.reused for text in prompts)},
        }


class ChatAnswer(Answer):
    kinds = "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, asked: Chat) -> None:
        super().__init__(served, asked, "chatcmpl")
        limits = {asked.max_tokens, asked.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise RequestError(400, "max_tokens and max_completion_tokens differ.", "max_tokens")
        if asked.top_logprobs and not asked.logprobs:
            raise RequestError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        for name in asked.chat_template_kwargs.keys() & {*settings.NAMES, "tools"}:
            message = f"This endpoint doesn't honour {name} in chat_template_kwargs."
            raise RequestError(400, message, "chat_template_kwargs")
        turn = {CONTINUE: asked.continue_final_message, NEW_TURN: asked.add_generation_prompt}
        given: Json = {name: value for name, value in turn.items() if value is not None}
        given |= asked.chat_template_kwargs | asked.settings
        given |= {"max_new_tokens": limits.pop()} if limits else {}
        self._prepare([asked.messages], given, asked.top_logprobs or 0 if asked.logprobs else None)

    def _content(
        self, grown: Grown, scores: list[Logprob] | None, first: bool, chunk: bool
    ) -> Json:
        listed = [
            self._entry(token, own) | {"top_logprobs": [self._entry(*one) for one in top.items()]}
            for token, own, top in scores or ()
        ]
        said = {**({"role": "assistant"} if first else {}), "content": grown.piece}
        logprobs = None if scores is None else {"content": listed}
        return {"delta" if chunk else "message": said, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._served.text.bytes_of(token)
        return {"token": self._spelled(token), "logprob": logprob, "bytes": list(data)}


class CompletionAnswer(Answer):
    kinds = "text_completion", "text_completion"

    def __init__(self, served: Served, asked: Completion) -> None:
        super().__init__(served, asked, "cmpl")
        self._prompts, self._echo, self._offsets = asked.prompts, asked.echo, dict[int, int]()
        for prompt in self._prompts:
            _require_known(prompt if isinstance(prompt, TokenIds) else (), served, "prompt")
        scores = asked.echo and asked.logprobs is not None
        if scores and not served.loaded.batches:
            message = "A bundle of an export's own functions gives no logprobs with echo."
            raise RequestError(400, message, "echo")
        self._prepare(self._prompts, asked.settings, asked.logprobs)
        for text in self.writing.texts:
            text.scores_prompt = scores
            text.room = min(text.room, _USUAL_TOKENS) if asked.max_tokens is None else text.room

    def _content(
        self, grown: Grown, scores: list[Logprob] | None, first: bool, chunk: bool
    ) -> Json:
        text, prompt = (
            self.writing.texts[grown.number],
            self._prompts[grown.number // self._asked.n],
        )
        echoed = ""
        if echoes := self._echo and first:
            echoed = prompt if isinstance(prompt, str) else self._served.text.decode(prompt)
        if scores is None:
            return {"text": echoed + grown.piece, "logprobs": None}
        scores = [*text.prompt_logprobs, *scores] if echoes else scores
        tokens, unscored = [*text.prompt[:echoes], *(s.token for s in scores)], [None] * echoes
        lengths = (len(self._served.text.bytes_of(t).decode(errors="ignore")) for t in tokens)
        start = self._offsets.get(grown.number, 0)
        *offsets, self._offsets[grown.number] = accumulate(lengths, initial=start)
        logprobs = {
            "tokens": list(map(self._spelled, tokens)),
            "token_logprobs": [*unscored, *(each.logprob for each in scores)],
            "top_logprobs": [*unscored, *map(self._top, scores)],
            "text_offset": offsets,
        }
        return {"text": echoed + grown.piece, "logprobs": logprobs}

    def _top(self, score: Logprob) -> dict[str, float]:
        """With the chosen token. Of two that are spelled alike, the likelier is kept."""
        found: dict[str, float] = {}
        for token, value in (*score.top.items(), score[:2]):
            found.setdefault(self._spelled(token), value)
        return found


def _require_known(tokens: Sequence[int], served: Served, name: str) -> None:
    if (largest := max(tokens, default=0)) >= served.vocabulary:
        message = f"{name} has the token {largest}, and the model has only {served.vocabulary}."
        raise RequestError(400, message, name)
