"""Which folders and files a Hugging Face model is read from. Nothing here imports a framework.

The reader and a job's fingerprint both start from `locate`, so that they mean the same files.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from hloflow.spec.errors import InputError
from hloflow.spec.generation import ENCODER_FILES, PROCESSOR_FILES, SOURCE_FILES, TOKENIZER
from hloflow.spec.options import Options, is_named
from hloflow.spec.text_files import MOST_SAVED_BYTES, one_value_each
from hloflow.storage import hub
from hloflow.storage.checkpoints import distributed
from hloflow.storage.checkpoints.table import weight_map
from hloflow.storage.formats.safetensors_format import refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo

CONFIG, ADAPTER_CONFIG, MODULES = "config.json", "adapter_config.json", "modules.json"
SENTENCE_SETTINGS = "config_sentence_transformers.json"

_LOOSE_WEIGHTS = re.compile(
    r"(?!medusa|mtp|draft)(.*(head|score|classifier|projector|lora|adapter).*)"
    r"\.(safetensors|bin|pth?)"
)


@dataclass(frozen=True)
class ModelFolders:
    """The places that a model comes from."""

    folders: tuple[str, ...]
    """Each folder that may hold settings, the latest training first: adapter, fine-tune, base."""
    folder: str
    """The one whose config describes the model."""
    weights: str
    """A folder, a weights file or an index."""
    adapter: str | None
    """A folder with a LoRA adapter."""
    modules: str | None
    """A folder whose `modules.json` says what sentence-transformers does with the model."""
    trust_remote_code: bool


def read_text(url: str) -> str:
    """A small text file, less any byte-order mark."""
    content = files.read_limited(files.require(url).url, MOST_SAVED_BYTES, "a file of settings")
    refuse_lfs_pointer(url, content)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{url} isn't UTF-8 text: {error}", "Save it as UTF-8.") from None


def parse_json(text: str, url: str, kind: type = dict) -> Any:
    # A vocabulary may list a token twice, and people don't edit those.
    listing = url.endswith((f"/{TOKENIZER}", "/vocab.json", "/added_tokens.json"))
    try:
        parsed = json.loads(
            text, object_pairs_hook=None if listing else partial(one_value_each, url)
        )
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{url} isn't valid JSON: {error}", "Correct it, or download or save it again."
        ) from None
    if not isinstance(parsed, kind):
        noun = "an object" if kind is dict else "a list"
        raise InputError(f"{url} doesn't hold {noun}", "Download or save it again.")
    return parsed


def read_json(folder: str, name: str, kind: type = dict) -> Any:
    url = files.join(folder, name)
    return parse_json(read_text(url), url, kind)


def read_settings(folder: str, name: str) -> dict[str, Any]:
    """The fields of a JSON file that needn't be there."""
    return dict(read_json(folder, name)) if has(folder, name) else {}


def has(folder: str, name: str) -> bool:
    return files.stat(files.join(folder, name)) is not None


def is_model_folder(url: str) -> bool:
    return files.scheme(url) == "hf" or any(has(url, n) for n in (CONFIG, ADAPTER_CONFIG, MODULES))


def is_adapter(url: str) -> bool:
    return not files.stat(url) and has(url, ADAPTER_CONFIG)


def holds_model(folder: str) -> bool:
    return has(folder, CONFIG) and any(has(folder, name) for name in hub.WEIGHT_FILES)


def base_model(adapter: str) -> str:
    """Where the model that an adapter was trained on is: beside it, at a path, or on the hub."""
    if holds_model(adapter):
        return adapter
    config = read_json(adapter, ADAPTER_CONFIG)
    name = str(config.get("base_model_name_or_path") or "")
    if name:
        beside = [] if files.is_remote(adapter) else [adapter, os.path.dirname(adapter)]
        for place in (name, *(os.path.join(start, name) for start in beside)):
            if has(files.absolute(place), CONFIG):
                return files.absolute(place)
        if hub.is_name(name):
            return hub.resolve(f"{name}@{config['revision']}" if config.get("revision") else name)
    raise InputError(
        f"the base model of the adapter {adapter} isn't there: "
        + (f"it is given as {name}" if name else f"{ADAPTER_CONFIG} names none"),
        "Name the base model's folder with --checkpoint.",
    )


def listed_modules(folder: str) -> list[tuple[str, str]]:
    """The type and the folder of each entry of `modules.json`, in running order."""
    url = files.join(folder, MODULES)
    listed = []
    for entry in read_json(folder, MODULES, list):
        if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
            raise InputError(f"{url} lists a module with no type", "Save the model again.")
        path = str(entry.get("path") or "")
        listed.append((entry["type"], _below(folder, path, url) if path else folder))
    if not listed:
        raise InputError(f"{url} lists no modules", "Save the model again.")
    return listed


def _below(folder: str, path: str, named_by: str) -> str:
    if path.startswith("/") or ".." in path.split("/") or set(path) & set("\\:\0"):
        raise InputError(
            f"{named_by} names {path!r}, which is outside its folder",
            "Get the model from a source you trust.",
        )
    return files.join(folder, path).rstrip("/")


