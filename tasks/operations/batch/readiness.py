"""Whether a checkpoint is still being written, judged by its index and its files' lengths.

Age never shows that one is whole: a copy keeps old times, and a stalled upload is old too.
"""

from __future__ import annotations

import json
import posixpath
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress

from hloflow.spec.errors import InputError, first_line
from hloflow.spec.generation import SOURCE_FILES
from hloflow.spec.manifest import MANIFEST
from hloflow.spec.options import ZEROS
from hloflow.spec.text_files import MOST_SAVED_BYTES
from hloflow.storage.bundle.folder import STATE
from hloflow.storage.checkpoints import distributed
from hloflow.storage.formats.safetensors_format import MAX_HEADER_BYTES, read_header
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.hub import WEIGHT_FILES
from hloflow.storage.tensors.holes import hole_at_the_end
from hloflow.tasks.base.locate.inventory import is_torch_xla
from hloflow.tasks.base.locate.model_folder import ADAPTER_CONFIG, CONFIG, MODULES, listed_modules

GRACE_SECONDS = 600
"""How long a new checkpoint is given to get the tokenizer that the one before it has."""

_CONFIGS = (CONFIG, ADAPTER_CONFIG)
_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
_OTHER_WEIGHTS = re.compile(r".*\.(msgpack|h5|keras|gguf|onnx)|(consolidated.*|model)\.(pth?|ckpt)")
"""Not read as a checkpoint. A folder that has only these is refused, and not waited for."""
_NUMBERED = re.compile(r"(.*-)\d+(-of-(\d+)\.\w+)")
_WHOLE_MODEL = ("model.safetensors", "pytorch_model.bin")
_MODULE_HAS_WEIGHTS = {"Transformer": True, "Dense": True, "Pooling": False}
"""The modules of sentence-transformers that save a config."""


def unfinished(url: str, *, needs_weights: bool = True, needs_config: bool = True) -> str | None:
    """Why the checkpoint isn't whole yet; None if it is, or if waiting wouldn't help."""
    if files.scheme(url) == "hf":
        return None
    if file := files.stat(url):
        return _too_short(file)
    listed = files.list_files(url)
    if MANIFEST in listed:
        return None
    if any(path.startswith(f"{STATE}/") for path in listed):
        return "its bundle has no manifest yet"
    if is_torch_xla(listed):
        modules = (f"{p.removesuffix('.meta')}.bytecode" for p in listed if p.endswith(".meta"))
        return next((f"it has no {path} yet" for path in modules if path not in listed), None)
    present = {name: file for name, file in listed.items() if "/" not in name}
    weights = [name for name in present if _WEIGHTS.fullmatch(name)]
    tiled = not any(name in present for name in WEIGHT_FILES) and _has_tiles(listed)
    if tiled and (cause := _unfinished_tiles(url, listed)):
        return cause
    documents = {}
    for name in present:
        if name in (*_CONFIGS, MODULES) or name.endswith(".index.json"):
            try:
                data = files.read_limited(present[name].url, MOST_SAVED_BYTES, "a file of settings")
                documents[name] = json.loads(data)
            except (ValueError, RecursionError) as error:
                return f"{name} is cut short" if _ends_early(error) else None
    # transformers reads a whole model's file first, and leaves older shards beside it.
    whole = [name for name in _WHOLE_MODEL if name in present][:1]
    indexed = [] if whole else sorted(_indexed_shards(documents))
    for name in whole or indexed or weights:
        if name not in listed:
            return f"its index names {name}, which isn't there yet"
        if cause := _too_short(listed[name]):
            return cause
    configured = any(name in present for name in _CONFIGS)
    if tiled:
        return "it has no config.json yet" if needs_config and not configured else None
    if not whole and not indexed and configured and any(map(_NUMBERED.fullmatch, weights)):
        return "its shards have no index yet"
    other_format = any(map(_OTHER_WEIGHTS.fullmatch, present))
    if configured and needs_weights and not (weights or indexed or other_format):
        return "it has a config and no weights yet"
    if MODULES in present:
        return _unfinished_module(url, configured, needs_weights)
    if needs_config and not configured and (weights or indexed or not present):
        return "it has no config.json yet"
    return None


