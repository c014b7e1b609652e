"""What a language model's bundle holds beside `forward`, and the names that it goes by."""

from __future__ import annotations

from collections.abc import Mapping

from hloflow.spec.signature import Record
from hloflow.spec.wiring import StagedFunction

FORWARD, PREFILL, DECODE = "forward", "prefill", "decode"
IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"

TOKENIZER, TEMPLATE, TOKENS = "tokenizer.json", "chat_template.jinja", "tokens.json"
"""Files under `assets/`."""

SOURCE_FILES = (
    *(TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
    *(TEMPLATE, "chat_template.json", "generation_config.json"),
)
"""The files of a checkpoint that those are made from."""


class Tokens(Record):
    """`assets/tokens.json`."""

    stop: tuple[int, ...] = ()
    """The ids that end a text."""
    special: dict[str, str] = {}  # noqa: RUF012  (pydantic copies it)
    """What a chat template may refer to, such as `bos_token`."""


def generates(functions: Mapping[str, StagedFunction]) -> bool:
    """By the cache and not by names alone: an export's own function may be called `decode`."""
    named = all(name in functions and functions[name].cache for name in (PREFILL, DECODE))
    return named and FORWARD in functions and functions[FORWARD].stages == functions[PREFILL].stages
