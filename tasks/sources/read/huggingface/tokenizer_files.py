"""A checkpoint's tokenizer, chat template and stop tokens, in the forms that `generate` reads."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hloflow.spec.errors import InputError
from hloflow.spec.generation import (
    GENERATION_CONFIG,
    SOURCE_FILES,
    SOURCE_TOOL_TEMPLATE,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENS,
    TOOL_TEMPLATE,
    Tokens,
    named_template,
)
from hloflow.spec.options import is_named
from hloflow.spec.text_files import MOST_SAVED_BYTES
from hloflow.storage.formats.safetensors_format import refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.tasks.base.locate.model_folder import CONFIG, ModelFolders, has, parse_json, read_text
from hloflow.tasks.base.model import ReadRequest
from hloflow.tasks.sources.read.huggingface.sentence_modules import encoder_settings
from hloflow.tasks.sources.read.huggingface.stored_tokenizer import (
    NotExpressibleError,
    stored_tokenizer,
)

_OWN_GENERATE = "custom_generate/generate.py"
_VOCABULARIES = (TOKENIZER, "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class _File:
    url: str
    content: bytes
    fields: dict[str, Any]
    """What a JSON file holds."""


Files = Mapping[str, _File]


def text_assets(
    source: ModelFolders, config: Mapping[str, Any], request: ReadRequest, *, needed: bool
) -> tuple[dict[str, bytes], list[str]]:
    """Files for `assets/`, and notes. A tokenizer is `needed` by a bundle that generates."""
    patterns = request.options.leave_out
    if needed and source.trust_remote_code:
        _refuse_own_generate(source, patterns)
    names = [name for name in SOURCE_FILES if not is_named(name, patterns)]
    # A base's stop tokens don't hold for a fine-tune that has a config of its own.
    described = source.folders[: source.folders.index(source.folder) + 1]
    generation = next(
        (g for at in described if (g := _read(at, {GENERATION_CONFIG} & {*names}))), {}
    )
    found = _tokenizer_files(source.folders, [name for name in names if name != GENERATION_CONFIG])
    assets, notes = {name: file.content for name, file in generation.items()}, []
    settings = _fields(found, "special_tokens_map.json") | _fields(found, TOKENIZER_CONFIG)
    if vocabulary := next((found[name] for name in _VOCABULARIES if name in found), None):
        encoder = encoder_settings(source.modules) if source.modules and not needed else None
        try:
            contents = {name: file.content for name, file in found.items()}
            contents |= _own_code(found, source.trust_remote_code)
            assets[TOKENIZER], special = stored_tokenizer(contents, config, encoder, request.cache)
            settings |= special
        except ValueError as error:
            if (needed or TOKENIZER in found) and not isinstance(error, NotExpressibleError):
                flags = " ".join(f"--leave-out {name}" for name in _VOCABULARIES if name in found)
                raise InputError(
                    f"can't make a tokenizer from {vocabulary.url}: {error}",
                    f"Save it again with transformers, or pass {flags} for a bundle that takes "
                    "only token ids.",
                ) from None
            notes.append(f"The bundle takes token ids, and carries no tokenizer: {error}")
    if TOKENIZER in assets:
        assets |= (
            {TOKENIZER_CONFIG: found[TOKENIZER_CONFIG].content} if TOKENIZER_CONFIG in found else {}
        )
        if template := found[TEMPLATE].content if TEMPLATE in found else _template(settings, found):
            assets[TEMPLATE] = template
        if SOURCE_TOOL_TEMPLATE in found:
            assets[TOOL_TEMPLATE] = found[SOURCE_TOOL_TEMPLATE].content
    url = files.join(source.folder, CONFIG)
    places = [(file.url, file.fields) for file in generation.values()]
    places += [(url, dict(config)), (url, config.get("text_config") or {})]
    tokens = Tokens(stop=_stop_tokens(places), special=_special_tokens(settings))
    if tokens != Tokens():
        assets[TOKENS] = tokens.model_dump_json(indent=1).encode()
    return assets, notes


def saved_tokenizer(folders: Sequence[str], names: Sequence[str]) -> dict[str, bytes]:
    """The files that `text_assets` makes its tokenizer from, or none if there is no vocabulary."""
    found = _tokenizer_files(folders, names)
    return {n: file.content for n, file in found.items()} if found.keys() & _VOCABULARIES else {}


def _read(folder: str, names: Collection[str]) -> dict[str, _File]:
    """Those that are there. One that is damaged is an error, and never taken for an empty one."""
    found = {}
    for name in (name for name in names if has(folder, name)):
        url = files.join(folder, name)
        if name.endswith(".model"):
            content = files.read_limited(url, MOST_SAVED_BYTES, "a tokenizer")
            refuse_lfs_pointer(url, content)
            found[name] = _File(url, content, {})
        else:
            text = read_text(url)
            fields = parse_json(text, url) if name.endswith(".json") else {}
            found[name] = _File(url, text.encode(), fields)
    return found


def _tokenizer_files(folders: Sequence[str], names: Sequence[str]) -> Files:
    """Of the first folder with a vocabulary. A folder before it may replace single files."""
    found: dict[str, _File] = {}
    for folder in folders:
        older = _read(folder, [name for name in names if name not in found])
        if _template(_fields(found, TOKENIZER_CONFIG), found):
            older.pop(TEMPLATE, None)
        found |= older
        if found.keys() & _VOCABULARIES:
            break
    return found


def _fields(found: Files, name: str) -> dict[str, Any]:
    return found[name].fields if name in found else {}


def _stop_tokens(places: Sequence[tuple[str, Mapping[str, Any]]]) -> tuple[int, ...]:
    for url, fields in places:
        if (ids := fields.get("eos_token_id")) not in (None, []):
            stop = ids if isinstance(ids, list) else [ids]
            if any(type(each) is not int for each in stop):
                raise InputError(
                    f"eos_token_id in {url} is {json.dumps(ids)}",
                    "Write it as a token's number, or a list of them, with no quotes.",
                )
            return tuple(stop)
    return ()


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {n: v.get("content") if isinstance(v, dict) else v for n, v in sorted(named.items())}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template(settings: Mapping[str, Any], found: Files) -> bytes | None:
    """Older checkpoints keep it in a JSON file, perhaps as one of several by name."""
    places = (settings, _fields(found, "chat_template.json"))
    template = next(filter(None, (named_template(place, "default") for place in places)), None)
    try:
        return template.encode() if template else None
    except UnicodeEncodeError as error:  # JSON can spell half of a character.
        raise InputError(f"the chat template is damaged: {error}", "Save it again.") from None


def _own_code(found: Files, trusted: bool) -> dict[str, bytes]:
    """The Python files of a tokenizer that comes with its own class."""
    settings = _fields(found, TOKENIZER_CONFIG)
    named = settings.get("auto_map")
    if not (named.get("AutoTokenizer") if isinstance(named, dict) else named):
        return {}
    folder, kind = found[TOKENIZER_CONFIG].url.rpartition("/")[0], settings.get("tokenizer_class")
    if trusted:
        names = (name for name in files.top_level(folder) if name.endswith(".py"))
        return {name: files.read_bytes(files.join(folder, name)) for name in names}
    import transformers

    if kind and not any(hasattr(transformers, n) for n in (kind, kind.removesuffix("Fast"))):
        raise ValueError(
            f"its {kind} is code that comes with the checkpoint, which only --trust-remote-code "
            "runs."
        )
    return {}


def _refuse_own_generate(source: ModelFolders, patterns: Sequence[str]) -> None:
    """With its code trusted, transformers runs that file in place of its own `generate`."""
    if has(source.folder, _OWN_GENERATE) and not is_named(_OWN_GENERATE, patterns):
        raise InputError(
            f"{files.join(source.folder, _OWN_GENERATE)} generates text in a way of its own, "
            "which a bundle can't",
            "Pass --leave-out custom_generate to generate in the usual way, or --forward-only.",
        )
