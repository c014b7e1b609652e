"""A Hugging Face checkpoint's config and tensors, read without importing PyTorch."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hloflow.spec.errors import InputError, some
from hloflow.spec.options import is_named
from hloflow.spec.signature import TensorSpec
from hloflow.storage.checkpoints.distributed import refuse_unfinished
from hloflow.storage.checkpoints.table import PYTORCH, open_checkpoint, weight_map
from hloflow.storage.fs import files
from hloflow.storage.hub import WEIGHT_FILES
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.locate.inventory import MODELOPT_SETTINGS
from hloflow.tasks.base.locate.model_folder import (
    CONFIG,
    ModelFolders,
    loose_weights,
    parse_json,
    read_settings,
    read_text,
    weights_entry,
)
from hloflow.tasks.sources.read.huggingface.quantised.format import Format
from hloflow.tasks.sources.read.huggingface.quantised.table import format_of, split_config

_MOST = (
    (re.compile(r"(num_(hidden_|decoder_)?|n_|encoder_|decoder_)layers?|depth"), 1024, "layers"),
    (re.compile(r"num_(local_)?experts|n_routed_experts"), 4096, "experts"),
)
"""A model is built module by module, so a mistyped count would take hours to fail."""


def read_config(
    folder: str, leave_out: Sequence[str]
) -> tuple[bytes, dict[str, Any], Format | None]:
    """The config's bytes and fields, less any quantization_config, and the format that names."""
    url = files.join(folder, CONFIG)
    if not files.stat(url):
        raise InputError(
            f"{folder} has no {CONFIG}, so it isn't a transformers model",
            "Name a folder that save_pretrained wrote, or a hub model for transformers.",
        )
    text = read_text(url)
    config, scheme = split_config(parse_json(text, url), folder, leave_out)
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        _require_counts(part, url)
    return (json.dumps(config, indent=2) if scheme else text).encode(), config, scheme


def scheme_beside(folder: str, keys: Collection[str], leave_out: Sequence[str]) -> Format | None:
    """Model Optimizer once wrote its settings only to a file of its own, which fine-tunes copy."""
    quantised = not keys or any(key.endswith(".weight_scale") for key in keys)
    settings = read_settings(folder, MODELOPT_SETTINGS) if quantised else None
    return format_of(settings, folder, leave_out) if settings else None


def _require_counts(fields: Mapping[str, Any], url: str) -> None:
    for name, count in fields.items():
        for form, most, noun in _MOST:
            if form.fullmatch(name) and isinstance(count, int) and count > most:
                raise InputError(
                    f"{url} sets {name} to {count}, and a model may have at most {most} {noun}",
                    "Correct the config.",
                )


def read_weights(url: str, *, optional: bool) -> dict[str, LazyTensor] | None:
    """A checkpoint's tensors. If they are `optional`, None where no weights file is there."""
    entry = weights_entry(url)
    if entry is None:
        if optional:
            return None
        raise _no_weights(url)
    if optional and entry.url.endswith(".json"):
        folder, shards = entry.url.rpartition("/")[0], set(weight_map(entry).values())
        if not any(files.stat(files.join(folder, shard)) for shard in shards):
            return None
    return open_checkpoint(entry.url, PYTORCH)


def specs_of(tensors: Mapping[str, LazyTensor]) -> dict[str, TensorSpec]:
    return {n: TensorSpec(name=n, dtype=t.dtype, shape=t.shape) for n, t in tensors.items()}


def refuse_loose_weights(source: ModelFolders, patterns: Sequence[str]) -> None:
    """Some trainers save a value head or a projector beside the model, where nothing loads it."""
    for file in loose_weights(source):
        if not is_named(name := file.url.rpartition("/")[2], patterns):
            raise InputError(
                f"{file.url} looks like a trained part of the model, and transformers doesn't "
                "load it",
                "Load the whole model with the code that trained it, and convert it as a factory.",
                f"If the answer doesn't depend on it, pass --leave-out {name}.",
            )


def _no_weights(url: str) -> InputError:
    listed = files.list_files(url)
    if not listed:
        return InputError(f"{url} doesn't exist, or is empty", "Check the path.")
    refuse_unfinished(url, listed)
    others = [name for name in listed if name.endswith((".safetensors", ".bin", ".pt", ".pth"))]
    return InputError(
        f"{url} has no weights: none of {', '.join(WEIGHT_FILES)} is there",
        f"If they are in {some(others)}, name that file, or its index, with --checkpoint."
        if others
        else "Download them, or name them with --checkpoint. `hloflow plan` needs only the config.",
    )
