"""A PEFT LoRA adapter, merged into its base model's weights as they stream."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage import files, hub
from hloflow.storage.tensors import AbsentTensor, LazyTensor, as_bytes, cast
from hloflow.tasks.read.pytorch.source import CONFIG, read_json, read_weights

ADAPTER_CONFIG = "adapter_config.json"

_BLOCK_ELEMENTS = 1 << 20
_FACTOR = re.compile(r"(?P<path>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table>[AB]))")
_NOT_A_PLAIN_SUM = (
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "use_bdlora"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class MergedTensor(LazyTensor):
    """`base + scale * b @ a`, or with the product transposed.

    The sum is taken in f64, so that the rounded result doesn't depend on the machine's BLAS.
    """

    base: LazyTensor
    a: LazyTensor
    b: LazyTensor
    scale: float
    transposed: bool
    name: str

    def chunks(self) -> Iterator[memoryview]:
        a, b = self.a.read().astype(np.float64), self.b.read().astype(np.float64)
        left, right = (a.T, b.T) if self.transposed else (b, a)
        height = max(_BLOCK_ELEMENTS // self.shape[1], 1)
        for start in range(0, self.shape[0], height):
            stop = min(start + height, self.shape[0])
            merged = left[start:stop] @ right
            merged *= self.scale
            merged += self.base.rows(start, stop).read().astype(np.float64)
            with np.errstate(over="ignore"):
                rounded = merged.astype(np.float32).astype(dtypes.named(self.dtype).numpy)
            if (np.isinf(rounded) & np.isfinite(merged)).any():
                raise InputError(
                    f"{self.name} overflows {self.dtype} once the adapter is merged",
                    "Choose a --dtype with more range (bf16 has that of f32).",
                )
            yield as_bytes(rounded)


def is_adapter(url: str) -> bool:
    return not files.stat(url) and files.stat(files.join(url, ADAPTER_CONFIG)) is not None


def base_model(folder: str) -> str:
    """Where the model that an adapter was trained on is: beside it, at a path, or on the hub."""
    if files.stat(files.join(folder, CONFIG)) and any(
        files.stat(files.join(folder, name)) for name in hub.WEIGHT_FILES
    ):
        return folder
    config = _config(folder)
    name = str(config.get("base_model_name_or_path") or "")
    if name:
        beside = [] if files.is_remote(folder) else [folder, os.path.dirname(folder)]
        for place in (name, *(os.path.join(start, name) for start in beside)):
            if files.stat(files.join(files.absolute(place), CONFIG)):
                return files.absolute(place)
        if hub.is_name(name):
            return hub.resolve(f"{name}@{config['revision']}" if config.get("revision") else name)
    raise InputError(
        f"the base model of the adapter {folder} isn't there: "
        + (f"it is given as {name}" if name else f"{ADAPTER_CONFIG} names none"),
        "Name the base model's folder with --checkpoint.",
    )


def _config(folder: str) -> dict[str, Any]:
    _, config = read_json(files.join(folder, ADAPTER_CONFIG))
    variant = next((option for option in _NOT_A_PLAIN_SUM if config.get(option)), None)
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        variant = f"init_lora_weights={config['init_lora_weights']}"
    if config.get("peft_type", "LORA") != "LORA":
        variant = f"peft_type={config['peft_type']}"
    if variant:
        raise _unmergeable(folder, f"it uses {variant}, and only plain LoRA is read")
    return config


def _unmergeable(folder: str, cause: str) -> InputError:
    return InputError(
        f"can't merge the adapter {folder}: {cause}",
        "Check that the base model is the right one, or merge with PEFT's merge_and_unload and "
        "convert the result.",
    )


def _tensors(folder: str) -> dict[str, LazyTensor]:
    for name in hub.ADAPTER_FILES:
        if files.stat(url := files.join(folder, name)):
            tensors = read_weights(url, optional=False) or {}
            return {key.removeprefix("base_model.model."): each for key, each in tensors.items()}
    raise InputError(f"{folder} has no {hub.ADAPTER_FILES[0]}", "Download or save it again.")


def _scale(folder: str, config: Mapping[str, Any], path: str, rank: int) -> float:
    try:
        alpha = config.get("lora_alpha", 8)
        for pattern, value in (config.get("alpha_pattern") or {}).items():
            if re.search(rf"(^|\.)({pattern})$", path):
                alpha = value
                break
        return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
    except (TypeError, AttributeError, ZeroDivisionError, re.error) as error:
        raise _unmergeable(folder, f"its lora_alpha or alpha_pattern is wrong ({error})") from None


def merge(
    folder: str, weights: Mapping[str, LazyTensor], keys: Mapping[str, str]
) -> dict[str, LazyTensor]:
    """The weights that an adapter changes. `keys` gives each parameter's name in `weights`."""
    config, tensors = _config(folder), _tensors(folder)
    owners = Counter(keys.values())
    changed: dict[str, LazyTensor] = {}

    def key_of(parameter: str) -> str:
        if parameter not in keys:
            raise _unmergeable(folder, f"it changes {parameter}, which the base model lacks")
        if owners[keys[parameter]] > 1:
            raise _unmergeable(folder, f"it changes {parameter}, which is tied to another weight")
        return keys[parameter]

    # Whole tensors come first: an embedding may be both saved and adapted.
    for name, tensor in sorted(tensors.items(), key=lambda item: ".lora_" in item[0]):
        factor = _FACTOR.fullmatch(name)
        key = key_of(f"{factor['path']}.weight" if factor else name.replace(".base_layer.", "."))
        if key not in weights:
            continue
        base = changed.get(key, weights[key])
        if not factor:
            if tensor.shape != base.shape:
                raise _unmergeable(folder, f"its {name} is {tensor.shape}, not {base.shape}")
            changed[key] = cast(tensor, base.dtype, key)
            continue
        side = factor.start("side" if factor["side"] else "table")
        a, b = (tensors.get(name[:side] + letter + name[side + 1 :]) for letter in "AB")
        if a is None or b is None:
            raise _unmergeable(folder, f"it has only one of the two factors of {factor['path']}")
        if name[side] == "A":
            transposed = bool(factor["table"] or config.get("fan_in_fan_out"))
            product = (b.shape[0], a.shape[-1])
            # PEFT corrects fan_in_fan_out layer by layer, and records only its last choice.
            if base.shape[::-1] == product != base.shape or base.shape == product != product[::-1]:
                transposed = base.shape != product
            fits = sorted(base.shape) == sorted(product) and b.shape[1:] == a.shape[:-1]
            if not fits or len(a.shape) != 2:
                cause = f"{b.shape} times {a.shape} doesn't fit {key}, which is {base.shape}"
                raise _unmergeable(folder, cause)
            scale = _scale(folder, config, factor["path"], a.shape[0])
            merged = MergedTensor(base.dtype, base.shape, base, a, b, scale, transposed, key)
            changed[key] = base if isinstance(base, AbsentTensor) else merged
    if not changed:
        raise _unmergeable(folder, "it changes no weight that the model uses")
    return changed
