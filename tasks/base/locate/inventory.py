"""The files that a job reads: no fewer, or a stale bundle is up to date, and no more, or a log
written beside a model looks like a change to it."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from contextlib import suppress

from hloflow.spec.errors import InputError
from hloflow.spec.manifest import MANIFEST
from hloflow.spec.options import CHECKPOINTS, PATH_OPTIONS, Options
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.checkpoints import distributed, orbax
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.tasks.base.locate import exports, model_folder
from hloflow.tasks.base.locate.model_folder import CONFIG

MODELOPT_SETTINGS = "hf_quant_config.json"
_SAFETENSORS = (".safetensors", ".safetensors.index.json")


def files_read(source: str, options: Options, alias: str | None = None) -> dict[str, FileInfo]:
    """Each is named by the option that gives it, or `source`, and then by its path below that.

    `alias` is another name for the checkpoint.
    """
    places = {"source": source} | {n: url for n in PATH_OPTIONS if (url := getattr(options, n))}
    read = [file for url in places.values() if (file := files.stat(url))]
    model = None
    if is_bundle(source):
        listed, own = files.list_files(source), Bundle.open(source).manifest.files
        read += (file for path, file in listed.items() if path == MANIFEST or path in own)
        if options.checkpoint and f"assets/{CONFIG}" in own:
            model = model_folder.locate(files.join(source, "assets"), options)
    elif not files.stat(source) and is_checkpoint(source):
        model = model_folder.locate(source, options)
    else:
        read += (*_of_export(source), *exports.described_files(source))
    if model:
        read += model_folder.files_read(model)
        if files.scheme(model.folder) != "hf":
            read += filter(None, [files.stat(files.join(model.folder, MODELOPT_SETTINGS))])
        others = (folder for folder in model.folders if files.scheme(folder) == "hf")
        read += (FileInfo(url, 0, url.partition("@")[2][:40]) for url in others)
    elif options.checkpoint:
        read += (f for n in CHECKPOINTS if n in places for f in _of_checkpoint(places[n]))
    folders = {role: url for role, url in places.items() if not files.stat(url)}
    named = {url: role for role, url in places.items() if role not in folders}
    for url, role in named.items():  # An index's shards and a file's config lie beside it.
        if role in ("source", *CHECKPOINTS) and posixpath.dirname(url) not in folders.values():
            folders[role] = posixpath.dirname(url)
    if model and model.folders[-1] not in folders.values():
        folders["base"] = model.folders[-1]
    if alias:
        folders[alias] = folders.pop("checkpoint")
    found = {named.get(file.url) or _name(file.url, folders): file for file in read}
    return dict(sorted(found.items()))


def _name(url: str, folders: dict[str, str]) -> str:
    """By the innermost folder that holds it."""
    holders = [(len(at), role) for role, at in folders.items() if f"{url}/".startswith(f"{at}/")]
    length, role = max(holders, default=(0, ""))
    return role + url[length:]


def _of_export(url: str) -> list[FileInfo]:
    """What is read of a SavedModel or torch_xla's folder. Another may be a model with no config."""
    if files.stat(url):
        return _of_export(posixpath.dirname(url)) if url.endswith("/saved_model.pb") else []
    listed = files.list_files(url)
    if "saved_model.pb" in listed:
        return [f for p, f in listed.items() if p == "saved_model.pb" or p.startswith("variables/")]
    if is_torch_xla(listed):
        return [f for p, f in listed.items() if p.startswith(("functions/", "data/", "constants/"))]
    modules = exports.export_files(url).values()
    return list(map(files.require, modules)) or _of_checkpoint(url)


def is_checkpoint(url: str) -> bool:
    """A folder of exports that has a description may hold its tokenizer's config too."""
    described = files.scheme(url) != "hf" and model_folder.has(url, exports.DESCRIPTION)
    return model_folder.is_model_folder(url) and not described


def _of_checkpoint(url: str) -> list[FileInfo]:
    if file := files.stat(url):
        return model_folder.files_behind(file)
    listed = files.list_files(url)
    if tree := orbax.find_tree(url, listed):
        inside = {f.url.removeprefix(f"{tree}/"): f for f in files.list_files(tree).values()}
        own = ("_METADATA", "manifest.ocdbt")
        return [file for path, file in inside.items() if "/" in path or path in own]
    read = [f for path, f in listed.items() if "/" not in path and path.endswith(_SAFETENSORS)]
    for index in [file for file in read if file.url.endswith(".json")]:
        with suppress(InputError):  # It may be half written, or not the one that is read.
            read += model_folder.files_behind(index)
    entry = distributed.find_entry(url)
    return [*read, *(model_folder.files_behind(entry) if entry else ())]


def is_torch_xla(paths: Iterable[str]) -> bool:
    """Whether a folder's files are what `save_as_stablehlo` writes."""
    return any(path.startswith("functions/") and path.endswith(".meta") for path in paths)
