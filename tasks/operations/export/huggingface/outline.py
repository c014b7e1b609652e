"""What transformers makes of a bundle's config and of its weights' names."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hloflow.spec import digests
from hloflow.spec.signature import Record
from hloflow.storage.cache import Cache
from hloflow.storage.code_digest import code_digest
from hloflow.tasks.base.locate.model_folder import ModelFolders
from hloflow.tasks.base.process import child
from hloflow.tasks.base.process.memory import uncollected
from hloflow.tasks.sources.read.huggingface.export_cache import library_versions

EXPERT = re.compile(r"(?P<layer>.*\.experts)\.\d+\.\w+\.weight")
"""The key of one expert's matrix."""


class Outline(Record):
    architecture: str
    linear: dict[str, str]
    """The module of each key that is a linear layer's weight, as it is stored."""
    head: str | None
    """The module that gives the logits."""
    converted: frozenset[str]
    """The matrices that transformers joins or splits as it loads them, such as experts'."""
    owners: dict[str, str]
    """For a tied weight that is held only under its second name, its first."""
    untied: bool
    """Whether weights that the config ties are held apart."""


def outline_of(
    folders: ModelFolders, config: Mapping[str, Any], keys: Sequence[str], cache: Cache
) -> Outline:
    """PyTorch is imported only for the first export of a model."""
    key = digests.digest_of(json.dumps(config), keys, library_versions(), code_digest(__name__))
    if not folders.trust_remote_code and (cached := cache.get("exports", key)):
        return Outline.model_validate_json(cached)
    made = child.call(_outline, folders, config, keys, doing="building the model from its config")
    cache.put("exports", key, made.model_dump_json().encode())
    return made


def _outline(folders: ModelFolders, fields: Mapping[str, Any], keys: Sequence[str]) -> Outline:
    with uncollected():
        import torch

        from hloflow.tasks.sources.read.huggingface.architecture import load_architecture
        from hloflow.tasks.sources.read.huggingface.parameters import destinations, tied_groups

        config, model_class = load_architecture(folders, fields)
    with torch.device("meta"):
        model = model_class._from_config(config, attn_implementation="eager")
    modules, groups = dict(model.named_modules(remove_duplicate=False)), tied_groups(model)
    placed = [(key, slot, pattern) for key, slot, pattern in destinations(model, keys) if slot]
    slots = {key: slot for key, slot, pattern in placed if pattern is None}
    held, head = set(slots.values()), model.get_output_embeddings()
    paths = {key: slot.removesuffix(".weight") for key, slot in slots.items()}
    return Outline(
        architecture=model_class.__name__,
        linear={k: p for k, p in paths.items() if isinstance(modules.get(p), torch.nn.Linear)},
        head=next((path for path, module in modules.items() if module is head), None),
        converted=frozenset(k for k, _, pattern in placed if pattern and k.endswith(".weight")),
        owners={
            key: groups[slot][0]
            for key, slot in slots.items()
            if groups[slot][0] != slot and held.intersection(groups[slot]) == {slot}
        },
        untied=any(len(held.intersection(groups[slot])) > 1 for slot in held),
    )
