"""A checkpoint's tokenizer, chat template and stop tokens, in the forms that `generate` reads."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hloflow.spec import digests
from hloflow.spec.generation import SOURCE_FILES, TEMPLATE, TOKENIZER, TOKENS, Tokens
from hloflow.storage import files
from hloflow.storage.cache import Cache
from hloflow.tasks.read.pytorch.exported import library_versions
from hloflow.tasks.read.pytorch.source import CONFIG

_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"
_VOCABULARIES = (TOKENIZER, "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def text_assets(
    folders: Sequence[str], config: bytes, cache: Cache
) -> tuple[dict[str, bytes], list[str]]:
    """Files for `assets/`, and notes. The first of `folders` that has a tokenizer gives it."""
    listed = [_source_files(folder) for folder in dict.fromkeys(folders)]
    found = next((each for each in listed if each.keys() & _VOCABULARIES), {})
    generation = next((each[_GENERATION] for each in listed if _GENERATION in each), None)
    assets = {_GENERATION: generation} if generation else {}
    settings = _fields(found.get("special_tokens_map.json")) | _fields(found.get(_SETTINGS))
    notes = []
    if found:
        try:
            assets[TOKENIZER], special = _tokenizer({**found, CONFIG: config}, cache)
            settings |= special
        except ValueError as error:
            notes.append(f"The bundle has no tokenizer, since the source's can't be read: {error}")
    if TOKENIZER in assets:
        assets |= {_SETTINGS: found[_SETTINGS]} if _SETTINGS in found else {}
        if template := found.get(TEMPLATE) or _template(settings, found):
            assets[TEMPLATE] = template
    model = _fields(config)
    places = (_fields(generation), model, model.get("text_config"))
    tokens = Tokens(stop=_stop_tokens(places), special=_special_tokens(settings))
    if tokens != Tokens():
        assets[TOKENS] = tokens.model_dump_json(indent=1).encode()
    return assets, notes


def _source_files(folder: str) -> dict[str, bytes]:
    urls = {name: files.join(folder, name) for name in SOURCE_FILES}
    return {name: files.read_bytes(url) for name, url in urls.items() if files.stat(url)}


def _fields(text: bytes | None) -> dict[str, Any]:
    try:
        parsed = json.loads(text or b"{}")
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _stop_tokens(places: Sequence[Any]) -> tuple[int, ...]:
    for place in places:
        ids = place.get("eos_token_id") if isinstance(place, dict) else None
        if stop := [
            each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int
        ]:
            return tuple(stop)
    return ()


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {n: v.get("content") if isinstance(v, dict) else v for n, v in sorted(named.items())}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template(settings: Mapping[str, Any], found: Mapping[str, bytes]) -> bytes | None:
    """Older checkpoints keep it in a JSON file, perhaps as one of several by name."""
    template = (_fields(found.get("chat_template.json")) | dict(settings)).get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template.encode(errors="replace") if isinstance(template, str) else None


def _tokenizer(found: Mapping[str, bytes], cache: Cache) -> tuple[bytes, dict[str, str]]:
    """The tokenizer as transformers uses it, which its class and settings may have changed."""
    from tokenizers import Tokenizer

    cause = f"{TOKENIZER} is missing"
    if _SETTINGS in found or TOKENIZER not in found:
        key = digests.digest_of(
            {n: digests.digest(c) for n, c in found.items()}, library_versions()
        )
        try:
            entry = cache.get("exports", key) or _as_transformers_has_it(found)
        except Exception as error:  # Each tokenizer class fails in its own way.
            cause = str(error)
        else:
            cache.put("exports", key, entry)
            special, _, text = entry.partition(b"\n")
            same = _fields(text) == _fields(found.get(TOKENIZER))
            return found[TOKENIZER] if same else text, json.loads(special)
    if TOKENIZER in found:
        try:
            Tokenizer.from_buffer(found[TOKENIZER])
            return found[TOKENIZER], {}
        except Exception as error:  # The library raises nothing narrower.
            is_pointer = found[TOKENIZER].startswith(b"version https://git-lfs")
            cause = f"{TOKENIZER} is a Git LFS pointer" if is_pointer else f"{TOKENIZER}: {error}"
    raise ValueError(" ".join(cause.split())[:200].rstrip(".") + ".")


def _as_transformers_has_it(found: Mapping[str, bytes]) -> bytes:
    """A line with the special tokens, and then the tokenizer. No code of the source's is run."""
    import transformers

    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        for name, content in found.items():
            Path(folder, name).write_bytes(content)
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:
            raise ValueError(str(error).replace(folder, "the source")) from None
    return f"{json.dumps(loaded.special_tokens_map)}\n{loaded.backend_tokenizer.to_str()}".encode()
