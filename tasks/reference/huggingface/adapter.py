"""The reference's own reading of a LoRA adapter, against the loaded model's modules."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from hloflow.storage.fs import files
from hloflow.tasks.read.torch.arrays import Module, Tensor
from hloflow.tasks.reference.huggingface.deferred import Deferred, as_stored, rows, stored, whole
from hloflow.tasks.reference.huggingface.stock_files import open_file


def _merged_rows(
    weight: Tensor, left: Deferred, right: Deferred, scale: float, start: int, stop: int
) -> Tensor:
    update = whole(left)[start:stop].double().flatten(1) @ whole(right).double().flatten(1)
    base = rows(weight, start, stop).double()
    return update.view(base.shape).mul_(scale).add_(base).float().to(weight.dtype)


def _scale(config: dict[str, Any], path: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matches = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
    alpha = next(matches, config.get("lora_alpha", 8))
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))


def _in_model(model: Module, names: Collection[str]) -> dict[str, str]:
    """An adapter may be older than the model's present names, or lack the base model's prefix."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    state = model.state_dict(keep_vars=True)
    rename, scope = core_model_loading.rename_source_key, (model.base_model_prefix, state)
    return {n: n if n in state else rename(n, renamings, [], *scope)[0] for n in names}


def merge_adapter(
    model: Module, folder: str, left_out: Collection[str], scratch: Path
) -> list[tuple[str, Tensor]]:
    """Each parameter or buffer that the adapter changes, and its new value."""
    config = json.loads(files.read_bytes(files.join(folder, "adapter_config.json")))
    urls = (files.join(folder, f"adapter_model.{ending}") for ending in ("safetensors", "bin"))
    tensors = {
        key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for key, tensor in open_file(next(filter(files.stat, urls)), scratch).items()
        if key not in left_out
    }
    state = model.state_dict(keep_vars=True)
    wrapped = (".lora_", ".modules_to_save.", ".original_module.")
    saved = _in_model(model, [n for n in tensors if not any(part in n for part in wrapped)])
    own = [] if config.get("ensure_weight_tying") else config.get("modules_to_save") or []
    changed: dict[str, Tensor] = {}
    for name, slot in saved.items():
        tied = [n for n, t in state.items() if t is state[slot] and n not in saved.values()]
        # PEFT gives a module to save parameters of its own, and loads the rest in place.
        for each in [slot] if any(f"{module}." in name for module in own) else [slot, *tied]:
            kept = as_stored(state[each]).dtype
            changed[each] = stored(state[each].shape, kept, partial(rows, tensors[name].to(kept)))
    paths = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
    for name, slot in _in_model(model, [f"{path}.weight" for path in paths]).items():
        path, module = name.removesuffix(".weight"), model.get_submodule(slot.rpartition(".")[0])
        embedding = isinstance(module, torch.nn.Embedding)
        factor = f"{path}.lora_embedding_{{}}" if embedding else f"{path}.lora_{{}}.weight"
        a, b = tensors[factor.format("A")], tensors[factor.format("B")]
        by_rows = isinstance(module, torch.nn.Linear) or a.ndim > 2
        left, right = (b, a) if by_rows else (a.t(), b.t())
        base: Tensor = changed.get(slot, as_stored(state[slot]))
        merge = partial(_merged_rows, base, left, right, _scale(config, path, len(a)))
        changed[slot] = stored(base.shape, base.dtype, merge)
    return [(slot, tensor.to(state[slot].dtype)) for slot, tensor in changed.items()]
