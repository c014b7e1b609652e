"""A safetensors checkpoint as it comes: one file, or a folder with or without an index."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hloflow.spec.errors import InputError, some
from hloflow.storage.formats.safetensors_format import read_header, refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_HEADERS_AT_ONCE = 8

Tensor = TypeVar("Tensor", bound=LazyTensor)


def read_safetensors_checkpoint(url: str) -> dict[str, RawTensor]:
    """The tensors of a file, an index or a folder, by name.

    In a folder `model.safetensors` comes first, as it does for transformers, then an index, and
    only then whatever safetensors files are there.
    """
    if file := files.stat(url):
        return read_indexed(file, read_header) if url.endswith(".json") else read_header(file)
    if single := files.stat(files.join(url, SINGLE)):
        return read_header(single)
    if index := files.stat(files.join(url, INDEX)):
        return read_indexed(index, read_header)
    listed = {name: info for name, info in files.list_files(url).items() if "/" not in name}
    indexes = [name for name in listed if name.endswith(".safetensors.index.json")]
    if len(indexes) > 1:
        raise InputError(f"{url} has several indexes: {some(indexes)}", "Name the one to read.")
    if indexes:
        return read_indexed(listed[indexes[0]], read_header)
    shards = [info for name, info in listed.items() if name.endswith(".safetensors")]
    if not shards:
        raise InputError(f"there is no safetensors file at {url}", "Check the path.")
    return _union(shards)


def _union(shards: list[FileInfo]) -> dict[str, RawTensor]:
    tensors: dict[str, RawTensor] = {}
    for shard in shards:
        for name, tensor in read_header(shard).items():
            if name in tensors:
                raise InputError(
                    f"{name} is in both {tensors[name].file.url} and {shard.url}",
                    "Name the one file to read, or remove the one that doesn't belong.",
                )
            tensors[name] = tensor
    return tensors


def weight_map(index: FileInfo) -> dict[str, str]:
    """The shard of each tensor, as a path below the index's folder."""
    text = files.read_bytes(index.url)
    refuse_lfs_pointer(index.url, text)
    try:
        placed = dict(json.loads(text)["weight_map"].items())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        placed = {}
    if not placed or not all(isinstance(shard, str) for shard in placed.values()):
        raise InputError(
            f"{index.url} isn't a checkpoint index: it has no readable weight_map",
            "Download or save the checkpoint again.",
        )
    for name, shard in placed.items():
        if posixpath.isabs(shard) or ".." in shard.split("/") or set(shard) & set("\\:\0"):
            raise InputError(
                f"{index.url} places {name} in {shard!r}, which is outside its folder",
                "Shards must lie beside their index. Get the checkpoint from a source you trust.",
            )
    return placed


def read_indexed(
    index: FileInfo, read_shard: Callable[[FileInfo], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """The tensors of the shards that an index names, after checking that the two agree."""
    folder, index_name = posixpath.split(index.url)
    placed = weight_map(index)

    def read(shard: str) -> Mapping[str, Tensor]:
        if file := files.stat(posixpath.join(folder, shard)):
            return read_shard(file)
        name = next(name for name in placed if placed[name] == shard)
        raise InputError(
            f"{name} is missing from {folder}",
            f"{index_name} places it in {shard}, which isn't there.",
            "Finish the download, or pass the right folder with --checkpoint.",
        )

    def stale(cause: str) -> InputError:
        return InputError(
            f"{index.url} is stale: {cause}",
            "The index and the shards come from different saves. Download or save them again.",
        )

    names = sorted(set(placed.values()))
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        shards = dict(zip(names, pool.map(read, names), strict=True))
    for name, shard in placed.items():
        if name not in shards[shard]:
            raise stale(f"it places {name} in {shard}, which doesn't hold it")
    tensors: dict[str, Tensor] = {}
    for shard, held in shards.items():
        for name, tensor in held.items():
            if name in tensors:
                raise stale(f"{name} is in more than one shard, one of them {shard}")
            tensors[name] = tensor
    return tensors
