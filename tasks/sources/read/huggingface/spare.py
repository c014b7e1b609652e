"""What can be shown about the tensors of a checkpoint that its model has no place for."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from hloflow.spec.errors import InputError
from hloflow.spec.signature import TensorSpec
from hloflow.tasks.sources.calling.arrays import Module
from hloflow.tasks.sources.read.huggingface.architecture import Config, class_in
from hloflow.tasks.sources.read.huggingface.parameters import CheckpointMatch
from hloflow.tasks.sources.read.leftovers import DRAFT, TOWER

_BY_NAME = {
    DRAFT: r"(^|\.)(mtp|mtp_layers|medusa_heads?|draft_heads?)\.",
    "constant tables, which the model computes": (
        r"(^|\.)((attn|attention)\.(bias|masked_bias|causal_mask)|position_ids|_float_tensor"
        r"|relative_position_index|(en|de)coder\.version|_extra_state)$"
    ),
}
_TOWER = re.compile(
    r"(^|\.)((vision|audio)_(tower|model|encoder)|visual|multi_modal_projector|mm_projector"
    r"|embed_(vision|audio)|image_newline)(\.|$)"
)
_GENERAL_TASKS = ("", "FOR_PRETRAINING_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def explain(model: Module, spare: Mapping[str, TensorSpec], saved_as: Any) -> dict[str, str]:
    """For each tensor that can't change the answer, what it is.

    `saved_as` is the class that the checkpoint is of, which an adapter may give another head.
    """
    known = {name: kind for name in spare if (kind := _by_name(model, name))}
    # The classes that this model may have been trained from. A task's own head is in none.
    tables = (getattr(transformers, f"MODEL_{task}MAPPING") for task in _GENERAL_TASKS)
    relatives = (class_in(table, model.config) for table in tables)
    for other in dict.fromkeys((saved_as, *relatives)) if len(known) < len(spare) else ():
        rest = {name: spec for name, spec in spare.items() if name not in known}
        if not rest or other in (None, type(model)):
            continue
        placed = rest.keys() - _unplaced(other, model.config, rest)
        known |= dict.fromkeys(placed, f"parts of a head that {type(model).__name__} doesn't have")
    return known


def _by_name(model: Module, name: str) -> str | None:
    if kind := next((kind for kind, form in _BY_NAME.items() if re.search(form, name)), None):
        return kind
    text = model.config.get_text_config(decoder=True)
    drafts = max(getattr(text, count, None) or 0 for count in _DRAFT_COUNTS)
    layer = re.search(r"(^|\.)layers\.(\d+)\.", name)
    if drafts and layer and 0 <= int(layer[2]) - text.num_hidden_layers < drafts:
        return DRAFT
    if model.main_input_name == "input_ids" and _TOWER.search(name):
        return TOWER
    # These match anywhere, so GPT-2's `attn.bias` would take the trained `c_attn.bias` too.
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    if any(re.search(rf"(?<!\w)({pattern})", name) for pattern in ignored):
        return f"tensors that transformers knows {type(model).__name__} to do without"
    return None


def _unplaced(model_class: Any, config: Config, tensors: Mapping[str, TensorSpec]) -> set[str]:
    try:
        with torch.device("meta"):
            other = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
        return set(CheckpointMatch(other, tensors, "").unexpected)
    except (InputError, ValueError, AttributeError, TypeError):  # This config can't make one.
        return set(tensors)
