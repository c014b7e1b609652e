"""One `tokenizer.json` that gives the ids that the source's own library gives.

The source's file may not. transformers rebuilds parts of it, and sets the padding and truncation
anew for every call, so the file holds whatever the last call before saving left there.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hloflow.spec import digests
from hloflow.spec.generation import TOKENIZER, TOKENIZER_CONFIG
from hloflow.storage.cache import Cache
from hloflow.storage.code_digest import code_digest
from hloflow.tasks.base.locate.model_folder import CONFIG
from hloflow.tasks.sources.read.huggingface.export_cache import library_versions

Fields = Mapping[str, Any]

_SAMPLES = ("Hello, World! It's 12345.", " two  spaces,\ta tab\nand a line ", "Café 你好 🙂", "a")
_NO_LIMIT = 10**9
"""transformers gives a tokenizer that has no limit a larger one than this."""

_CALL_SETTINGS = ("max_length", "truncation", "padding", "pad_to_multiple_of", "padding_side")
_STRATEGIES = ("longest_first", "only_first", "only_second")


class NotExpressibleError(ValueError):
    """The library does something to a text that a `tokenizer.json` can't describe."""


def stored_tokenizer(
    contents: Mapping[str, bytes], config: Fields, encoder: Fields | None, cache: Cache
) -> tuple[bytes, dict[str, str]]:
    """The file, and the special tokens by name. A `ValueError` says why there can be none.

    `contents` are the source's files. Any Python among them is trusted, and is run. `encoder`
    holds sentence-transformers' settings, if the model is that library's.
    """
    from tokenizers import Tokenizer

    try:
        if TOKENIZER in contents and TOKENIZER_CONFIG not in contents and encoder is None:
            alone = Tokenizer.from_buffer(contents[TOKENIZER])
            if not (alone.padding or alone.truncation):
                return contents[TOKENIZER], {}
            return _for_plain_calls(alone).to_str().encode(), {}
        contents = {**contents, CONFIG: json.dumps(config).encode()}
        key = digests.digest_of(
            {name: digests.digest(content) for name, content in contents.items()},
            encoder,
            library_versions(),
            code_digest(__name__),
        )
        if not (entry := cache.get("exports", key)):
            cache.put("exports", key, entry := _as_the_library_has_it(contents, config, encoder))
    except NotExpressibleError:
        raise
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise ValueError(" ".join(str(error).split())[:200].rstrip(".") + ".") from None
    special, _, text = entry.partition(b"\n")
    same = TOKENIZER in contents and json.loads(text) == json.loads(contents[TOKENIZER])
    return contents[TOKENIZER] if same else text, json.loads(special)


def _as_the_library_has_it(
    contents: Mapping[str, bytes], config: Fields, encoder: Fields | None
) -> bytes:
    """A line with the special tokens, and then the tokenizer."""
    from tokenizers import Tokenizer

    loading = {} if encoder is None else _loading_arguments(encoder)
    loaded = _load(contents, loading)
    expected = {}
    for text in _SAMPLES:
        with suppress(Exception):  # A vocabulary needn't cover it.
            expected[text] = loaded(text)["input_ids"]
    if hasattr(loaded, "backend_tokenizer") or not _has_code(contents):
        stored = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    elif TOKENIZER in contents:
        stored = Tokenizer.from_buffer(contents[TOKENIZER])
    else:
        raise ValueError(f"its {type(loaded).__name__} is Python code, and has no {TOKENIZER}")
    _for_plain_calls(stored)
    for text, ids in expected.items():
        if stored.encode(text).ids != ids:
            raise ValueError(
                f"the Python code of its {type(loaded).__name__} gives other ids for {text!r} "
                f"than a {TOKENIZER} does"
            )
    if config.get("type_vocab_size") and "token_type_ids" not in loaded.model_input_names:
        _without_segments(stored)
    if encoder is not None:
        _for_sentences(stored, loaded, config, encoder)
    return f"{json.dumps(loaded.special_tokens_map)}\n{stored.to_str()}".encode()


def _without_segments(stored: Any) -> None:
    """The library gives the model no segments, so it takes a pair's second text as the first's."""
    from tokenizers import processors

    pair, special = stored.encode("a", "a"), dict[str, tuple[str, int]]()
    if not any(pair.type_ids):
        return

    def template(encoded: Any) -> list[str]:
        pieces = list[str]()
        for sequence, id_ in zip(encoded.sequence_ids, encoded.ids, strict=True):
            piece = f"id{id_}" if sequence is None else f"${'AB'[sequence]}"
            special.update({piece: (piece, id_)} if sequence is None else {})
            pieces += [f"{piece}:0"] * (sequence is None or f"{piece}:0" not in pieces)
        return pieces

    templates = template(stored.encode("a")), template(pair)
    stored.post_processor = processors.TemplateProcessing(*templates, list(special.values()))


