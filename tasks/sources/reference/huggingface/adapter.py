"""A LoRA adapter as PEFT loads it, into a copy of the model that has no weights.

PEFT reads the config, wraps the modules that it targets, and places the adapter's tensors. The
wrappers then say what becomes of each of the model's own weights.
"""

from __future__ import annotations

import copy
import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import other as wrappers
from peft.utils.constants import DUMMY_TARGET_MODULES
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from hloflow.spec.errors import InputError, some
from hloflow.storage.fs import files
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.reference.huggingface.deferred import as_stored, rows, stored
from hloflow.tasks.sources.reference.huggingface.merging import NAME, merged
from hloflow.tasks.sources.reference.huggingface.stock_files import open_file
from hloflow.tasks.sources.reference.unwrapping import without_wrappers

_PREFIX = "base_model.model."
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_ABOUT_THE_MODEL = ("task_type", "modules_to_save", "trainable_token_indices", "target_parameters")
"""The settings that need the whole model, and not only the layers that have factors."""


@dataclass(frozen=True)
class _Change:
    """What PEFT does to one weight."""

    replacement: Tensor | None
    layers: list[tuple[Module, dict[str, Tensor]]]
    """Its wrappers from the innermost, each with its own tensors."""

    def of(self, base: Tensor) -> Tensor:
        if self.replacement is not None:
            base = stored(base.shape, base.dtype, partial(rows, self.replacement.to(base.dtype)))
        for layer, own in self.layers:
            base = merged(layer, own, base)
        return base


