"""The settings of one call of `generate`: the caller's, over the checkpoint's own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import pydantic

from hloflow.runtime.generate.sampling import ONLY_FOR_SAMPLING, Sampling
from hloflow.spec.errors import InputError
from hloflow.spec.generation import GENERATION_CONFIG, Assets, json_asset
from hloflow.spec.options import flag_of

_OWN_FLAGS = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
_NOT_TRANSFORMERS = ("seed", "stop", "default_new_tokens")
_APPLIED = Sampling.model_fields.keys() - {"default_new_tokens"}

_NOT_SUPPORTED: dict[str, tuple[str, Any]] = {
    "num_beams": ("beam search", 1),
    "penalty_alpha": ("contrastive search", 0),
    "dola_layers": ("DoLa decoding", None),
    "constraints": ("constrained search", None),
    "force_words_ids": ("constrained search", None),
    "guidance_scale": ("classifier-free guidance", 1),
    "watermarking_config": ("watermarking", None),
    "token_healing": ("token healing", False),
    "cache_implementation": ("a quantized KV cache", None),
    "max_time": ("a time limit", None),
    "num_return_sequences": ("several texts for one prompt", 1),
}
"""What each asks for, and the value that turns it off."""

ALL_OFF = dict.fromkeys(_NOT_SUPPORTED)
"""For a caller whose own request says how to decode, whatever the checkpoint prefers."""

NAMES = frozenset({*_APPLIED, *_NOT_SUPPORTED})

_LIBRARY_LENGTH = 20
"""transformers' own default `max_length`, which it used to write into every config."""


def resolve(bundle: Assets, given: Mapping[str, Any], stop_tokens: tuple[int, ...]) -> Sampling:
    """`given` has some of `NAMES`. None among them turns the checkpoint's setting off."""
    file, stored = _checkpoint_settings(bundle)
    stored["default_new_tokens"] = stored.pop("max_new_tokens", None)
    if given.keys() & {"max_length", "max_new_tokens"}:
        del stored["default_new_tokens"]
    asked = any(given.get(name) is not None for name in ONLY_FOR_SAMPLING)
    samples = given.get("do_sample", asked)
    if not samples or stored.get("temperature") == 0:
        unused = ("temperature",) if samples else ONLY_FOR_SAMPLING
        stored = {name: value for name, value in stored.items() if name not in unused}
    merged = {**stored, "eos_token_id": stop_tokens, "do_sample": samples, **given}
    values = {name: value for name, value in merged.items() if value is not None}

    for name, (what, off) in _NOT_SUPPORTED.items():
        if values.get(name, off) != off and not (name == "penalty_alpha" and samples):
            raise InputError(
                f"{'the call' if name in given else file} sets {name} to "
                f"{values[name]!r:.60}, and hloflow can't generate with {what}",
                f"To generate without it, pass --set {name}={json.dumps(off)}.",
            )
    try:
        return Sampling(**values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    name, cause = str(problem["loc"][0]), problem["msg"].replace("Input should", "it should")
    if name in given:
        called = flag_of(name) if name in _OWN_FLAGS else name
        raise InputError(f"{called} can't be {given[name]!s:.60}: {cause}")
    key = "max_new_tokens" if name == "default_new_tokens" else name
    raise InputError(
        f"{key} in {file} can't be {values[name]!r:.60}: {cause}",
        f"Correct it and convert again, or pass --set {key}=VALUE.",
    )


def _checkpoint_settings(bundle: Assets) -> tuple[str, dict[str, Any]]:
    """transformers takes them from the model's config only if they have no file of their own."""
    name = GENERATION_CONFIG if bundle.asset(GENERATION_CONFIG) else "config.json"
    fields = json_asset(bundle, name)
    inner = fields.get("text_config") if name != GENERATION_CONFIG else None
    found = {
        key: value
        for part in (inner or {}, fields)
        for key, value in part.items()
        if key in NAMES and key not in _NOT_TRANSFORMERS and value is not None
    }
    if found.get("max_length") == _LIBRARY_LENGTH:
        del found["max_length"]
    if found.get("cache_implementation", "quantized") != "quantized":
        del found["cache_implementation"]  # The others all give the same text.
    return f"the bundle's {name}", found
