"""Recognising credentials, so that they are refused in locations and redacted from messages."""

from __future__ import annotations

import os
import re
from typing import Any

HIDDEN = "***"

# A password may hold slashes, as AWS's keys do. `az://container@account` has none, and is fine.
_PASSWORD = r"://[^/@\s:]*:[^@\s]*@"
_USER_INFO = re.compile(rf"{_PASSWORD}|(?:(?<=http)|(?<=https))://[^/@\s]+@")
_SIGNED = r"[?&;][\w-]*(?:[Ss]ig|[Tt]oken|[Kk]ey|[Ss]ecret|[Cc]redential|[Pp]assword)[\w-]*="
_QUERY = re.compile(rf"({_SIGNED})[^&;\s]+", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"secret(?!s?_?(name|ref))|passw|token(?![a-z])|auth_string|connection_string"
    r"|(api|access|account)_?key",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""([\w-]+)["']?\s*[=:]\s*(?=["']?(\$\{|.))""")
_SHORTEST_SECRET = 8
"""Redacting shorter values, such as `1` or `false`, would garble ordinary words."""

PLAIN_LOCATION = rf"^(?!.*{_PASSWORD})(?!.*://.*{_SIGNED})"
"""A JSON Schema pattern for a path or URL that holds no credentials."""

API_KEY = "HLOFLOW_API_KEY"
"""The variable with the key of an HTTP endpoint."""


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def in_url(text: str) -> bool:
    return "://" in text and bool(_USER_INFO.search(text) or _QUERY.search(text))


def redact(text: str) -> str:
    """`text` without the secrets of its URLs, or the value of any secret environment variable."""
    if "://" in text:
        text = _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(f"://{HIDDEN}@", text))
    for name, value in list(os.environ.items()):
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret_name(name):
            text = text if os.path.exists(value) else text.replace(value, HIDDEN)
    return text


def in_argument(argument: str) -> bool:
    """Whether `NAME=VALUE` gives a secret outright, at any depth, and not as `${VARIABLE}`."""
    outright = (name for name, value in _ASSIGNMENT.findall(argument) if value != "${")
    return in_url(argument) or any(map(is_secret_name, outright))


def scrub(value: Any) -> Any:
    """JSON-like parameters, fit to be stored."""
    if isinstance(value, dict):
        return {key: scrub(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(scrub, value))
    if isinstance(value, str) and re.match(r"\w+=", value) and in_argument(value):
        return f"{value.partition('=')[0]}={HIDDEN}"
    return redact(value) if isinstance(value, str) and in_url(value) else value
