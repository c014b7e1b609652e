"""Checkpoints of any format, told apart by their content."""

from __future__ import annotations

import os

from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints import npz, orbax
from hloflow.storage.checkpoints.safetensors import read_safetensors_checkpoint
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor

_ZIP = b"PK"


def open_checkpoint(url: str) -> dict[str, LazyTensor]:
    """The tensors of a safetensors file or folder, an npz file or an Orbax folder, by name."""
    if file := files.stat(url):
        head = files.read_bytes(url, 0, 9)
        if head.startswith(_ZIP) and head[8:] != b"{":
            return npz.read_npz(file)
        return dict(read_safetensors_checkpoint(url))
    listed = files.list_files(url)
    if folder := orbax.find_tree(url, listed):
        return orbax.read_orbax(folder)
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in listed):
        return dict(read_safetensors_checkpoint(url))
    cause = "holds no checkpoint" if listed or os.path.isdir(url) else "doesn't exist"
    raise InputError(
        f"{url} {cause}", "--checkpoint takes safetensors (a file or a folder), npz or Orbax."
    )
