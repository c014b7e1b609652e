"""A PEFT LoRA adapter's files, and what they do to which weight of its base model."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from hloflow.spec.errors import InputError
from hloflow.spec.options import is_named
from hloflow.spec.signature import Record
from hloflow.storage import hub
from hloflow.storage.checkpoints.wrappers import unwrapped
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.locate.model_folder import ADAPTER_CONFIG, read_json, weights_entry
from hloflow.tasks.base.model import LowRankUpdate, TrainedRows, Transforms
from hloflow.tasks.sources.read.huggingface.checkpoint import read_weights

_FACTOR = re.compile(r"(?P<path>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table>[AB]))")
_MAGNITUDE = re.compile(r"(?P<path>.+)\.lora_magnitude_vector(\.weight)?")
_TOKENS = re.compile(r"(?P<path>.+)\.token_adapter\.trainable_tokens_delta")
_TWIN = re.compile(r"\.(modules_to_save|original_module)\.")
_NOT_A_PLAIN_SUM = re.compile(
    r"use_(?!rslora$|dora$).*|(?!(eva|corda|loftq|astra|lora_ga|megatron|runtime)_).*_config|lora_bias"
    r"|layer_replication|alora_invocation_tokens"
)
"""PEFT turns each variant on with a `use_…` or a `…_config`, so later ones are refused too."""
_LEAVES_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The initialisations that don't also change the base model's weights."""
_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class AdapterOutline(Record):
    """What an adapter does to its base model, but for the values. Names are the adapter's."""

    folder: str = Field(exclude=True)
    head: str | None
    """The class, or the Auto class, that it was trained in."""
    whole: dict[str, tuple[int, ...]]
    """The shapes of the tensors that it carries whole."""
    copied: tuple[str, ...]
    """Those of them that PEFT trained as copies, apart from any weight that they were tied to."""
    factored: tuple[str, ...]
    """The weights that it has factors for."""
    tokens: tuple[str, ...]
    """The weights in which it has trained the rows of some tokens."""
    parameters: tuple[str, ...]
    """PEFT's `target_parameters`."""


class FusedTarget(Record):
    """A parameter that holds all of a layer's experts, or another with no layer of its own."""

    parameter: str
    shape: tuple[int, ...]
    transposed: bool
    places: dict[str, tuple[int, int] | None]
    """For each key that makes it: its expert and its first row, or None if it is the whole."""


class Adapted(Record):
    """Where an adapter's names fall among the keys of its base model's checkpoint."""

    copies: dict[str, str]
    """New keys for tied weights that an adapter may part, and the key that each starts from."""
    targets: dict[str, tuple[str, ...]]
    """For each name in an adapter's outline, the keys that it changes: first its own."""
    fused: dict[str, FusedTarget]
    """Those of the names that are parameters of PEFT's `target_parameters`."""
    by_columns: tuple[str, ...] = ()
    """Those whose module has a column for each output, as an embedding and GPT-2's layers do."""
    tokens: dict[str, tuple[str, ...]] = {}  # noqa: RUF012  (pydantic copies it)
    """For each name that has trained tokens, the keys that take them."""


def unmergeable(folder: str, cause: str) -> InputError:
    return InputError(
        f"can't merge the adapter {folder}: {cause}",
        "Check that the base model is the right one, or merge with PEFT's merge_and_unload and "
        "convert the result.",
    )


