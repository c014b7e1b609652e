"""`from_pretrained`, with its two ways of opening a file giving deferred tensors."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils, utils

from hloflow.spec.errors import InputError, missing_extra
from hloflow.storage.checkpoints import distributed
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.locate.model_folder import CONFIG, listed_modules, read_text, weights_entry
from hloflow.tasks.base.origin import EMBEDDING, CheckpointOrigin, SentencePipeline
from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.transformers_model import add_embedding
from hloflow.tasks.sources.read.huggingface.architecture import load_architecture
from hloflow.tasks.sources.read.huggingface.quantised.activations import scale_activations
from hloflow.tasks.sources.reference.huggingface.deferred import Deferred, made_from, rows, stored
from hloflow.tasks.sources.reference.huggingface.dequantise import dequantised
from hloflow.tasks.sources.reference.huggingface.stock_files import open_distributed, open_file
from hloflow.tasks.sources.reference.unwrapping import without_wrappers

_SAFETENSORS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME)
_PICKLES = (utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)


class _OpenFile:
    """What `from_pretrained` uses of `safe_open`'s result."""

    def __init__(self, tensors: dict[str, Deferred]) -> None:
        self.keys, self.get_slice = tensors.keys, tensors.__getitem__

    def __exit__(self, *_: object) -> None:
        """The files stay open for as long as their tensors are in use."""


def _open_checkpoint(weights: str, scratch: Path) -> dict[str, Deferred]:
    """The tensors of the files that transformers would choose, or of a distributed checkpoint."""
    named = (weights, *(files.join(weights, name) for name in (*_SAFETENSORS, *_PICKLES)))
    entry = next(filter(None, map(files.stat, named)), None) or distributed.find_entry(weights)
    if entry is None or distributed.is_entry(entry):
        return open_distributed(entry) if entry else {}
    urls = [entry.url]
    if entry.url.endswith(".json"):
        shards = set(json.loads(files.read_bytes(entry.url))["weight_map"].values())
        urls = [files.join(entry.url.rpartition("/")[0], shard) for shard in sorted(shards)]
    opened = (open_file(url, scratch / f"mirror-{number}") for number, url in enumerate(urls))
    return {key: tensor for tensors in opened for key, tensor in tensors.items()}


def _rounded(tensor: Deferred, dtype: Any) -> Deferred:
    """The tensor as if it had been stored in `dtype`."""
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    return stored(tensor.shape, dtype, partial(rows, tensor.to(dtype)))


def _rows_of(tensor: LazyTensor, start: int, stop: int) -> Tensor:
    return torch.from_numpy((tensor.rows(start, stop) if tensor.shape else tensor).read())


def _refuse(name: str, url: str, start: int, stop: int) -> Tensor:
    raise InputError(
        f"transformers finds no {name} in {url}", "Check that the config and the weights match."
    )


def _open_adapter(url: str, origin: CheckpointOrigin, scratch: Path) -> Any:
    try:
        from hloflow.tasks.sources.reference.huggingface.adapter import PeftAdapter
    except ModuleNotFoundError:
        raise missing_extra("torch", "Validating a LoRA adapter") from None
    return PeftAdapter(url, origin.left_out, scratch)


def load(
    origin: CheckpointOrigin,
    folder: str,
    packed: Collection[str],
    quantised: Mapping[str, LazyTensor],
) -> tuple[Module, dict[str, Deferred], dict[str, str]]:
    """The model, the checkpoint's tensors, and the key in each place. The first two need `folder`.

    The weights that ship `packed` are rounded only as the model takes them, as in the bundle.
    So are the `quantised` values, which it takes in place of the checkpoint's and the adapter's.
    """
    source, dtype = origin.folders, getattr(torch, origin.profile.dtype)
    config, model_class = load_architecture(source, origin.profile.config)
    cast_to = origin.cast_to and getattr(torch, origin.cast_to)
    as_read = {*packed, *origin.profile.kept}
    with torch.no_grad():
        opened = without_wrappers(_open_checkpoint(source.weights, Path(folder)))
        seen = {
            key: _rounded(t, None if key in as_read else dtype if key in origin.packed else cast_to)
            for key, t in dequantised(opened, origin).items()
        }
        adapter = source.adapter and _open_adapter(source.adapter, origin, Path(folder, "adapter"))
        given = seen | adapter.merged_experts(seen) if adapter else seen
        values = {
            key: stored(tensor.shape, torch.float32, partial(_rows_of, tensor))
            for key, tensor in quantised.items()
        }
        given = given | values
        config.to_json_file(Path(folder, utils.CONFIG_NAME))
        Path(folder, utils.SAFE_WEIGHTS_NAME).touch()

        def open_url(url: str, prefix: str) -> dict[str, Deferred]:
            tensors = open_file(url, Path(folder, f"module-{len(seen)}"))
            own = {prefix + key: _rounded(each, cast_to) for key, each in tensors.items()}
            seen.update(own)
            return own | {key: values[key] for key in own.keys() & values.keys()}

        with swapped(
            modeling_utils,
            safe_open=lambda *_, **__: _OpenFile(given),
            load_state_dict=lambda *_, **__: given,
        ):
            model, report = model_class.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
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
        if origin.packed:
            scale_activations(model, given)
        places = _places(model, given)
        if adapter:
            state = model.state_dict(keep_vars=True)
            # The quantised values have the adapter in them already.
            already_merged = set().union(*map(made_from, values.values()))
            for name, merged in adapter.merged_into(model):
                if already_merged.isdisjoint(made_from(state[name])):
                    replace(model, name, merged)
        if origin.pipeline and source.modules:
            _attach_library(model, origin.pipeline, source.modules, Path(folder), open_url)
        return model.requires_grad_(False), seen, places


def _places(model: Module, given: Mapping[str, Deferred]) -> dict[str, str]:
    """Where transformers has put each tensor: a parameter's name, and the number of its part."""
    keys = {origin: key for key, tensor in given.items() for origin in made_from(tensor)}
    return {
        f"{name}#{part}": keys[origin]
        for name, tensor in model.state_dict(keep_vars=True).items()
        for part, origin in enumerate(made_from(tensor))
        if origin in keys
    }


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
