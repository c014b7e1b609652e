"""The transformers config and model class that a source names."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.storage import files
from hloflow.tasks.read.pytorch.source import CONFIG, Source

Config = Any

_AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModel")


def load_architecture(source: Source) -> tuple[Config, Any]:
    """The config and the model's class. The source's own code runs only if it is trusted."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    url = files.join(source.folder, CONFIG)
    text = files.read_bytes(url)
    fields = json.loads(text)
    own_code = _own_model_class(fields)
    if not (own_code and source.trust_remote_code):
        _require_built_in(url, fields, own_code)
        own_code = None
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        Path(folder, CONFIG).write_bytes(text)
        for name, file in files.list_files(source.folder).items() if own_code else ():
            if name.endswith(".py") and "/" not in name:
                Path(folder, name).write_bytes(files.read_bytes(file.url))
        try:
            trusted = own_code is not None
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
            if own_code:
                return config, get_class_from_dynamic_module(own_code, folder)
            return config, _built_in_class(config)
        except Exception as error:  # Configs check themselves with errors of every kind.
            raise unusable_config(source, error) from error


def unusable_config(source: Source, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:300]
    return InputError(
        f"transformers can't build a model from {files.join(source.folder, CONFIG)}: "
        f"{type(error).__name__}: {cause}",
        f"Check that transformers {transformers.__version__} itself loads this model.",
    )


def _class_names(fields: dict[str, Any]) -> list[str]:
    names = fields.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def _own_model_class(fields: dict[str, Any]) -> str | None:
    """The `module.Class` of a model that comes with its code."""
    auto_map = fields.get("auto_map")
    if not isinstance(auto_map, dict):
        return None
    offered = [str(path) for auto, path in auto_map.items() if auto.startswith("AutoModel")]
    named = [path for path in offered if path.rpartition(".")[2] in _class_names(fields)]
    usual = [str(auto_map[auto]) for auto in _AUTO_CLASSES if auto in auto_map]
    return next(iter(named + usual + offered), None)


def _require_built_in(url: str, fields: dict[str, Any], own_code: str | None) -> None:
    kind = str(fields.get("model_type") or "")
    known = kind in transformers.CONFIG_MAPPING
    foreign = any(not hasattr(transformers, name) for name in _class_names(fields))
    if own_code and (foreign or not known):
        raise InputError(
            f"{url} needs remote code: its model is {own_code}, which comes with the checkpoint",
            "Read that code, and pass --trust-remote-code if you are willing to run it.",
        )
    if not kind:
        raise InputError(
            f"{url} has no model_type, so it isn't a transformers config",
            "Name a folder that save_pretrained wrote.",
        )
    if not known:
        raise InputError(
            f"transformers {transformers.__version__} doesn't know the model_type {kind} of {url}",
            did_you_mean(kind, transformers.CONFIG_MAPPING.keys(), 0.8)
            or "Export the model to StableHLO another way and convert that.",
        )


def _built_in_class(config: Config) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    heads = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    mapping = next((head for head in heads if type(config) in head), transformers.MODEL_MAPPING)
    found = mapping[type(config)]
    return found[0] if isinstance(found, tuple) else found