def _has_code(contents: Mapping[str, bytes]) -> bool:
    return any(name.endswith(".py") for name in contents)


def _load(contents: Mapping[str, bytes], arguments: Fields) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        for name, content in contents.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        ours = {"trust_remote_code": _has_code(contents), "local_files_only": True}
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, **{**arguments, **ours})
        except Exception as error:
            raise ValueError(str(error).replace(folder, "the source")) from None


def _for_plain_calls(stored: Any) -> Any:
    stored.no_padding()
    stored.no_truncation()
    return stored


def _loading_arguments(encoder: Fields) -> dict[str, Any]:
    """What sentence-transformers loads the tokenizer with. Only plain values can't name a file."""
    given = encoder.get("tokenizer_args") or encoder.get("processor_kwargs") or {}
    for name, value in given.items():
        if not isinstance(value, int | None) and not name.endswith(("_side", "_token")):
            raise NotExpressibleError(f"sentence-transformers loads it with {name} {value}.")
    if other := encoder.get("tokenizer_name_or_path"):
        raise NotExpressibleError(f"sentence-transformers takes that of {other}.")
    if "message" in (encoder.get("modality_config") or {}):
        raise NotExpressibleError("sentence-transformers puts each text through a chat template.")
    limit = encoder.get("max_seq_length")
    return {**({} if limit is None else {"model_max_length": limit}), **given}


def _for_sentences(stored: Any, loaded: Any, config: Fields, encoder: Fields) -> None:
    """sentence-transformers may lower the case and add a prompt. It truncates and pads."""
    from tokenizers import normalizers

    if encoder.get("do_lower_case"):
        _normalise_first(stored, normalizers.Lowercase())
    _add_default_prompt(stored, encoder)
    processing = encoder.get("processing_kwargs") or {}
    call: dict[str, Any] = {"truncation": True, "padding": True}
    call |= {**(processing.get("text") or {}), **(processing.get("common") or {})}
    if unknown := sorted(call.keys() - {*_CALL_SETTINGS, "return_tensors", "logits_to_keep"}):
        raise NotExpressibleError(f"sentence-transformers calls it with {unknown[0]}.")
    limit, positions = loaded.model_max_length, _positions(config)
    if "model_max_length" not in _loading_arguments(encoder) and positions > 0:
        limit = min(limit, positions)
    limit = call.get("max_length") or limit
    if call["truncation"] in (True, *_STRATEGIES) and limit < _NO_LIMIT:
        strategy = _STRATEGIES[0] if call["truncation"] is True else call["truncation"]
        stored.enable_truncation(limit, strategy=strategy, direction=loaded.truncation_side)
    if call["padding"] in (True, "longest", "max_length") and loaded.pad_token is not None:
        stored.enable_padding(
            direction=call.get("padding_side") or loaded.padding_side,
            pad_id=loaded.pad_token_id,
            pad_type_id=loaded.pad_token_type_id,
            pad_token=loaded.pad_token,
            length=limit if call["padding"] == "max_length" else None,
            pad_to_multiple_of=call.get("pad_to_multiple_of"),
        )


def _add_default_prompt(stored: Any, encoder: Fields) -> None:
    """A text that starts with one of the model's prompts has had its own put there already."""
    from tokenizers import Regex, normalizers

    prompts = encoder.get("prompts") or {}
    if not (default := prompts.get(encoder.get("default_prompt_name"))):
        return
    if any(token.content in default for token in stored.get_added_tokens_decoder().values()):
        raise NotExpressibleError("sentence-transformers adds a prompt with a special token.")
    any_prompt = "|".join(map(re.escape, filter(None, prompts.values())))
    doubled = Regex(rf"\A{re.escape(default)}(?={any_prompt})")
    _normalise_first(stored, normalizers.Prepend(default), normalizers.Replace(doubled, ""))


def _normalise_first(stored: Any, *steps: Any) -> None:
    from tokenizers import normalizers

    after = [] if stored.normalizer is None else [stored.normalizer]
    stored.normalizer = normalizers.Sequence([*steps, *after])


def _positions(fields: Fields) -> int:
    """A config's class may have a default for it, or another name."""
    import transformers

    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        return int(fields.get("max_position_embeddings") or 0)
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(
        json.loads(json.dumps(fields))
    )
    return int(getattr(config, "max_position_embeddings", 0) or 0)
