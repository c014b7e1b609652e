"""The bodies of OpenAI's requests. A parameter that isn't declared here is refused by name."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hloflow.runtime.generate.session import MOST_LOGPROBS, TokenIds
from hloflow.spec.errors import did_you_mean

MOST_CHOICES, MOST_INPUTS = 128, 2048

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Ids = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_Inputs = str | _Texts | _Ids | Annotated[list[_Ids], Field(fail_fast=True)]
_Top = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
_FORMS = {
    "prompt": "a text, token ids, or a list of either",
    "input": "a text or a list of texts",
    "stop": "a text of 1 to 256 characters, or a list of at most 16",
}


class RequestError(Exception):
    """An answer other than 200, in OpenAI's form."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": None}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Asked(_Strict):
    _OFF: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Parameters that we don't honour, with the values that ask for nothing."""

    model: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise RequestError(400, f"The body isn't JSON: {error}") from None
        if not isinstance(fields, dict):
            raise RequestError(400, "The body must be a JSON object.")
        given = {n: v for n, v in fields.items() if v is not None and v not in cls._OFF.get(n, ())}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
        name = str(next(iter(problem["loc"]), "The body"))[:80]
        if problem["type"] == "extra_forbidden":
            name = ".".join(map(str, problem["loc"]))[:80]
            near = did_you_mean(name, cls.model_fields, 0.8) or "Leave it out."
            raise RequestError(400, f"This endpoint doesn't honour {name}. {near}", name)
        cause = f"It must be {_FORMS[name]}" if name in _FORMS else problem["msg"]
        what = "is missing" if problem["type"] == "missing" else "is wrong"
        raise RequestError(400, f"{name} {what}. {cause}.", name)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Writing(Asked):
    """What chats and completions share."""

    _OFF: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("frequency_penalty", "presence_penalty"), (0,)),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "best_of": (1,),
        "suffix": ("",),
    }

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1024)
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False
    return_tokens_as_token_ids: bool = False
    """This and the four before it are vLLM's additions."""

    @property
    def settings(self) -> dict[str, Any]:
        """As `generate` takes them. What is left out has the checkpoint's value."""
        same = {"stop", "temperature", "min_p", "repetition_penalty"}
        found = self.model_dump(include=same, exclude_none=True)
        found |= {"do_sample": True, "max_new_tokens": self.max_tokens}
        found["seed"] = self.seed and self.seed % (1 << 64)
        found["top_k"] = self.top_k and max(self.top_k, 0)
        found["sequence_bias"] = [[[int(t)], bias] for t, bias in self.logit_bias.items()] or None
        found = {name: value for name, value in found.items() if value is not None}
        found |= {"top_p": self.top_p if self.top_p < 1 else None} if self.top_p else {}
        return found | ({"eos_token_id": ()} if self.ignore_eos else {})


class Completion(Writing):
    prompt: _Inputs
    logprobs: _Top | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[str | TokenIds]:
        return listed(self.prompt, "prompt", MOST_CHOICES // self.n)


class Chat(Writing):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: _Top | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class Embedding(Asked):
    input: str | _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def listed(given: Any, name: str, most: int) -> list[str | TokenIds]:
    if given == []:
        raise RequestError(400, f"{name} is an empty list.", name)
    items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(items) > most:
        raise RequestError(413, f"{name} has {len(items)} items, and the limit is {most}.", name)
    return [each if isinstance(each, str) else TokenIds(each) for each in items]
