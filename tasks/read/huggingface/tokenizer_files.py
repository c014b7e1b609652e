"""A checkpoint's tokenizer, chat template and stop tokens, in the forms that `generate` reads."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hloflow.spec import digests
from hloflow.spec.errors import InputError
from hloflow.spec.generation import SOURCE_FILES, TEMPLATE, TOKENIZER, TOKENS, Tokens
from hloflow.spec.options import is_named
from hloflow.storage.cache import Cache
from hloflow.storage.code_digest import code_digest
from hloflow.storage.formats.safetensors_format import refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.tasks.locate.model_folder import CONFIG, ModelFolders, has, parse_json, read_text
from hloflow.tasks.model import ReadRequest
from hloflow.tasks.read.huggingface.export_cache import library_versions

_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"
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
    names = [name for name in SOURCE_FILES if not is_named(name, patterns)]
    # A base's stop tokens don't hold for a fine-tune that has a config of its own.
    described = source.folders[: source.folders.index(source.folder) + 1]
    generation = next((g for at in described if (g := _read(at, {_GENERATION} & {*names}))), {})
    found = _tokenizer_files(source.folders, [name for name in names if name != _GENERATION])
    assets, notes = {name: file.content for name, file in generation.items()}, []
    settings = _fields(found, "special_tokens_map.json") | _fields(found, _SETTINGS)
    if vocabulary := next((found[name] for name in _VOCABULARIES if name in found), None):
        try:
            assets[TOKENIZER], special = _tokenizer(found, config, request.cache)
            settings |= special
        except ValueError as error:
            if needed or TOKENIZER in found:
                flags = " ".join(f"--leave-out {name}" for name in _VOCABULARIES if name in found)
                raise InputError(
                    f"can't make a tokenizer from {vocabulary.url}: {error}",
                    f"Save it again with transformers, or pass {flags} for a bundle that takes "
                    "only token ids.",
                ) from None
            notes.append(f"The bundle takes token ids, and carries no tokenizer: {error}")
    if TOKENIZER in assets:
        assets |= {_SETTINGS: found[_SETTINGS].content} if _SETTINGS in found else {}
        if template := found[TEMPLATE].content if TEMPLATE in found else _template(settings, found):
            assets[TEMPLATE] = template
    url = files.join(source.folder, CONFIG)
    places = [(file.url, file.fields) for file in generation.values()]
    places += [(url, dict(config)), (url, config.get("text_config") or {})]
    tokens = Tokens(stop=_stop_tokens(places), special=_special_tokens(settings))
    if tokens != Tokens():
        assets[TOKENS] = tokens.model_dump_json(indent=1).encode()
    return assets, notes


def _read(folder: str, names: Collection[str]) -> dict[str, _File]:
    """Those that are there. One that is damaged is an error, and never taken for an empty one."""
    found = {}
    for name in (name for name in names if has(folder, name)):
        url = files.join(folder, name)
        if name.endswith(".model"):
            refuse_lfs_pointer(url, content := files.read_bytes(url))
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
        if _template(_fields(found, _SETTINGS), found):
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
    older = _fields(found, "chat_template.json")
    template = settings.get("chat_template") or older.get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    try:
        return template.encode() if isinstance(template, str) else None
    except UnicodeEncodeError as error:  # JSON can spell half of a character.
        raise InputError(f"the chat template is damaged: {error}", "Save it again.") from None


def _tokenizer(
    found: Files, config: Mapping[str, Any], cache: Cache
) -> tuple[bytes, dict[str, str]]:
    """The tokenizer as transformers uses it, which its class and settings may have changed."""
    from tokenizers import Tokenizer

    try:
        if TOKENIZER in found and _SETTINGS not in found:
            Tokenizer.from_buffer(found[TOKENIZER].content)
            return found[TOKENIZER].content, {}
        contents = {name: file.content for name, file in found.items()}
        contents[CONFIG] = json.dumps(config).encode()
        key = digests.digest_of(
            {name: digests.digest(content) for name, content in contents.items()},
            library_versions(),
            code_digest(__name__),
        )
        if not (entry := cache.get("exports", key)):
            cache.put("exports", key, entry := _as_transformers_has_it(contents))
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise ValueError(" ".join(str(error).split())[:200].rstrip(".") + ".") from None
    special, _, text = entry.partition(b"\n")
    same = json.loads(text) == _fields(found, TOKENIZER)
    return found[TOKENIZER].content if same else text, json.loads(special)


def _as_transformers_has_it(contents: Mapping[str, bytes]) -> bytes:
    """A line with the special tokens, and then the tokenizer. No code of the source's is run."""
    import transformers

    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        for name, content in contents.items():
            Path(folder, name).write_bytes(content)
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:
            raise ValueError(str(error).replace(folder, "the source")) from None
    return f"{json.dumps(loaded.special_tokens_map)}\n{loaded.backend_tokenizer.to_str()}".encode()
