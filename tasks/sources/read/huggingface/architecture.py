"""The transformers config and model class that a source names."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.storage.fs import files
from hloflow.tasks.base.locate.model_folder import CONFIG, ModelFolders
from hloflow.tasks.sources.read.huggingface import rope_settings
from hloflow.tasks.sources.read.huggingface.sentence_modules import ENCODER

Config = Any
Fields = Mapping[str, Any]

_AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModel")
_GENERATING = _AUTO_CLASSES[:2]


def load_architecture(
    source: ModelFolders, fields: Fields, head: str | None = None
) -> tuple[Config, Any]:
    """The config and the model's class. The source's own code runs only if it is trusted.

    `head` is the name of a class, or of an Auto class, that overrules the config's.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    url = files.join(source.folder, CONFIG)
    own_code = _own_model_class(fields, head)
    if not (own_code and source.trust_remote_code):
        _require_built_in(url, fields, own_code)
        own_code = None
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        plain = {name: value for name, value in fields.items() if name != "transformers_weights"}
        Path(folder, CONFIG).write_text(json.dumps(plain))
        for place in (*reversed(source.folders), source.folder) if own_code else ():
            for name in (name for name in files.top_level(place) if name.endswith(".py")):
                Path(folder, name).write_bytes(files.read_bytes(files.join(place, name)))
        try:
            trusted = own_code is not None
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
            if own_code:
                found = get_class_from_dynamic_module(own_code, folder)
            else:
                found = _with_head(config, head) or named_class(config) or _usual_class(config)
        except Exception as error:  # Configs check themselves with errors of every kind.
            raise unusable_config(source, error) from error
    rope_settings.require_all_used(fields, config, url)
    return config, found


def unusable_config(source: ModelFolders, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:300]
    return InputError(
        f"transformers can't build a model from {files.join(source.folder, CONFIG)}: "
        f"{type(error).__name__}: {cause}",
        f"Check that transformers {transformers.__version__} itself loads this model.",
    )


def _class_names(fields: Fields) -> list[str]:
    names = fields.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def _own_model_class(fields: Fields, head: str | None) -> str | None:
    """The `module.Class` of a model that comes with its code."""
    auto_map = fields.get("auto_map")
    if not isinstance(auto_map, dict):
        return None
    offered = [str(path) for auto, path in auto_map.items() if auto.startswith("AutoModel")]
    if asked := auto_map.get("AutoModel" if head == ENCODER else head):
        return str(asked)
    names = [head, *(name.removeprefix("FSDP") for name in _class_names(fields))]
    named = [path for name in names for path in offered if path.rpartition(".")[2] == name]
    usual = [str(auto_map[auto]) for auto in _AUTO_CLASSES if auto in auto_map]
    return next(iter(named + usual + offered), None)


def _require_built_in(url: str, fields: Fields, own_code: str | None) -> None:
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


def class_in(table: Any, config: Config) -> Any:
    """The class that one of transformers' tables has for this kind of config, or None."""
    found = table.get(type(config), None)
    return found[0] if isinstance(found, tuple) else found


def _model_class(name: str) -> Any:
    named = getattr(transformers, name, None) if name[:1].isupper() else None
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    return named if is_model else None


def _by_auto_class(config: Config, name: str) -> Any:
    table = getattr(getattr(transformers, name, None), "_model_mapping", None)
    return None if table is None else class_in(table, config)


def named_class(config: Config) -> Any:
    """The class that `architectures` means, or None if it names none that can be recognised.

    Wrappers put their own name in front, as FSDP2 does, and an Auto class goes by the config's
    `model_type` whatever the name starts with.
    """
    for name in map(str, config.architectures or ()):
        endings = (name[capital.start() :] for capital in re.finditer("[A-Z]", name))
        exact = next(filter(None, map(_model_class, endings)), None)
        if exact and exact.config_class is type(config):
            return exact
        task = re.search(r"For[A-Z]\w*$", name)
        if found := (task and _by_auto_class(config, f"AutoModel{task[0]}")) or _model_class(name):
            return found
        if re.search(r"(LMHeadModel|ForConditionalGeneration)$", name):
            return _usual_class(config)
    return None


def _with_head(config: Config, head: str | None) -> Any:
    if head is None or not head.startswith("AutoModel"):
        return head and _model_class(head)
    if head in _GENERATING and (named := named_class(config)) and named.can_generate():
        return named
    if head == ENCODER and "Encoder" not in getattr(_by_auto_class(config, head), "__name__", ""):
        head = "AutoModel"
    if found := _by_auto_class(config, head):
        return found
    raise ValueError(f"it has no {head} for {config.model_type}")


def _usual_class(config: Config) -> Any:
    heads = ("AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModelForCausalLM")
    found = (_by_auto_class(config, head) for head in heads)
    return next(filter(None, found), None) or _with_head(config, "AutoModel")
