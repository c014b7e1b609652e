"""Where a Hugging Face checkpoint's config and weights are, found without importing PyTorch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from hloflow.spec.errors import InputError, some
from hloflow.storage import files
from hloflow.storage.checkpoint_safetensors import read_indexed, weight_map
from hloflow.storage.checkpoint_torch import read_torch_file
from hloflow.storage.hub import WEIGHT_FILES
from hloflow.storage.safetensors_format import read_header, refuse_lfs_pointer
from hloflow.storage.tensors import LazyTensor

CONFIG = "config.json"


@dataclass(frozen=True)
class Source:
    """The places that a model comes from."""

    folder: str
    """Holds the config, and any code of the model's own."""
    weights: str
    """A folder, a weights file or an index."""
    adapter: str | None
    """A folder with a LoRA adapter."""
    trust_remote_code: bool


def read_json(url: str) -> tuple[bytes, dict[str, Any]]:
    text = files.read_bytes(files.require(url).url)
    refuse_lfs_pointer(url, text)
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{url} isn't valid JSON: {error}", "Download or save it again.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{url} isn't a JSON object", "Download or save it again.")
    return text, parsed


def read_config(folder: str) -> tuple[bytes, dict[str, Any]]:
    """The config's bytes and its fields."""
    url = files.join(folder, CONFIG)
    if not files.stat(url):
        raise InputError(
            f"{folder} has no {CONFIG}, so it isn't a transformers model",
            "Name a folder that save_pretrained wrote, or a hub model for transformers.",
        )
    text, config = read_json(url)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and (scheme := part.get("quantization_config")):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else None
            raise InputError(
                f"{folder} is quantised{f' with {method}' if method else ''}, which isn't read",
                "Convert the original bf16, f16 or f32 checkpoint.",
            )
    return text, config


def read_weights(url: str, *, optional: bool) -> dict[str, LazyTensor] | None:
    """A checkpoint's tensors. If they are `optional`, None where no weights file is there."""
    candidates = (files.stat(each) for each in (url, *(files.join(url, n) for n in WEIGHT_FILES)))
    entry = next(filter(None, candidates), None)
    if entry is None:
        if optional:
            return None
        raise _no_weights(url)
    is_safetensors = entry.url.removesuffix(".index.json").endswith(".safetensors")
    if not entry.url.endswith(".json"):
        return dict(read_header(entry) if is_safetensors else read_torch_file(entry))
    if optional:
        folder, shards = entry.url.rpartition("/")[0], set(weight_map(entry).values())
        if not any(files.stat(files.join(folder, shard)) for shard in shards):
            return None
    return read_indexed(entry, read_header if is_safetensors else read_torch_file)


def _no_weights(url: str) -> InputError:
    listed = files.list_files(url)
    if not listed:
        return InputError(f"{url} doesn't exist, or is empty", "Check the path.")
    others = [name for name in listed if name.endswith((".safetensors", ".bin", ".pt", ".pth"))]
    return InputError(
        f"{url} has no weights: none of {', '.join(WEIGHT_FILES)} is there",
        f"If they are in {some(others)}, name that file, or its index, with --checkpoint."
        if others
        else "Download them, or name them with --checkpoint. `hloflow plan` needs only the config.",
    )
