"""The reference's own reading of a LoRA adapter, against the loaded model's modules."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hloflow.storage import files
from hloflow.tasks.read.pytorch.arrays import Tensor
from hloflow.tasks.read.pytorch.layers import Module
from hloflow.tasks.read.pytorch.streamed.deferred import Deferred, as_stored, rows, stored, whole
from hloflow.tasks.read.pytorch.streamed.stock_files import open_file


def _merged_rows(
    weight: Tensor, left: Deferred, right: Deferred, scale: float, start: int, stop: int
) -> Tensor:
    update = whole(left)[start:stop].double() @ whole(right).double()
    base = rows(weight, start, stop).double()
    return update.mul_(scale).add_(base).float().to(weight.dtype)


def _scale(config: dict[str, Any], path: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matches = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
    alpha = next(matches, config.get("lora_alpha", 8))
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))


def merge_adapter(model: Module, folder: str, scratch: Path) -> Iterator[tuple[str, Tensor]]:
    """Each parameter that the adapter changes, and its new value."""
    config = json.loads(files.read_bytes(files.join(folder, "adapter_config.json")))
    urls = (files.join(folder, f"adapter_model.{ending}") for ending in ("safetensors", "bin"))
    tensors = {
        key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for key, tensor in open_file(next(filter(files.stat, urls)), scratch).items()
    }
    for path, module in model.named_modules():
        for leaf, weight in list(module.named_parameters(recurse=False)):
            name, new = f"{path}.{leaf}", as_stored(weight)
            kept = new.dtype
            if name in tensors:
                new = stored(weight.shape, kept, partial(rows, tensors[name].to(kept)))
            embedding = isinstance(module, torch.nn.Embedding)
            factor = f"{path}.lora_embedding_{{}}" if embedding else f"{path}.lora_{{}}.weight"
            if leaf == "weight" and factor.format("A") in tensors:
                a, b = tensors[factor.format("A")], tensors[factor.format("B")]
                left, right = (b, a) if isinstance(module, torch.nn.Linear) else (a.t(), b.t())
                merge = partial(_merged_rows, new, left, right, _scale(config, path, len(a)))
                yield name, stored(weight.shape, kept, merge).to(weight.dtype)
            elif name in tensors:
                yield name, new.to(weight.dtype)