def _has_tiles(listed: Iterable[str]) -> bool:
    names = (name for folder, name in map(posixpath.split, listed) if folder in distributed.FOLDERS)
    return any(name.endswith(distributed.DATA) or distributed.SHARD.match(name) for name in names)


def _unfinished_tiles(url: str, listed: Mapping[str, FileInfo]) -> str | None:
    """A trainer writes the metadata last, but a copy may bring the files in any order."""
    shards = (f for path, f in listed.items() if distributed.SHARD.match(posixpath.basename(path)))
    if cause := next(filter(None, map(_too_short, shards)), None):
        return cause
    try:
        if not (entry := distributed.find_entry(url)):
            return f"its tiles have no {distributed.METADATA} yet"
        distributed.read_distributed(entry)
    except InputError as error:
        return first_line(error) if error.details.get("incomplete") else None
    return None


def ends_in_zeros(read: Iterable[FileInfo]) -> str | None:
    """A download may give a file its full length first, and then fill it."""
    for file in (file for file in read if file.url.endswith(".safetensors")):
        with suppress(InputError):  # Its conversion will say what else is wrong.
            if cause := hole_at_the_end(read_header(file)):
                name = posixpath.basename(file.url)
                return f"{name} isn't filled yet: {cause}. If that is meant, allow {ZEROS}"
    return None


def lagging(url: str, before: str) -> str | None:
    """What a checkpoint still lacks, of the files for text that its run's previous one has."""
    if posixpath.dirname(url) != posixpath.dirname(before) or files.stat(url) or files.stat(before):
        return None
    if absent := sorted(files.top_level(before).intersection(SOURCE_FILES) - files.top_level(url)):
        return f"it has no {absent[0]} yet, and {posixpath.basename(before)} has one"
    return None


def _unfinished_module(url: str, configured: bool, needs_weights: bool) -> str | None:
    """A sentence-transformers model keeps its modules, at times its transformer too, in folders."""
    for kind, folder in listed_modules(url):
        if (weighted := _MODULE_HAS_WEIGHTS.get(kind.rpartition(".")[2])) is None:
            continue
        if folder == url:
            if not configured:
                return "it has no config.json yet"
        elif cause := unfinished(folder, needs_weights=weighted and needs_weights):
            return f"its module {folder.removeprefix(f'{url}/')} isn't whole: {cause}"
    return None


def _ends_early(error: Exception) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or "}" not in error.doc[error.pos :]


def _indexed_shards(documents: dict[str, object]) -> set[str]:
    for name in sorted(documents):  # safetensors' index comes before PyTorch's.
        index = documents[name]
        if isinstance(index, dict) and isinstance(placed := index.get("weight_map"), dict):
            return set(map(str, placed.values()))
    return set()


def _too_short(file: FileInfo) -> str | None:
    name = file.url.rpartition("/")[2]
    if not _WEIGHTS.fullmatch(name):
        return None
    head = _read(file, 0, 9)
    if len(head) < 9:
        return f"{name} has only {file.size} bytes"
    if not any(head):
        return f"{name} starts with zeros"
    if name.endswith(".bin"):
        with files.open_read(file.url) as reader:  # A zip file's directory is written last.
            cut = head.startswith(b"PK") and not zipfile.is_zipfile(reader)
        return f"{name} is cut short" if cut else None
    needed = 8 + int.from_bytes(head[:8], "little")
    if head[8:] != b"{" or needed > MAX_HEADER_BYTES:
        return None
    if needed <= file.size:
        try:
            entries = json.loads(_read(file, 8, needed - 8)).items()
            needed += max(e["data_offsets"][1] for key, e in entries if key != "__metadata__")
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
    return f"{name} has {file.size} of its {needed} bytes" if file.size < needed else None


def _read(file: FileInfo, offset: int, length: int) -> bytes:
    """Just these bytes: a buffered reader would fetch tensors from an object store too."""
    buffer = bytearray(min(length, file.size - offset))
    files.read_into(file.url, offset, memoryview(buffer))
    return bytes(buffer)
