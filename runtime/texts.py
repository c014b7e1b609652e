"""Texts as the input of an embedding model, a reranker or a classifier."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hloflow.runtime import arguments, padding, sizes, xla
from hloflow.runtime.generate.described import Call
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, did_you_mean, missing_extra, some
from hloflow.spec.generation import IDS, MASK, TOKENIZER, TOKENIZER_CONFIG, json_asset
from hloflow.spec.sizes import MIB
from hloflow.spec.text_files import decode_text
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files

SEGMENTS = "token_type_ids"
_SENTENCE_SETTINGS = "config_sentence_transformers.json"
_FIELDS = {IDS: "ids", MASK: "attention_mask", SEGMENTS: "type_ids"}
_NO_LIMIT, _MOST_BYTES = 10**9, 256 * MIB
_ATTENTION_TOKENS = 2000
"""At about this length, a small encoder's attention costs as much as the rest of it."""


class Texts:
    """A bundle's tokenizer, set to truncate as its source's library does."""

    def __init__(self, bundle: Bundle) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise missing_extra("generate", "Running a bundle on texts") from None

        main, described = bundle.manifest.main, bundle.asset(TOKENIZER)
        names = [spec.name for spec in main.inputs]
        if IDS not in names or not {*names} <= _FIELDS.keys() or main.role != "plain":
            raise InputError(
                f"{bundle.root} isn't an embedding model, a reranker or a classifier of texts",
                "Use `generate`." if main.role != "plain" else f"Give its inputs: {some(names)}.",
            )
        if described is None:
            raise InputError(
                f"{bundle.root} has no tokenizer",
                "Save one beside the checkpoint (tokenizer.save_pretrained), and convert it again.",
            )
        self._tokenizer = Tokenizer.from_buffer(described)
        settings = json_asset(bundle, TOKENIZER_CONFIG)
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
        positions = json_asset(bundle, "config.json").get("max_position_embeddings")
        limits = (settings.get("model_max_length"), positions)
        limit = min((n for n in limits if isinstance(n, int) and 0 < n < _NO_LIMIT), default=None)
        if limit and not self._tokenizer.truncation:
            self._tokenizer.enable_truncation(
                limit, direction=settings.get("truncation_side") or "right"
            )
        self._prompts: dict[str, str] = json_asset(bundle, _SENTENCE_SETTINGS).get("prompts") or {}

    def encode(self, texts: Sequence[Any], prompt_name: str | None = None) -> list[Any]:
        """For each text or pair, its `ids` and `type_ids`."""
        if prompt_name is not None and prompt_name not in self._prompts:
            raise InputError(
                f"the model has no prompt {prompt_name}",
                did_you_mean(prompt_name, self._prompts)
                or f"It has {some(self._prompts) or 'none'}.",
            )
        prompt = self._prompts.get(prompt_name or "") or ""
        given = [_checked(number, text, prompt) for number, text in enumerate(texts, 1)]
        try:
            if len(given) == 1:  # Starting the library's threads takes longer than a query does.
                return [
                    self._tokenizer.encode(*([given[0]] if isinstance(given[0], str) else given[0]))
                ]
            return list(self._tokenizer.encode_batch_fast(given))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"the bundle's tokenizer can't encode the texts: {error}",
                "Check that they are UTF-8.",
            ) from None


def read_texts(url: str) -> list[Any]:
    """A text on each line that isn't blank. In a `.jsonl` file, each is a string or a pair."""
    whole = decode_text(files.read_limited(files.require(url).url, _MOST_BYTES, "--texts"), url)
    found: list[Any] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", whole), 1):
        try:
            is_json = url.lower().endswith(".jsonl")
            found += [json.loads(line) if is_json else line] if line.strip() else []
        except (ValueError, RecursionError):
            raise InputError(
                f"line {number} of {url} isn't JSON",
                'Write one "text" or one ["query", "passage"] on each line.',
            ) from None
    if not found:
        raise InputError(f"{url} holds no text", "Write one on each line.")
    return found


def _checked(number: int, text: Any, prompt: str) -> str | tuple[str, str]:
    if isinstance(text, str):
        return prompt + text
    if isinstance(text, list | tuple) and len(text) == 2 and all(isinstance(t, str) for t in text):
        return prompt + text[0], text[1]
    raise InputError(
        f"item {number} is {text!r:.60}, and not a text or a pair of texts",
        'Give a list like ["a", "b"], or for a reranker [["query", "passage"]].',
    )


def run_encoded(call: Call, every: sizes.Sizes, encoded: Sequence[Any]) -> Arrays:
    """The outputs that have one row for each text. Texts of like lengths share a call."""
    lengths = [len(each) for each in encoded]
    by_token = {name for length in every.largest.lengths for name in length.outputs}
    specs = [s for s in every.largest.outputs if s.name not in by_token and not s.errors]
    if not specs:
        raise InputError(
            "the model gives values for each token, and none for a whole text",
            "Tokenise the texts with assets/tokenizer.json, and give it their ids.",
        )
    order = sorted(range(len(encoded)), key=lengths.__getitem__, reverse=True)
    choices = _choices(every, lengths, order)
    calls = []
    for name, rows in sizes.cheapest_calls([lengths[n] for n in order], choices):
        inputs = _inputs(every.functions[name], [encoded[n] for n in order[rows]])
        made = call(name, inputs)
        calls.append((order[rows], {spec.name: made[spec.name] for spec in specs}))
    found = {}
    for spec in specs:
        found[spec.name] = whole = np.empty(
            (len(encoded), *(spec.static_shape or ())[1:]), spec.dtype
        )
        for numbers, own in calls:
            whole[numbers] = xla.to_host(own[spec.name])[: len(numbers)]
    return found


def _choices(
    every: sizes.Sizes, lengths: Sequence[int], order: Sequence[int]
) -> list[sizes.Choice]:
    """Texts share a call only if validation showed that they don't affect each other."""
    choices = []
    for name, function in every.functions.items():
        rows, tokens = function.inputs[0].static_shape or ()
        work = rows * tokens * (1 + tokens / _ATTENTION_TOKENS)
        if every.rows or rows == 1:
            choices.append(sizes.Choice(name, rows, tokens, work + every.call_tokens))
    if not choices or not every.largest.lengths:
        raise InputError(
            "the bundle takes texts only if they can be padded, which validation didn't show",
            "Convert the source again, validated. If its notes say that padding changes the "
            "answer, give it token ids of its exact shape.",
        )
    longest = max(each.tokens for each in choices)
    if order and (needed := lengths[order[0]]) > longest:
        raise padding.too_long(f"text {order[0] + 1} has {needed} tokens", needed, longest)
    if order and not lengths[order[-1]]:
        raise InputError(f"text {order[-1] + 1} has no tokens", "Leave it out.")
    return choices


def _inputs(function: StagedFunction, encoded: Sequence[Any]) -> Arrays:
    """Spare rows are copies of the last text."""
    [length], inputs = function.lengths, Arrays()
    for spec in function.inputs:
        array = np.full(spec.static_shape or (), length.inputs[spec.name], spec.dtype)
        for row, each in zip(array, encoded, strict=False):
            row[: len(each)] = getattr(each, _FIELDS[spec.name])
        array[len(encoded) :] = array[len(encoded) - 1]
        inputs[spec.name] = arguments.conformed(spec, array)
    return inputs
