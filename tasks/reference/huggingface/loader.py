"""`from_pretrained`, with its two ways of opening a file giving deferred tensors."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import modeling_utils, utils

from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.tasks.origin import CheckpointOrigin
from hloflow.tasks.read.huggingface.architecture import load_architecture
from hloflow.tasks.read.torch.arrays import Tensor
from hloflow.tasks.read.torch.layers import Module
from hloflow.tasks.reference.huggingface.adapter import merge_adapter
from hloflow.tasks.reference.huggingface.deferred import Deferred, rows, stored
from hloflow.tasks.reference.huggingface.sentence_library import attach_library
from hloflow.tasks.reference.huggingface.stock_files import open_file

_SAFETENSORS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME)
_PICKLES = (utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)


class _OpenFile:
    """What `from_pretrained` uses of `safe_open`'s result."""

    def __init__(self, tensors: dict[str, Deferred]) -> None:
        self.keys, self.get_slice = tensors.keys, tensors.__getitem__

    def __exit__(self, *_: object) -> None:
        """The files stay open for as long as their tensors are in use."""


def _lay_out(weights: str, folder: Path) -> dict[Path, str]:
    """Stand-ins for a checkpoint's files, for transformers to choose among, and their URLs."""
    if files.stat(weights):
        names = _SAFETENSORS if ".safetensors" in weights.rpartition("/")[2] else _PICKLES
        entries = {names[weights.endswith(".json")]: weights}
    else:
        entries = {name: files.join(weights, name) for name in (*_SAFETENSORS, *_PICKLES)}
    urls = {}
    for name, url in entries.items():
        if files.stat(url):
            urls[folder / name] = url
            text = files.read_bytes(url) if name.endswith(".json") else b""
            if text:
                index = {"metadata": {}} | json.loads(text)
                for shard in index["weight_map"].values():
                    urls[folder / shard] = files.join(url.rpartition("/")[0], shard)
                text = json.dumps(index).encode()
            (folder / name).write_bytes(text)
            break
    return urls


def _rounded(tensor: Deferred, dtype: Any) -> Deferred:
    """The tensor as if it had been stored in `dtype`."""
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    return stored(tensor.shape, dtype, partial(rows, tensor.to(dtype)))


def _refuse(name: str, url: str, start: int, stop: int) -> Tensor:
    raise InputError(
        f"transformers finds no {name} in {url}", "Check that the config and the weights match."
    )


@contextmanager
def loaded(origin: CheckpointOrigin) -> Iterator[tuple[Module, dict[str, Deferred]]]:
    """The model, and the tensors of the files that transformers chose, by key."""
    source, dtype, cast_to = origin.folders, origin.profile.dtype, origin.cast_to
    config, model_class = load_architecture(source, origin.profile.config)
    seen: dict[str, Deferred] = {}
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder, torch.no_grad():
        urls = _lay_out(source.weights, Path(folder))
        config.to_json_file(Path(folder, utils.CONFIG_NAME))

        def open_url(url: str, prefix: str = "") -> dict[str, Deferred]:
            tensors = open_file(url, Path(folder, f"mirror-{len(seen)}"))
            shipped = cast_to and getattr(torch, cast_to)
            opened = {prefix + key: _rounded(each, shipped) for key, each in tensors.items()}
            seen.update(opened)
            return opened

        def open_deferred(path: str, *_: Any, **__: Any) -> dict[str, Deferred]:
            return open_url(urls[Path(path)])

        with mock.patch.multiple(
            modeling_utils,
            safe_open=lambda path, **_: _OpenFile(open_deferred(path)),
            load_state_dict=open_deferred,
        ):
            model, report = model_class.from_pretrained(
                folder,
                config=config,
                dtype=getattr(torch, dtype),
                attn_implementation="eager",
                experts_implementation="eager",
                output_loading_info=True,
                disable_mmap=False,
                ignore_mismatched_sizes=bool(source.adapter),
            )
        # transformers has filled these at random. They may be unused; if not, using them fails.
        for name in (*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])):
            like = model.get_parameter_or_buffer(name)
            refusal = partial(_refuse, name, source.weights)
            replace(model, name, stored(like.shape, like.dtype, refusal))
        if source.adapter:
            scratch = Path(folder, "adapter")
            for name, merged in merge_adapter(model, source.adapter, origin.left_out, scratch):
                replace(model, name, merged)
        if origin.pipeline and source.modules:
            attach_library(model, origin.pipeline, source.modules, Path(folder), open_url)
        yield model.requires_grad_(False), seen


def replace(model: Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    (owner._parameters if leaf in owner._parameters else owner._buffers)[leaf] = tensor
