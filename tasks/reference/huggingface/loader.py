"""`from_pretrained`, with its two ways of opening a file giving deferred tensors."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils, utils

from hloflow.spec.errors import InputError, missing_extra
from hloflow.storage.fs import files
from hloflow.tasks.locate.model_folder import CONFIG, listed_modules, read_text, weights_entry
from hloflow.tasks.origin import CheckpointOrigin, SentencePipeline
from hloflow.tasks.process.attributes import swapped
from hloflow.tasks.read.huggingface.architecture import load_architecture
from hloflow.tasks.read.huggingface.sentence_head import add_embedding
from hloflow.tasks.read.huggingface.sentence_modules import EMBEDDING
from hloflow.tasks.read.torch.arrays import Module, Tensor
from hloflow.tasks.reference.huggingface.adapter import merge_adapter
from hloflow.tasks.reference.huggingface.deferred import Deferred, rows, stored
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
    name = next((name for name, url in entries.items() if files.stat(url)), None)
    if name is None:
        return {}
    if not name.endswith(".json"):
        (folder / name).touch()
        return {folder / name: entries[name]}
    index = {"metadata": {}} | json.loads(files.read_bytes(entries[name]))
    (folder / name).write_text(json.dumps(index))
    beside = entries[name].rpartition("/")[0]
    return {folder / shard: files.join(beside, shard) for shard in index["weight_map"].values()}


def _rounded(tensor: Deferred, dtype: Any) -> Deferred:
    """The tensor as if it had been stored in `dtype`."""
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    return stored(tensor.shape, dtype, partial(rows, tensor.to(dtype)))


def _refuse(name: str, url: str, start: int, stop: int) -> Tensor:
    raise InputError(
        f"transformers finds no {name} in {url}", "Check that the config and the weights match."
    )


def load(origin: CheckpointOrigin, folder: str) -> tuple[Module, dict[str, Deferred]]:
    """The model, and the tensors of the files that transformers chose. Both need `folder`."""
    source, dtype, cast_to = origin.folders, origin.profile.dtype, origin.cast_to
    config, model_class = load_architecture(source, origin.profile.config)
    seen: dict[str, Deferred] = {}
    with torch.no_grad():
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

        # Given a state dict instead, transformers wouldn't be the one to choose among the files.
        with swapped(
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
            _attach_library(model, origin.pipeline, source.modules, Path(folder), open_url)
        return model.requires_grad_(False), seen


def replace(model: Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    (owner._parameters if leaf in owner._parameters else owner._buffers)[leaf] = tensor


def _attach_library(
    model: Module,
    pipeline: SentencePipeline,
    folder: str,
    scratch: Path,
    open_deferred: Callable[[str, str], dict[str, Deferred]],
) -> None:
    """sentence-transformers' own modules. `open_deferred` takes a file and a prefix for keys."""
    try:
        from sentence_transformers.util import import_from_string, truncate_embeddings
    except ModuleNotFoundError:
        raise missing_extra("torch", "Validating a sentence-transformers model") from None

    for step, (kind, place) in zip(pipeline.steps, listed_modules(folder)[1:], strict=True):
        (copy := scratch / step.name).mkdir()
        if files.stat(config := files.join(place, CONFIG)):
            (copy / CONFIG).write_text(read_text(config), "utf-8")
        if entry := weights_entry(place):
            (copy / entry.url.rpartition("/")[2]).write_bytes(files.read_bytes(entry.url))
        module = import_from_string(kind).load(str(copy), local_files_only=True).eval()
        # Deferred like the transformer's, so that they are cast and widened in the same way.
        for name, tensor in open_deferred(entry.url, f"{step.name}.").items() if entry else ():
            path, _, leaf = name.removeprefix(f"{step.name}.").rpartition(".")
            module.get_submodule(path)._parameters[leaf] = tensor.to(model.dtype)
        model.add_module(step.name, module)

    def embed(hidden: Tensor, mask: Tensor) -> Tensor:
        features: dict[str, Any] = {"token_embeddings": hidden, "attention_mask": mask}
        for step in pipeline.steps:
            features = getattr(model, step.name)(features)
        return truncate_embeddings(features[EMBEDDING], pipeline.width)

    add_embedding(model, embed)
