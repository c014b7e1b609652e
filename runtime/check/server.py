"""A client of OpenAI's completions API, which asks for log-probabilities on token ids.

It follows no redirect and takes no proxy, so that its key goes only to the URL that was named.
"""

from __future__ import annotations

import http.client
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from hloflow.spec import credentials
from hloflow.spec.errors import InputError, some
from hloflow.spec.sizes import MIB

KEY_VARIABLES = (credentials.API_KEY, "OPENAI_API_KEY")

_SECONDS = 300
_MOST_BYTES = 16 * MIB
_BY_ID = re.compile(r"token_id:(\d{1,9})")

Token = int | str
"""Its id, or its text where the server gives no id."""


class RefusedError(InputError):
    """The server doesn't take a request of this form, and may take another."""


class Server:
    def __init__(self, url: str, model: str | None) -> None:
        if credentials.in_url(url):
            raise InputError(
                "--endpoint holds credentials", f"Take them out, and set {KEY_VARIABLES[0]}."
            )
        try:
            parts = urlsplit(url.strip())
            self._address = parts.hostname or "", parts.port
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise InputError(
                f"--endpoint can't be {url}", "Write it like http://127.0.0.1:8000/v1."
            )
        self._secure = parts.scheme == "https"
        self._path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) or "/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._path}"
        self._key = next(filter(None, (os.environ.get(n, "").strip() for n in KEY_VARIABLES)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("the API key has characters that HTTP can't send", "Set it again.")
        self.model = model or self._only_model()

    def _only_model(self) -> str:
        listed = self._ask("models").get("data")
        names = [str(m.get("id")) for m in listed or () if isinstance(m, dict)]
        if len(names) != 1:
            raise InputError(
                f"{self.url} serves {some(names) if names else 'no model that it lists'}",
                "Name the one to check with --model.",
            )
        return names[0]

    def likeliest(self, prompt: Sequence[int], count: int, by_id: bool) -> dict[Token, float]:
        """The next token's likeliest values. Asking `by_id` is an extension of vLLM's."""
        more = {"return_tokens_as_token_ids": True} if by_id else {}
        found = self._logprobs(prompt, logprobs=count, **more)
        with suppress(LookupError, TypeError, AttributeError):
            return {token: value for token, value in _listed(found) if _is_logprob(value)}
        return {}

    def of_prompt(self, prompt: Sequence[int]) -> dict[int, float]:
        """By position, the log-probability of the prompt's own token after it."""
        found = self._logprobs(prompt, logprobs=1, echo=True).get("token_logprobs")
        if not isinstance(found, list) or len(found) < len(prompt):
            return {}
        return {at: value for at, value in enumerate(found[1 : len(prompt)]) if _is_logprob(value)}

    def _logprobs(self, prompt: Sequence[int], **fields: object) -> dict[str, Any]:
        asked = {"model": self.model, "prompt": list(prompt), "max_tokens": 1, "temperature": 0}
        answer = self._ask("completions", asked | fields)
        usage = answer.get("usage")
        if isinstance(usage, dict) and usage.get("prompt_tokens") not in (None, 0, len(prompt)):
            raise InputError(
                f"{self.url} was given {len(prompt)} token ids, and ran {usage['prompt_tokens']}",
                "It must take the ids as they are, and neither add a token nor cut any.",
            )
        with suppress(LookupError, TypeError, ValueError):
            return dict(answer["choices"][0]["logprobs"])
        return {}

    def _ask(self, route: str, body: object = None) -> dict[str, Any]:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        headers, url = {"Content-Type": "application/json"}, f"{self.url}/{route}"
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with closing(kind(*self._address, timeout=_SECONDS)) as connection:
                sent = ("POST", json.dumps(body)) if body else ("GET", None)
                connection.request(sent[0], f"{self._path}/{route}", sent[1], headers)
                response = connection.getresponse()
                status, data = response.status, response.read(_MOST_BYTES)
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise InputError(
                f"can't reach {url}: {error or type(error).__name__}",
                "Check the URL, and that the server has finished starting.",
            ) from None
        if status != 200:
            raise self._refusal(url, status, data)
        with suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(data), dict):
                return answer
        raise InputError(f"{url} doesn't answer as OpenAI's API does", "Check the URL.")

    def _refusal(self, url: str, status: int, data: bytes) -> InputError:
        said = " ".join(data.decode(errors="replace").split())
        said = said.replace(self._key, "***") if self._key else said
        shown = "".join(filter(str.isprintable, said[:300]))
        cause = f"{url} answers {status}{': ' * bool(shown)}{shown}"
        if status in (401, 403):
            return InputError(cause, f"Set its API key in {' or '.join(KEY_VARIABLES)}.")
        if status in (400, 422, 500, 501):
            return RefusedError(cause)
        if 300 <= status < 400:
            return InputError(cause, "No redirect is followed. Name the server's own URL.")
        return InputError(cause, "Check the URL, which usually ends in /v1, and --model.")


def _listed(logprobs: Any) -> Iterator[tuple[Token, Any]]:
    """llama.cpp answers in the form of the chat API, with ids."""
    if "content" in logprobs:
        for each in logprobs["content"][0]["top_logprobs"]:
            yield (
                each["id"] if type(each.get("id")) is int else _token(each["token"]),
                each["logprob"],
            )
    else:
        yield from ((_token(text), value) for text, value in logprobs["top_logprobs"][0].items())


def _token(text: str) -> Token:
    return int(found[1]) if (found := _BY_ID.fullmatch(text)) else text


def _is_logprob(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
