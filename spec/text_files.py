"""The text of a file that a user typed or saved."""

import json
import re

from hloflow.spec.errors import InputError


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes. Every line then ends in a line feed alone."""
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: this isn't UTF-8", "Save it as UTF-8.") from None
