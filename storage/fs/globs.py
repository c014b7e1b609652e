"""Paths as a job file writes them: relative to the file, and with wildcards, local or remote."""

from __future__ import annotations

import fnmatch
import glob
import os
import posixpath
import re

from hloflow.spec.errors import InputError
from hloflow.spec.series import NAMES_FILE
from hloflow.storage.fs import files

_WILDCARD = re.compile(r"[*?]|\[.+\]")


def resolve(path: str, folder: str) -> str:
    """`path` as an absolute location, where a relative one starts from `folder`."""
    if files.is_remote(path) or path.startswith(("/", "~")):
        return files.absolute(path)
    if files.is_remote(folder):
        return f"{files.scheme(folder)}://" + posixpath.normpath(
            posixpath.join(folder.partition("://")[2], path)
        )
    return files.absolute(os.path.join(folder, path))


def is_glob(path: str, folder: str) -> bool:
    """A file that really has such a name, like `run[1]`, is taken as it is."""
    return bool(_WILDCARD.search(path)) and not os.path.exists(resolve(path, folder))


def _split(pattern: str, folder: str) -> tuple[str, list[str]]:
    """The fixed folder that a pattern starts from, and its parts from the first wildcard on."""
    parts = pattern.rstrip("/").split("/")
    first = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    if "**" in parts:
        raise InputError(f"{pattern} has **, which isn't supported", "Write one * for each level.")
    if files.is_remote(pattern) and first < 3:
        raise InputError(f"{pattern} has a wildcard in its bucket", "Name the bucket.")
    # Only what the user wrote is a pattern: `folder` may have brackets in its name.
    return resolve("/".join([*parts[:first], ""]) or ".", folder), parts[first:]


def why_unmatched(pattern: str, folder: str) -> str:
    """Why a pattern has no match yet. It raises where waiting wouldn't bring one."""
    root, _ = _split(pattern, folder)
    if not files.is_remote(root):
        with files.explained("look in", root):  # `glob` takes what it can't read for empty.
            try:
                os.listdir(root)
            except FileNotFoundError:
                return f"nothing matches yet: there is no folder {root}"
    return "nothing matches yet"


def matches(pattern: str, folder: str) -> list[str]:
    """The files and folders that match, in order. As in a shell, hidden ones don't."""
    root, parts = _split(pattern, folder)
    if files.is_remote(root):
        heads = {tuple(path.split("/")[: len(parts)]) for path in files.list_files(root)}
        found = ["/".join(head) for head in heads if _fits(head, parts)]
    else:
        found = glob.glob("/".join(parts), root_dir=root)
    found = [path for path in found if posixpath.basename(path) != NAMES_FILE]
    return [files.join(root, path) for path in sorted(found)]


def _fits(names: tuple[str, ...], patterns: list[str]) -> bool:
    return len(names) == len(patterns) and all(
        fnmatch.fnmatchcase(name, pattern) and (pattern[0] == "." or name[:1] not in ("", "."))
        for name, pattern in zip(names, patterns, strict=True)
    )
