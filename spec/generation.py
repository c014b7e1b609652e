"""What a language model's bundle holds beside `forward`, and the names that it goes by."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from pydantic import Field

from hloflow.spec.signature import Record, TensorSpec
from hloflow.spec.wiring import Role, StagedFunction, parts

FORWARD, PREFILL, DECODE = "forward", "prefill", "decode"
"""The names that a checkpoint's functions are given. What each is for is its `role`."""

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"

SEEDS, GAINS = "seed.token", "seed.gain"
"""In a late case, for each earlier slot: whose key and value it holds, and the value's gain."""

SHORT_CASE, SHORT_TOKENS = "short", 16
"""The text that validation takes through every layer, and the tokens of that and of a late case."""

SHORT = 128
"""The default length, unless a model gets chunks. Then it is that of its whole-text functions."""

STATE_SAMPLE = 1 << 14
"""About how many elements of a recurrent state the reference reports: every nth row of it."""

TOKENIZER, TEMPLATE, TOKENS = "tokenizer.json", "chat_template.jinja", "tokens.json"
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
TOOL_TEMPLATE = "tool_use.jinja"
"""Files under `assets/`."""

SOURCE_TOOL_TEMPLATE = f"additional_chat_templates/{TOOL_TEMPLATE}"

SOURCE_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
    *(TEMPLATE, "chat_template.json", SOURCE_TOOL_TEMPLATE, GENERATION_CONFIG),
)
"""The files of a checkpoint that those are made from."""

PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("normalizer.json", "sentencepiece.bpe.model", "spm.model", "tekken.json"),
)
"""What other tools prepare a model's inputs with, and we don't read."""

AS_SAVED = "source"
"""The folder under `assets/` that keeps a checkpoint's tokenizer and processor files unchanged."""

ENCODER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""Where sentence-transformers keeps its transformer's settings. Old releases used the others."""


class Tokens(Record):
    """`assets/tokens.json`."""

    stop: tuple[int, ...] = ()
    """The ids that end a text."""
    special: dict[str, str] = Field(default_factory=dict)
    """What a chat template may refer to, such as `bos_token`."""


class Assets(Protocol):
    """A bundle, or what will be one."""

    @property
    def root(self) -> str: ...

    def asset(self, name: str) -> bytes | None: ...


def json_asset(bundle: Assets, name: str) -> dict[str, Any]:
    """The fields of a file that needn't be there."""
    return dict(json.loads(bundle.asset(name) or b"{}"))


def named_template(settings: Mapping[str, Any], name: str) -> str | None:
    """From a tokenizer's settings, which hold a default template or several by name."""
    found = settings.get("chat_template")
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    template = (found if isinstance(found, dict) else {"default": found}).get(name)
    return template if isinstance(template, str) else None


def predicts_text(functions: Mapping[str, Any], asset: Callable[[str], bytes | None]) -> bool:
    """Whether the main function gives a causal language model's logits. It may not be cut yet."""
    config = json.loads(asset("config.json") or b"{}")
    names = map(str, config.get("architectures") or ())
    causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    logits = any(spec.name == LOGITS for spec in next(iter(functions.values())).outputs)
    return logits and (causal or generates(parts(functions)[0]))


def with_role(functions: Mapping[str, Any], role: Role) -> str:
    """The name of the first function that has it."""
    return next(name for name, function in functions.items() if function.role == role)


def generates(functions: Mapping[str, Any]) -> bool:
    return {"prefill", "decode"} <= {function.role for function in functions.values()}


class DecoderStep(NamedTuple):
    """A function that takes some `tokens` into a cache of so many `slots`, in place."""

    name: str
    tokens: int
    slots: int

    @classmethod
    def long(cls, tokens: int, slots: int) -> DecoderStep:
        return cls(f"chunk.{tokens}.{slots}" if tokens > 1 else f"{DECODE}.{slots}", tokens, slots)


def steps(functions: Mapping[str, StagedFunction]) -> list[DecoderStep]:
    """Each traced `decode` and `chunk` of the first batch size: fewest slots, then most tokens."""
    found = (
        DecoderStep(name, function.sizes["tokens"], function.sizes["slots"])
        for name, function in parts(functions)[0].items()
        if function.role in ("chunk", "decode") and not function.text
    )
    return sorted(found, key=lambda step: (step.slots, -step.tokens))


def long_steps(functions: Mapping[str, StagedFunction]) -> list[DecoderStep]:
    """Those that reach past the end of `forward`. Only a bundle with chunks has any."""
    return steps(functions)[1:]


def short_function(functions: Mapping[str, StagedFunction]) -> str:
    """The cheapest for a few tokens: the smallest chunk, or else the main function."""
    chunks = (step for step in steps(functions) if step.tokens >= SHORT_TOKENS)
    smallest = min(chunks, key=lambda step: (step.tokens, step.slots), default=None)
    return smallest.name if smallest else next(iter(functions))


def context_length(functions: Mapping[str, StagedFunction]) -> int | None:
    """The most tokens that a language model's cache holds."""
    described = (function.text.context for function in functions.values() if function.text)
    return max((*(step.slots for step in steps(functions)), *described), default=None)


def with_length(function: StagedFunction, length: int) -> StagedFunction:
    """The signature that `forward` or `prefill` has as a loop over chunks."""
    carried = function.carried

    def longer(spec: TensorSpec) -> TensorSpec:
        if spec.name in carried:
            return carried[spec.name].with_slots(spec, length)
        return spec.replace(shape=(spec.shape[0], length, *spec.shape[2:]))

    inputs, outputs = (tuple(map(longer, specs)) for specs in (function.inputs, function.outputs))
    sizes = function.sizes | {"tokens": length, "slots": length}
    return function.replace(inputs=inputs, outputs=outputs, sizes=sizes)


def cache_values(functions: Mapping[str, StagedFunction]) -> dict[str, str]:
    """For each tensor of the cache, the value of `prefill`'s stages that it is."""
    prefill = functions[with_role(functions, "prefill")]
    return {name: prefill.values[name] for name in prefill.carried}


def decode_turns(
    functions: Mapping[str, StagedFunction], step: str
) -> tuple[list[int], dict[str, int]]:
    """How a step keeps pace with `prefill`, by the numbers of `prefill`'s stages.

    First, after which each of its stages can run. Then, after which each tensor of the cache is
    no longer needed by either function.
    """
    prefill, cache = functions[with_role(functions, "prefill")], cache_values(functions)
    made = {s.name: number for number, stage in enumerate(prefill.stages) for s in stage.outputs}
    last_use = {value: made[value] for value in cache.values()}
    for number, stage in enumerate(prefill.stages):
        last_use.update({a.name: number for a in stage.arguments if a.name in cache})
    turns, turn = [], 0
    for number, stage in enumerate(functions[step].stages):
        used = [n for n in (*(a.name for a in stage.arguments), *stage.makes) if n in cache]
        turn = max(turn, min(number, len(prefill.stages) - 1), *(made[cache[n]] for n in used))
        turns.append(turn)
        for name in (*used, *(cache[name] for name in used)):
            last_use[name] = max(turn, last_use.get(name, 0))
    return turns, last_use
