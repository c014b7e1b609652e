"""The formats of checkpoints, and a checkpoint as it comes: a file, an index or a folder."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hloflow.spec.errors import InputError, some
from hloflow.storage.checkpoints import distributed, hdf5, npz, orbax, torch
from hloflow.storage.formats.safetensors_format import read_header, refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_INDEXES = ".safetensors.index.json"
_HEADERS_AT_ONCE = 8

Tensors = dict[str, LazyTensor]


class CheckpointFormat(NamedTuple):
    claims: Callable[[FileInfo], bool]
    read: Callable[[FileInfo], Mapping[str, LazyTensor]]


def _is_npz(file: FileInfo) -> bool:
    head = files.read_bytes(file.url, 0, 9)
    return head.startswith(b"PK") and head[8:] != b"{"


def _is_pickle(file: FileInfo) -> bool:
    """By its name, as transformers decides, so that the reference treats it as we do."""
    return not file.url.removesuffix(".index.json").endswith(".safetensors")


NPZ = CheckpointFormat(_is_npz, npz.read_npz)
PYTORCH = CheckpointFormat(_is_pickle, torch.read_torch_file)
"""Only for a caller whose reference has PyTorch, since `stock_readers` can't read these."""


def open_checkpoint(url: str, other: CheckpointFormat = NPZ) -> Tensors:
    """The tensors of safetensors, HDF5, Orbax, a distributed one, or what `other` claims."""
    if file := files.stat(url):
        if distributed.is_entry(file):
            return dict(distributed.read_distributed(file))
        if hdf5.is_hdf5(file):
            return hdf5.read_hdf5(file)
        read = other.read if other.claims(file) else read_header
        return _read_indexed(file, read) if url.endswith(".json") else dict(read(file))
    listed = files.list_files(url)
    if folder := orbax.find_tree(url, listed):
        return orbax.read_orbax(folder)
    if not listed.keys() & {SINGLE, INDEX} and (entry := distributed.find_entry(url)):
        return dict(distributed.read_distributed(entry))
    distributed.refuse_unfinished(url, listed)
    if any(name.endswith((".safetensors", _INDEXES)) for name in listed):
        return _read_folder(url, {name: file for name, file in listed.items() if "/" not in name})
    cause = "holds no checkpoint" if listed or os.path.isdir(url) else "doesn't exist"
    raise InputError(
        f"{url} {cause}",
        "--checkpoint takes safetensors, npz, HDF5, Orbax or a distributed checkpoint.",
    )


def open_checkpoints(first: str, second: str | None) -> Tensors:
    """The `second` adds what the first lacks, such as a rotary table."""
    tensors, more = open_checkpoint(first), open_checkpoint(second) if second else {}
    if both := [name for name in more if name in tensors]:
        raise InputError(
            f"both {first} and {second} hold {some(both)}",
            "Keep in the second --checkpoint only what the first one lacks.",
        )
    return tensors | more


def _read_folder(url: str, listed: Mapping[str, FileInfo]) -> Tensors:
    """`model.safetensors` comes first, as for transformers, then an index, then any shards."""
    indexes = [name for name in listed if name.endswith(_INDEXES)]
    if entries := [name for name in (SINGLE, INDEX) if name in listed][:1] or indexes:
        if len(entries) > 1:
            raise InputError(f"{url} has several indexes: {some(entries)}", "Name the one to read.")
        return open_checkpoint(listed[entries[0]].url)
    shards = [file for name, file in listed.items() if name.endswith(".safetensors")]
    if not shards:
        raise InputError(f"there is no safetensors file at {url}", "Check the path.")
    tensors: dict[str, RawTensor] = {}
    for shard in shards:
        for name, tensor in read_header(shard).items():
            if name in tensors:
                raise InputError(
                    f"{name} is in both {tensors[name].file.url} and {shard.url}",
                    "Name the one file to read, or remove the one that doesn't belong.",
                )
            tensors[name] = tensor
    return dict(tensors)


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


def _read_indexed(
    index: FileInfo, read_shard: Callable[[FileInfo], Mapping[str, LazyTensor]]
) -> Tensors:
    """The tensors of the shards that an index names, after checking that the two agree."""
    folder, index_name = posixpath.split(index.url)
    placed = weight_map(index)

    def read(shard: str) -> Mapping[str, LazyTensor]:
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
    tensors: Tensors = {}
    for shard, held in shards.items():
        for name, tensor in held.items():
            if name in tensors:
                raise stale(f"{name} is in more than one shard, one of them {shard}")
            tensors[name] = tensor
    return tensors
