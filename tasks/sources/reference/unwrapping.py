"""A checkpoint's keys without what `torch.compile`, DDP, FSDP and activation checkpointing add.

The readers do this with `storage/checkpoints/wrappers.py`. The reference doesn't use that, so that
a tensor which a reader gives the wrong name fails validation.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar

from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

T = TypeVar("T")

_WRAPPER = re.compile(r"(?<![^.])_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.")
_DDP = "module."


def without_wrappers(tensors: Mapping[str, T]) -> dict[str, T]:
    state = {_WRAPPER.sub("", key): tensor for key, tensor in tensors.items()}
    while state and all(key.startswith(_DDP) for key in state):
        # PyTorch renames the keys in place, so one may overwrite another that has yet to move.
        state = dict(sorted(state.items(), key=lambda item: len(item[0])))
        consume_prefix_in_state_dict_if_present(state, _DDP)
    return state
