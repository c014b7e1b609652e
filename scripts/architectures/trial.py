"""One architecture's tiny model: converted, validated, and compared with transformers' own text."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from hloflow.runtime import load
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.session import continuations, extend
from hloflow.spec.errors import first_line
from hloflow.spec.generation import generates
from hloflow.tasks.base.process import child
from scripts.architectures.table import CONVERTS, FAILS, GENERATES, UNBUILT
from scripts.architectures.tiny import END, tiny_model
from tests.pipeline import convert_directly

NEW_TOKENS = 8
_UNCACHED = "It gives transformers' tokens with `use_cache=False`. Its cache there changes them."
_ONE_SEQUENCE = "it needs --batch 1"


class Outcome(NamedTuple):
    result: str
    state: str = ""
    reason: str = ""


def their_tokens(model: Any, prompt: list[int], **settings: Any) -> list[int]:
    ids = torch.tensor([prompt])
    settings |= {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return made[0, len(prompt) :].tolist()


def our_tokens(loaded: Any, prompts: list[list[int]]) -> list[list[int]]:
    sampling = Sampling.model_validate({"max_new_tokens": NEW_TOKENS})
    texts = continuations(loaded.manifest, prompts, sampling)
    list(extend(loaded, texts))
    return [text.tokens for text in texts]


def uneven_prompts(context: int, batch: int) -> list[list[int]]:
    """The first leaves just room for the new tokens."""
    rng, longest = np.random.default_rng(0), context - NEW_TOKENS
    return [rng.integers(3, 100, longest // n).tolist() for n in range(1, batch + 1)]


def save_tiny(name: str, folder: Path, **settings: Any) -> Any:
    """Gives the model as transformers loads it from there."""
    model_class = getattr(transformers, name)
    model = tiny_model(model_class, **settings)
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return model_class.from_pretrained(folder, attn_implementation="eager")


def try_class(name: str, *, causal: bool, seq_len: int, batch: int, **options: Any) -> Outcome:
    """With a `dtype`, rounding may change a token, so validation alone judges the bundle."""
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        source, dest = Path(folder, "source"), Path(folder, "bundle")
        prompts = uneven_prompts(seq_len, batch)
        try:
            model = save_tiny(name, source)
            model(input_ids=torch.tensor([[*prompts[0], END]]))
            theirs = [their_tokens(model, prompt) for prompt in prompts] if causal else []
        except Exception as error:
            return Outcome(UNBUILT, reason=f"{type(error).__name__}: {first_line(error)}")
        try:
            convert_directly(source, dest, seq_len=seq_len, batch=batch, **options)
            loaded = load(dest)
        except Exception as error:
            return Outcome(FAILS, reason=first_line(error).replace(folder, ""))
        functions, notes = loaded.manifest.functions, loaded.manifest.notes
        if not generates(functions):
            reasons = (note.partition("chunks: ")[2] for note in notes if "only forward" in note)
            if _ONE_SEQUENCE not in (reason := next(reasons, "") if causal else ""):
                return Outcome(CONVERTS, reason=reason)
            alone = try_class(name, causal=causal, seq_len=seq_len, batch=1, **options)
            return alone._replace(reason=alone.reason or "It generates with `--batch 1` only.")
        held = {"ring" if each.ring else each.holds for each in functions["prefill"].state}
        state = ", ".join(sorted(held - {"values"}))
        if (ours := our_tokens(loaded, prompts)) == theirs or options.get("dtype"):
            return Outcome(GENERATES, state, next((n for n in notes if "in chunks" in n), ""))
        if ours == [their_tokens(model, prompt, use_cache=False) for prompt in prompts]:
            return Outcome(GENERATES, state, _UNCACHED)
        return Outcome(FAILS, state, f"It writes {ours}, and transformers {theirs}.")


def try_quietly(given: tuple[str, dict[str, Any]]) -> Outcome:
    """For a process of the sweep. It has imported the frameworks, so the steps all run in it."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    child.call = lambda function, *arguments, **_: function(*arguments)
    return try_class(given[0], **given[1])