class Adapter:
    """An adapter's folder, read."""

    def __init__(self, folder: str, leave_out: Sequence[str]) -> None:
        self._folder, self._config = folder, _plain_config(folder)
        entry = weights_entry(folder, hub.ADAPTER_FILES)
        if entry is None:
            raise InputError(
                f"{folder} has no {hub.ADAPTER_FILES[0]}", "Download or save it again."
            )
        self._whole: dict[str, LazyTensor] = {}
        self._factors: dict[str, dict[str, LazyTensor]] = {}
        self._tokens: dict[str, LazyTensor] = {}
        self.left_out: list[str] = []
        held = read_weights(entry.url, optional=False) or {}
        self.keys, self._magnitudes = list(held), dict[str, LazyTensor]()
        for key, tensor in unwrapped(held, entry.url).items():
            name = key.removeprefix("base_model.model.")
            if is_named(key, leave_out) or is_named(name, leave_out):
                self.left_out.append(key)
            elif magnitude := _MAGNITUDE.fullmatch(name):
                self._magnitudes[f"{magnitude['path']}.weight"] = tensor
            elif factor := _FACTOR.fullmatch(name):
                weight = f"{factor['path']}.weight"
                self._factors.setdefault(weight, {})[factor["side"] or factor["table"]] = tensor
            elif tokens := _TOKENS.fullmatch(name):
                self._tokens[f"{tokens['path']}.weight"] = tensor
            else:
                self._whole[re.sub(r"(\.token_adapter)?\.base_layer\.", ".", name)] = tensor
        directed = self._factors.keys() if self._config.get("use_dora") else set()
        if odd := sorted(directed ^ self._magnitudes.keys()):
            raise unmergeable(
                folder, f"use_dora and its tensors disagree on a magnitude for {odd[0]}"
            )
        # Beside an enlarged embedding's tokens, PEFT writes them again for a head that is tied.
        if listed := [name for name in self._tokens if self._indices(name)]:
            self._tokens = {name: self._tokens[name] for name in listed}
        # Beside a module to save, PEFT may write it again, and the one that it replaced.
        for name in list(self._whole):
            if (own := _TWIN.sub(".", name)) != name and own in self._whole:
                del self._whole[name]

    def outline(self) -> AdapterOutline:
        task, mapping = self._config.get("task_type"), self._config.get("auto_mapping") or {}
        if task and task not in _HEADS:
            raise unmergeable(self._folder, f"its task_type is {task}")
        saved = self._config.get("modules_to_save") or ()
        apart = () if self._config.get("ensure_weight_tying") else self._whole
        return AdapterOutline(
            folder=self._folder,
            head=_HEADS[task] if task else mapping.get("base_model_class"),
            whole={name: tensor.shape for name, tensor in self._whole.items()},
            copied=tuple(name for name in apart if any(f"{module}." in name for module in saved)),
            factored=tuple(self._factors),
            tokens=tuple(self._tokens),
            parameters=tuple(map(str, self._config.get("target_parameters") or ())),
        )

    def changes(self, weights: Mapping[str, LazyTensor], adapted: Adapted) -> Transforms:
        targets, fused = adapted.targets, adapted.fused
        replacements = {
            key: tensor
            for name, tensor in self._whole.items()
            for key in targets[name]
            if key in weights
        }
        updates: dict[str, LowRankUpdate | TrainedRows] = {
            key: self._update(name, replacements.get(key, weights[key]), key, adapted)
            for name in self._factors
            if name not in fused and (key := targets[name][0]) in weights
        }
        for name, target in fused.items():
            update = self._fused_update(name, target)
            updates |= {
                k: replace(update, place=at) for k, at in target.places.items() if k in weights
            }
        for name, keys in adapted.tokens.items():
            for key in (key for key in keys if key in weights):
                if key in updates:
                    raise unmergeable(self._folder, f"it has both factors and tokens for {key}")
                updates[key] = self._rows(name, replacements.get(key, weights[key]), key)
        if not replacements and not updates:
            raise unmergeable(self._folder, "it changes no weight that the model uses")
        return Transforms(replacements=replacements, updates=updates)

    def _indices(self, name: str) -> Any:
        path, tokens = name.removesuffix(".weight"), self._config.get("trainable_token_indices")
        if isinstance(tokens, dict):
            return next((own for module, own in tokens.items() if path.endswith(module)), None)
        return tokens

    def _rows(self, name: str, base: LazyTensor, key: str) -> TrainedRows:
        values, tokens = self._tokens[name], self._indices(name)
        listed = isinstance(tokens, list) and all(type(token) is int for token in tokens)
        if not tokens or not listed or values.shape != (len(set(tokens)), *base.shape[1:]):
            cause = f"its trainable_token_indices don't fit its {values.shape} rows for {key}"
            raise unmergeable(self._folder, cause)
        if outside := [token for token in tokens if not 0 <= token < base.shape[0]]:
            raise InputError(
                f"can't merge the adapter {self._folder}: it has trained token {outside[0]}, and "
                f"{key} has only {base.shape[0]} rows",
                "Name the enlarged base model with --checkpoint, or save the adapter with "
                "save_embedding_layers=True.",
            )
        return TrainedRows(tuple(tokens), values)

    def _pair(self, name: str) -> tuple[LazyTensor, LazyTensor]:
        if len(factors := self._factors[name]) != 2:
            path = name.removesuffix(".weight")
            raise unmergeable(self._folder, f"it has only one of the two factors of {path}")
        return factors["A"], factors["B"]

    def _fused_update(self, name: str, target: FusedTarget) -> LowRankUpdate:
        (a, b), (*outer, height, width) = self._pair(name), target.shape
        height, width = (width, height) if target.transposed else (height, width)
        experts, ranks = math.prod(outer), a.shape[0]
        if (a.shape, b.shape) != ((ranks, width), (height, ranks)) or ranks % experts:
            cause = (
                f"{b.shape} times {a.shape} doesn't fit {target.parameter}, which is {target.shape}"
            )
            raise unmergeable(self._folder, cause)
        scale = self._scale(target.parameter, ranks // experts)
        return LowRankUpdate(a, b, scale, target.transposed, experts=experts)

    def _update(self, name: str, base: LazyTensor, key: str, adapted: Adapted) -> LowRankUpdate:
        path, (a, b) = name.removesuffix(".weight"), self._pair(name)
        # PEFT goes by each module's class, whatever the config's fan_in_fan_out says.
        transposed, product = name in adapted.by_columns, (*b.shape[:1], *a.shape[1:])
        fits = base.shape == (product[::-1] if transposed else product)
        if not fits or len(a.shape) < 2 or math.prod(b.shape[1:]) != a.shape[0]:
            cause = f"{b.shape} times {a.shape} doesn't fit {key}, which is {base.shape}"
            raise unmergeable(self._folder, cause)
        magnitude = self._magnitudes.get(name)
        if magnitude and math.prod(magnitude.shape) != b.shape[0]:
            raise unmergeable(self._folder, f"the magnitude of {path} is {magnitude.shape}")
        return LowRankUpdate(a, b, self._scale(path, a.shape[0]), transposed, magnitude)

    def _scale(self, path: str, rank: int) -> float:
        try:
            alpha = self._config.get("lora_alpha", 8)
            for pattern, value in (self._config.get("alpha_pattern") or {}).items():
                if re.search(rf"(^|\.)({pattern})$", path):
                    alpha = value
                    break
            return float(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))
        except (TypeError, AttributeError, ZeroDivisionError, re.error) as error:
            cause = f"its lora_alpha or alpha_pattern is wrong ({error})"
            raise unmergeable(self._folder, cause) from None


def _plain_config(folder: str) -> dict[str, Any]:
    config: dict[str, Any] = read_json(folder, ADAPTER_CONFIG)
    variant = next((n for n, on in config.items() if on and _NOT_A_PLAIN_SUM.fullmatch(n)), None)
    if str(config.get("init_lora_weights") or False).lower() not in _LEAVES_THE_BASE:
        variant = f"init_lora_weights={config['init_lora_weights']}"
    if config.get("peft_type", "LORA") != "LORA":
        variant = f"peft_type={config['peft_type']}"
    if variant:
        raise InputError(
            f"can't merge the adapter {folder}: it uses {variant}, and only LoRA and DoRA are read",
            "Merge it with PEFT's merge_and_unload, and convert the result.",
        )
    return config
