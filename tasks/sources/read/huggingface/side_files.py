"""The small files beside a checkpoint that other tools load, kept unchanged for an export."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from hloflow.spec.generation import (
    AS_SAVED,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    SOURCE_FILES,
)
from hloflow.spec.options import is_named
from hloflow.spec.text_files import MOST_SAVED_BYTES
from hloflow.storage.bundle.reader import is_bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.locate.model_folder import (
    CONFIG,
    MODULES,
    ModelFolders,
    has,
    listed_modules,
)
from hloflow.tasks.base.origin import SentencePipeline
from hloflow.tasks.sources.read.huggingface.tokenizer_files import saved_tokenizer


def side_files(
    source: ModelFolders, pipeline: SentencePipeline | None, leave_out: Sequence[str], text: bool
) -> dict[str, bytes]:
    """For `assets/`. The latest folder's file wins. A tokenizer is kept if it takes `text`."""
    folders = [_as_saved(folder) for folder in source.folders]
    wanted = [name for name in (*SOURCE_FILES, *PROCESSOR_FILES) if not is_named(name, leave_out)]
    found: dict[str, bytes] = {}
    for folder in reversed(folders):
        found |= _contents(folder, (name for name in wanted if name in PROCESSOR_FILES))
        if source.trust_remote_code:
            found |= _contents(folder, (n for n in files.top_level(folder) if n.endswith(".py")))
    if text:
        own = [name for name in wanted if name in SOURCE_FILES and name != GENERATION_CONFIG]
        found |= saved_tokenizer(folders, own)
    if pipeline and source.modules:
        found |= _sentence_modules(source.modules, pipeline)
    return {f"{AS_SAVED}/{name}": content for name, content in sorted(found.items())}


def _as_saved(folder: str) -> str:
    """A bundle's assets stand in for its source when it takes another checkpoint."""
    parent, _, name = folder.rpartition("/")
    saved = files.join(folder, AS_SAVED)
    return saved if name == "assets" and is_bundle(parent) and files.top_level(saved) else folder


def _contents(folder: str, names: Iterable[str]) -> dict[str, bytes]:
    urls = {name: files.join(folder, name) for name in names if has(folder, name)}
    return {n: files.read_limited(url, MOST_SAVED_BYTES, "settings") for n, url in urls.items()}


def _sentence_modules(folder: str, pipeline: SentencePipeline) -> dict[str, bytes]:
    """With the transformer at the top, and each later module in a folder of its step's name."""
    listed, paths = listed_modules(folder), ["", *(step.name for step in pipeline.steps)]
    entries = [
        {"idx": number, "name": str(number), "path": paths[number], "type": kind}
        for number, (kind, _) in enumerate(listed)
    ]
    found = {MODULES: json.dumps(entries, indent=2).encode()}
    for path, (_, place) in zip(paths[1:], listed[1:], strict=True):
        found |= {f"{path}/{name}": data for name, data in _contents(place, [CONFIG]).items()}
    return found
