"""Checkpoints of any format, told apart by their content."""

from __future__ import annotations

import os

from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError
from hloflow.storage import checkpoint_npz, checkpoint_orbax, files
from hloflow.storage.checkpoint_safetensors import read_safetensors_checkpoint
from hloflow.storage.encodings import ExactTensor
from hloflow.storage.tensors import CastTensor, LazyTensor, RawTensor

_ZIP = b"PK"


def open_checkpoint(url: str) -> dict[str, LazyTensor]:
    """The tensors of a safetensors file or folder, an npz file or an Orbax folder, by name."""
    if file := files.stat(url):
        head = files.read_bytes(url, 0, 9)
        if head.startswith(_ZIP) and head[8:] != b"{":
            return checkpoint_npz.read_npz(file)
        return dict(read_safetensors_checkpoint(url))
    listed = files.list_files(url)
    if folder := checkpoint_orbax.find_tree(url, listed):
        return checkpoint_orbax.read_orbax(folder)
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in listed):
        return dict(read_safetensors_checkpoint(url))
    cause = "holds no checkpoint" if listed or os.path.isdir(url) else "doesn't exist"
    raise InputError(
        f"{url} {cause}", "--checkpoint takes safetensors (a file or a folder), npz or Orbax."
    )


def read_with_stock_library(tensor: LazyTensor, name: str) -> Array | None:
    """A checkpoint's tensor as its format's own library reads it; None where that can't."""
    while isinstance(tensor, CastTensor | ExactTensor):
        tensor = tensor.source
    if isinstance(tensor, checkpoint_orbax.OrbaxTensor):
        return tensor.read_at_once()
    if isinstance(tensor, checkpoint_npz.NpzTensor):
        return tensor.read_with_numpy()
    if not isinstance(tensor, RawTensor) or files.is_remote(tensor.file.url):
        return None
    import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
    import safetensors

    try:
        with safetensors.safe_open(tensor.file.url, "numpy") as opened:
            array: Array = opened.get_tensor(name)
    except (AttributeError, TypeError):  # Its NumPy reader lacks the 8-bit floats.
        return None
    return array
