"""Whether a model can read a text, and the text's tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.errors import InputError, first_line
from hloflow.spec.generation import TOKENIZER, Assets, predicts_text
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.base.model import Function
from hloflow.tasks.base.process import child
from hloflow.tasks.base.text.documents import EVALUATION, EvalText

FEWEST_TOKENS = 16


@dataclass(frozen=True)
class SourceAssets:
    """The `Assets` of a source whose bundle isn't written yet."""

    root: str
    assets: Mapping[str, bytes] = field(repr=False)

    def asset(self, name: str) -> bytes | None:
        return self.assets.get(name)


def why_unmeasurable(
    functions: Mapping[str, Function | StagedFunction], source: Assets
) -> tuple[str, str] | None:
    """What the model lacks to be run on a text, and how to fix that. None if it lacks nothing."""
    if not predicts_text(functions, source.asset):
        return f"a causal language model's checkpoint, and {source.root} isn't one", "Leave it out."
    if not source.asset(TOKENIZER):
        return (
            f"a tokenizer, and {source.root} has none",
            "Save one beside the checkpoint (tokenizer.save_pretrained), and convert it again.",
        )
    return None


def require_measurable(
    functions: Mapping[str, Function | StagedFunction], source: Assets, flag: str = EVALUATION
) -> None:
    if why := why_unmeasurable(functions, source):
        raise InputError(f"{flag} needs {why[0]}", why[1])


def require_enough(source: Assets, text: EvalText, flag: str = EVALUATION) -> list[int]:
    """The text's tokens."""
    tokens = child.call(_tokens, source, text, flag, doing=f"reading {flag}")
    if len(tokens) < FEWEST_TOKENS:
        raise InputError(
            f"{flag} is too short: it needs {FEWEST_TOKENS} tokens, and has {len(tokens)}",
            "Give a longer text. Some thousands of tokens are best.",
        )
    return tokens


def _tokens(source: Assets, text: EvalText, flag: str) -> list[int]:
    tokenizer = Text(source)
    try:
        return [token for each in text.documents for token in tokenizer.encode(each, answered=True)]
    except InputError as error:
        if not text.built_in:
            raise
        cause = first_line(error).replace("the prompt", "the built-in text")
        raise InputError(cause, f"Pass text that it can encode with {flag}.") from None