def _describes_model(folder: str) -> bool:
    """Trainers keep settings of their own under that name too, with no `model_type`."""
    return "model_type" in read_settings(folder, CONFIG)


def locate(source: str, options: Options) -> ModelFolders:
    """An adapter may be the source, which then names its base model, or the `checkpoint`.

    What a checkpoint's own folder says of its model wins over what the source says.
    """
    weights = options.checkpoint and files.absolute(options.checkpoint)
    tuned = weights and (weights.rpartition("/")[0] if files.stat(weights) else weights)
    adapter, places = None, [tuned, source]
    if is_adapter(source):
        named = tuned and _describes_model(tuned)
        adapter, places = source, [source, tuned, None if named else base_model(source)]
    elif weights and is_adapter(weights):
        adapter, weights = weights, weights if holds_model(weights) else None
    elif tuned and tuned != weights and not _describes_model(tuned):
        places = [source]  # A lone file may lie among any others.
    folders = list(dict.fromkeys(filter(None, places)))

    # sentence-transformers may keep its transformer in a folder of its own.
    owners = {each: each for each in folders}
    for each in (each for each in folders if has(each, MODULES) and not has(each, CONFIG)):
        if has(inner := listed_modules(each)[0][1], CONFIG):
            owners[inner] = each
            weights = inner if weights == each else weights
    folders = [inner for each in folders for inner, owner in owners.items() if owner == each]

    newer = [] if is_named(CONFIG, options.leave_out) else folders[:-1]
    folder = next(filter(_describes_model, newer), folders[-1])
    listing = (owners[each] for each in folders[: folders.index(folder) + 1])
    modules = next((each for each in listing if has(each, MODULES)), None)
    return ModelFolders(
        folders=tuple(folders),
        folder=folder,
        weights=_named_weights(weights or folders[-1]),
        adapter=adapter,
        modules=None if is_named(MODULES, options.leave_out) else modules,
        trust_remote_code=options.trust_remote_code,
    )


def _named_weights(url: str) -> str:
    """A config may name its weights file, which transformers then reads in place of the usual."""
    name = None if files.stat(url) else read_settings(url, CONFIG).get("transformers_weights")
    return _below(url, str(name), files.join(url, CONFIG)) if name else url


def weights_entry(url: str, names: tuple[str, ...] = hub.WEIGHT_FILES) -> FileInfo | None:
    """The file or index that transformers would open, or else a distributed checkpoint's."""
    candidates = (files.stat(each) for each in (url, *(files.join(url, n) for n in names)))
    found = next(filter(None, candidates), None)
    return found or (distributed.find_entry(url) if names == hub.WEIGHT_FILES else None)


def files_behind(entry: FileInfo) -> list[FileInfo]:
    """The shards that an index names, or the files of a distributed checkpoint."""
    if distributed.is_entry(entry):
        return list(distributed.files_of(entry).values())
    shards = set(weight_map(entry).values()) if entry.url.endswith(".json") else ()
    urls = (files.join(entry.url.rpartition("/")[0], shard) for shard in shards)
    return list(filter(None, map(files.stat, urls)))


def loose_weights(source: ModelFolders) -> Iterator[FileInfo]:
    """Files beside the model's own whose names say that they hold a trained part of it."""
    own = {source.weights, *(files.join(source.adapter or "", n) for n in hub.ADAPTER_FILES)}
    for folder in dict.fromkeys(filter(None, (source.adapter, source.weights))):
        for name in () if files.stat(folder) else sorted(files.top_level(folder)):
            url = files.join(folder, name)
            if _LOOSE_WEIGHTS.fullmatch(name) and url not in own and (file := files.stat(url)):
                yield file


def files_read(source: ModelFolders) -> list[FileInfo]:
    """Every file that reading the model may open, but for the hub's, which a commit pins."""
    small = (CONFIG, ADAPTER_CONFIG, MODULES, SENTENCE_SETTINGS, *ENCODER_FILES, *SOURCE_FILES)
    folders = [folder for folder in source.folders if files.scheme(folder) != "hf"]
    urls = [files.join(folder, name) for folder in folders for name in (*small, *PROCESSOR_FILES)]
    for folder in folders if source.trust_remote_code else ():
        urls += (files.join(folder, n) for n in files.top_level(folder) if n.endswith(".py"))
    stores = [(source.weights, hub.WEIGHT_FILES), (source.adapter, hub.ADAPTER_FILES)]
    if source.modules in folders:
        for _, folder in listed_modules(source.modules)[1:]:
            urls.append(files.join(folder, CONFIG))
            stores.append((folder, hub.WEIGHT_FILES))
    read = list(filter(None, map(files.stat, urls)))
    for place, names in stores:
        if place and files.scheme(place) != "hf" and (entry := weights_entry(place, names)):
            read += [entry, *files_behind(entry)]
    return [*read, *(loose_weights(source) if folders else ())]
