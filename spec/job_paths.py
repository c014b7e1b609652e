"""A job file's paths. No shell reads them, and a pattern that can't match would wait for ever."""

from __future__ import annotations

import os
import re
import string

from hloflow.spec import credentials
from hloflow.spec.errors import InputError

FORWARD_SLASHES = "Write / between a path's parts, and not \\."

_MISTAKES = (
    (r"^%\w+%", "a variable in Windows' form", "Write it like $HOME."),
    (r"^[A-Za-z]:[/\\]", "a Windows drive", "Write the path as this machine sees it."),
    (r"\\", "a backslash", FORWARD_SLASHES),
    (r"^\w+:/(?!/)", "one slash after its scheme", "Write two, as in s3://bucket."),
    (r"^\s|\s$", "a space at its start or end", "Take it out."),
    (r"""^["'“\u2018].*["'”\u2019]$""", "a second pair of quotes", "Take it out."),
    (r"(?<!\$)\$\(|`.*`", "a shell command", "Put its result in a variable, and write $NAME."),
    (r"(?<!\$)\$\{(?!\w+\})", "a shell expression", "Write a variable as $NAME or ${NAME}."),
    (r"\{[^{}]*(,|\.\.)[^{}]*\}", "a shell's list in braces", "Use * or [...], or a job for each."),
)


def as_meant(written: str, what: str) -> str:
    """The path with its `$VARIABLE`s filled in. `what` says where it stands, for errors."""
    for pattern, mistake, fix in _MISTAKES:
        if re.search(pattern, written):
            raise InputError(f"{what} has {mistake}: {written}", fix)
    template = string.Template(written)
    for name in template.get_identifiers():
        if credentials.is_secret_name(name):
            raise InputError(
                f"{what} uses ${name}, which is named like a secret",
                "Paths are logged and recorded, so take it out, or rename a harmless variable.",
            )
        if not os.environ.get(name):
            raise InputError(
                f"{what} uses ${name}, which isn't set", "Export it, or write $$ for a plain $."
            )
    path = template.safe_substitute(os.environ)
    if path.startswith("~") and os.path.expanduser(path) == path:
        raise InputError(
            f"{what} starts with {path.partition('/')[0]}, and there is no such user",
            "Write ~/ for your own home folder, or ./~ for a name that starts with ~.",
        )
    return path
