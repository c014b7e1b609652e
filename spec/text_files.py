"""The text of a file that a user typed or saved."""

import json
import re
from collections.abc import Iterable
from typing import Any

from hloflow.spec.errors import InputError
from hloflow.spec.sizes import MIB

MOST_TYPED_BYTES = 16 * MIB
"""The limit for a job file, `--messages` and `--mapping`."""

MOST_SAVED_BYTES = 256 * MIB
"""The limit for a checkpoint's config, index or tokenizer, and its other files of settings."""


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes. Every line then ends in a line feed alone."""
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: this isn't UTF-8", "Save it as UTF-8.") from None


def one_value_each(where: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict(pairs)`, which would silently keep the last of a key's two values."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise InputError(
                f"{where} gives {key} twice: as {found[key]!r:.60} and as {value!r:.60}",
                "Keep the one that you mean.",
            )
    return found
