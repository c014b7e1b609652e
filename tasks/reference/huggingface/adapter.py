"""The reference's own reading of a LoRA adapter, against the loaded model's modules."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from hloflow.storage.checkpoints.wrappers import unwrapped
from hloflow.storage.fs import files
from hloflow.tasks.read.huggingface.adapted import wrapped_parameter
from hloflow.tasks.read.torch.arrays import Module, Tensor
from hloflow.tasks.reference.huggingface.deferred import (
    Rows,
    as_stored,
    blocks,
    rows,
    stored,
    whole,
)
from hloflow.tasks.reference.huggingface.stock_files import open_file

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def _sum(
    weight: Tensor, left: Tensor, right: Tensor, scale: float, start: int, stop: int
) -> Tensor:
    update = whole(left)[start:stop].double().flatten(1) @ whole(right).double().flatten(1)
    base = rows(weight, start, stop).double()
    return update.view(base.shape).mul_(scale).add_(base)


def _expert_sum(weight: Tensor, a: Tensor, b: Tensor, scale: float, to: str, *span: int) -> Tensor:
    downs = whole(a).unflatten(0, (len(weight), -1))[slice(*span)].double()
    ups = whole(b).unflatten(1, (-1, len(weight)))[..., slice(*span)].double()
    base = torch.stack([whole(weight[expert]) for expert in range(*span)]).double()
    return torch.einsum(f"ore,eri->{to}", ups, downs).mul_(scale).add_(base)


def _merged(
    base: Tensor, sums: Rows, magnitude: Tensor | None = None, by_rows: bool = True
) -> Tensor:
    @cache
    def column_lengths() -> Tensor:
        spans = ((place.start, place.stop) for place, _ in blocks(base))
        return torch.stack([sums(*span).square().sum(0) for span in spans]).sum(0).sqrt()

    def read(start: int, stop: int) -> Tensor:
        made = sums(start, stop)
        if magnitude is not None and by_rows:
            flat = made.view(len(made), -1)
            flat *= (whole(magnitude).flatten()[start:stop] / flat.norm(dim=1))[:, None]
        elif magnitude is not None:
            made *= whole(magnitude) / column_lengths()
        return made.float().to(base.dtype)

    return stored(base.shape, base.dtype, read)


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


class Adapter:
    def __init__(self, folder: str, left_out: Collection[str], scratch: Path) -> None:
        self._config = json.loads(files.read_bytes(files.join(folder, "adapter_config.json")))
        urls = (files.join(folder, f"adapter_model.{ending}") for ending in ("safetensors", "bin"))
        held = unwrapped(open_file(next(filter(files.stat, urls)), scratch), folder).items()
        self._tensors = {
            k.removeprefix("base_model.model."): t for k, t in held if k not in left_out
        }
        self._paths = {name.partition(".lora_")[0] for name in self._tensors if ".lora_" in name}

    def merged_experts(self, checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those that it has one by one, as a checkpoint does, before transformers fuses them."""
        apart = {p for p in self._paths if _ONE_EXPERT.search(p) and f"{p}.weight" in checkpoint}
        self._paths -= apart
        return {f"{p}.weight": self._layer(p, checkpoint[f"{p}.weight"], True) for p in apart}

    def merged_into(self, model: Module) -> list[tuple[str, Tensor]]:
        """Each other parameter or buffer that it changes, and its new value."""
        state = model.state_dict(keep_vars=True)
        changed = self._saved_whole(model, state)
        for name, slot in _in_model(model, [f"{path}.weight" for path in self._paths]).items():
            fused = wrapped_parameter(model, name, self._config.get("target_parameters") or ())
            path, slot = name.removesuffix(".weight"), fused or slot
            module = model.get_submodule(slot.rpartition(".")[0])
            base: Tensor = changed.get(slot, as_stored(state[slot]))
            if fused and base.ndim == 3:
                a, b = (self._tensors[f"{path}.lora_{side}.weight"] for side in "AB")
                to = "eio" if getattr(module, "is_transposed", False) else "eoi"
                scale = _scale(self._config, fused, len(a) // len(base))
                changed[slot] = _merged(base, partial(_expert_sum, base, a, b, scale, to))
            else:
                by_rows = not isinstance(module, torch.nn.Embedding | Conv1D)
                changed[slot] = self._layer(path, base, by_rows, fused)
        return [(slot, tensor.to(state[slot].dtype)) for slot, tensor in changed.items()]

    def _layer(self, path: str, base: Tensor, by_rows: bool, named: str | None = None) -> Tensor:
        def find(*endings: str) -> Tensor:
            keys = (f"{path}.lora_{ending}" for ending in endings)
            return next((self._tensors[key] for key in keys if key in self._tensors), None)

        a, b = (find(f"{side}.weight", f"embedding_{side}") for side in "AB")
        left, right = (b, a) if by_rows else (a.t(), b.t())
        sums = partial(_sum, base, left, right, _scale(self._config, named or path, len(a)))
        return _merged(base, sums, find("magnitude_vector", "magnitude_vector.weight"), by_rows)

    def _saved_whole(self, model: Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        config, wrapped = self._config, (".lora_", ".modules_to_save.", ".original_module.")
        tensors = {name.replace(".base_layer.", "."): t for name, t in self._tensors.items()}
        saved = _in_model(model, [n for n in tensors if not any(part in n for part in wrapped)])
        own = [] if config.get("ensure_weight_tying") else config.get("modules_to_save") or []
        changed: dict[str, Tensor] = {}
        for name, slot in saved.items():
            tied = [n for n, t in state.items() if t is state[slot] and n not in saved.values()]
            # PEFT gives a module to save parameters of its own, and loads the rest in place.
            for each in [slot] if any(f"{module}." in name for module in own) else [slot, *tied]:
                kept = as_stored(state[each]).dtype
                changed[each] = stored(
                    state[each].shape, kept, partial(rows, tensors[name].to(kept))
                )
        return changed