class PeftAdapter:
    def __init__(self, folder: str, left_out: Collection[str], scratch: Path) -> None:
        self._folder = folder
        self._config = json.loads(files.read_bytes(files.join(folder, "adapter_config.json")))
        urls = (files.join(folder, f"adapter_model.{ending}") for ending in ("safetensors", "bin"))
        held = without_wrappers(open_file(next(filter(files.stat, urls)), scratch)).items()
        self._tensors = {k.removeprefix(_PREFIX): t for k, t in held if k not in left_out}
        self._left_out = {key.removeprefix(_PREFIX) for key in left_out}
        self._paths = {name.partition(".lora_")[0] for name in self._tensors if ".lora_" in name}
        self._apart: set[str] = set()

    def merged_experts(self, checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those that it has one by one, as a checkpoint does, before transformers fuses them."""
        paths = (path for path in self._paths if _ONE_EXPERT.search(path))
        self._apart = {path for path in paths if f"{path}.weight" in checkpoint}
        layers = {path: _linear(checkpoint[f"{path}.weight"]) for path in self._apart}
        return {key: change.of(checkpoint[key]) for key, change in self._alone(layers).items()}

    def merged_into(self, model: Module) -> list[tuple[str, Tensor]]:
        """Each other parameter or buffer that it changes, and its new value."""
        state, blank = model.state_dict(keep_vars=True), _without_weights(model)
        modules = dict(blank.named_modules(remove_duplicate=False))
        if all(path.replace(".base_layer", "") in modules for path in self._paths):
            found = list(self._changes(blank, self._config, self._tensors).items())
        else:
            found = self._by_older_names(blank)
        changed: dict[str, Tensor] = {}
        for slot, change in found:
            changed[slot] = change.of(changed.get(slot, as_stored(state[slot])))
        return [(slot, tensor.to(state[slot].dtype)) for slot, tensor in changed.items()]

    def _by_older_names(self, blank: Module) -> list[tuple[str, _Change]]:
        """Its config names the layers as they were then, so PEFT is shown them by those names."""
        slots = _in_model(blank, [f"{path}.weight" for path in self._paths - self._apart])
        layers = {}
        for name, slot in slots.items():
            module = blank.get_submodule(slot.removesuffix(".weight"))
            # A router was a linear layer once, and now has a class of its own.
            router = type(module).__name__.endswith(("Router", "Gate"))
            layers[name.removesuffix(".weight")] = (
                _linear(module.weight) if router else copy.deepcopy(module)
            )
        whole = _in_model(blank, [name for name in self._tensors if ".lora_" not in name])
        tensors = {slot: self._tensors[name] for name, slot in whole.items()}
        untargeted = self._config | {"target_modules": DUMMY_TARGET_MODULES}
        untargeted |= {"layers_to_transform": None, "layers_pattern": None}
        return [
            *self._changes(blank, untargeted, tensors).items(),
            *((slots[name], change) for name, change in self._alone(layers).items()),
        ]

    def _alone(self, layers: Mapping[str, Module]) -> dict[str, _Change]:
        """The factors' changes to a model that has only these layers."""
        root = torch.nn.Module()
        for path, layer in layers.items():
            *parents, leaf = path.split(".")
            owner = root
            for name in parents:
                owner = owner._modules.setdefault(name, torch.nn.Module())
            owner.add_module(leaf, layer)
        tensors = {n: t for n, t in self._tensors.items() if n.partition(".lora_")[0] in layers}
        settings = self._config | dict.fromkeys(_ABOUT_THE_MODEL) | {"ensure_weight_tying": False}
        return self._changes(root, settings, tensors) if layers else {}

    def _changes(
        self, blank: Module, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> dict[str, _Change]:
        try:
            with warnings.catch_warnings(action="ignore"):
                placed = _load(blank, settings, tensors, self._left_out)
        except (ValueError, TypeError, KeyError, IndexError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise self._refusal(f"{type(error).__name__}: {cause}") from error
        state = blank.state_dict(keep_vars=True)
        if ignored := [name for name in placed if name not in state and ".lora_" in name]:
            modules = dict.fromkeys(name.partition(".lora_")[0] for name in ignored)
            raise self._refusal(
                f"it has updates for {some(modules, 3)}, which its config doesn't target",
                f"If they aren't meant to be used, pass --leave-out {next(iter(modules))}.",
            )
        loaded = {}
        for name in (name for name in state if name in placed):
            if (has := list(placed[name].shape)) != (needs := list(state[name].shape)):
                raise self._refusal(f"its {name} is {has}, and its config makes that {needs}")
            loaded[id(state[name])] = placed[name]  # Tied weights are loaded together.
        return dict(_walk(blank, "", [], loaded))

    def _refusal(self, cause: str, fix: str = "") -> InputError:
        return InputError(
            f"PEFT can't load the adapter {self._folder}: {cause}",
            "Check that adapter_config.json is the one that was saved with its tensors.",
            fix,
        )


def _load(
    blank: Module, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], left_out: set[str]
) -> dict[str, Tensor]:
    """Have PEFT wrap `blank`, and give the tensors under the names that it would load them to."""
    # The initial values are overwritten, and some ways of choosing them read the weights.
    config = peft.LoraConfig.from_peft_type(**{**settings, "init_lora_weights": False})
    kind = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)
    with torch.device("meta"):
        wrapped = kind(blank, config)
    placed: dict[str, Tensor] = {}
    wrapped.load_state_dict = lambda given, **_: placed.update(given)
    given = {_PREFIX + name: t for name, t in {**dict.fromkeys(left_out), **tensors}.items()}
    kept = {name: t for name, t in given.items() if t is not None or ".lora_" not in name}
    peft.set_peft_model_state_dict(wrapped, kept)
    return {name.removeprefix(_PREFIX): t for name, t in placed.items() if t is not None}


def _walk(
    module: Module, prefix: str, around: list[Module], loaded: Mapping[int, Tensor]
) -> Iterator[tuple[str, _Change]]:
    """The weights below a module that PEFT changes. `around` are the layers that wrap it."""
    if isinstance(module, wrappers.ModulesToSaveWrapper):
        yield from _walk(module.modules_to_save[NAME], prefix, around, loaded)
    elif isinstance(module, wrappers.TrainableTokensWrapper):
        yield from _walk(module.token_adapter, prefix, around, loaded)
    elif isinstance(module, BaseTunerLayer):
        yield from _walk(module.base_layer, prefix, [module, *around], loaded)
    else:
        for leaf, tensor in {**module._parameters, **module._buffers}.items():
            mine = (each for each in around if getattr(each, "parameter_name", "weight") == leaf)
            layers = [(layer, own) for layer in mine if (own := _own(layer, loaded))]
            if layers or id(tensor) in loaded:
                yield prefix + leaf, _Change(loaded.get(id(tensor)), layers)
        for name, child in module._modules.items():
            yield from _walk(child, f"{prefix}{name}.", [], loaded) if child is not None else ()


def _own(layer: Module, loaded: Mapping[int, Tensor]) -> dict[str, Tensor]:
    """Nothing for a layer that the adapter has no tensors for, which stays as it is."""
    named = ((n, p) for n, p in layer.named_parameters() if not n.startswith("base_layer."))
    return {name: loaded[id(each)] for name, each in named if id(each) in loaded}


def _without_weights(model: Module) -> Module:
    def blank(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return torch.empty(tensor.shape, dtype=dtype, device="meta")

    copies = {id(each): torch.nn.Parameter(blank(each), False) for each in model.parameters()}
    return copy.deepcopy(model, copies | {id(each): blank(each) for each in model.buffers()})


def _linear(weight: Tensor) -> Module:
    return torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")


def _in_model(model: Module, names: Collection[str]) -> dict[str, str]:
    """An adapter may be older than the model's present names, or lack the base model's prefix."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    state = model.state_dict(keep_vars=True)
    rename, scope = core_model_loading.rename_source_key, (model.base_model_prefix, state)
    plain = {n: n.replace(".base_layer.", ".") for n in names}
    return {n: p if p in state else rename(p, renamings, [], *scope)[0] for n, p in plain.items()}
