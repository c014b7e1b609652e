"""The folder that holds a bundle: what its files are called, and which of them are ours."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress

from hloflow.spec.errors import HloflowError, InputError, IntegrityError
from hloflow.spec.manifest import MANIFEST, Manifest, reads_as_ours
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned

FOLDERS = ("programs", "weights", "executables", "reference", "reports", "assets")

STATE = ".hloflow"
"""Where a job keeps its own files while it writes the bundle."""

NEXT = f"{STATE}/next"
"""Where a bundle is built while the one that it replaces is still there."""

_PROGRAM = re.compile(r"programs/[0-9a-f]{32}\.mlirbc")
_NAMES = re.compile(
    rf"{_PROGRAM.pattern}|executables/[\w-]+/[0-9a-f]{{32}}"
    r"|weights/(model-\d{5,}-of-\d{5,}\.safetensors|model\.safetensors\.index\.json)"
    r"|weights/weights\.zarr/(.+/)?(zarr\.json|c(\.\d+)*)"
    r"|reference/case\d+-(inputs|values)\.npz"
    r"|reports/(report\.html|(run|provenance|validation)\.json)"
    r"|assets/(config|generation_config|tokenizer|tokenizer_config|tokens)\.json"
    r"|assets/(sentence_bert_config|config_sentence_transformers)\.json"
    r"|assets/chat_template\.jinja"
)
"""Every name that we give. A file that is missing here would be foreign to a killed job's rerun."""


def owned(root: str, manifest: Manifest | None) -> Owned:
    """The files that a bundle's manifest lists.

    One that is unfinished or damaged has no list, so its files are known by their names. Other
    tools use some of those, so the caller must first know that the folder is ours.
    """
    if manifest:
        return Owned.listed(root, manifest.files, FOLDERS)
    return Owned.named(root, _NAMES, FOLDERS)


def inside(root: str, path: str) -> str:
    """The URL of a bundle's file, which no link leads out of the bundle."""
    url = files.join(root, path)
    if not files.is_remote(url):
        real_root = os.path.realpath(root)
        if os.path.commonpath([real_root, os.path.realpath(url)]) != real_root:
            cause = "is a link that leads outside the bundle"
            fix = "Copy the bundle with its links resolved (cp -rL)."
            raise IntegrityError(f"{url} {cause}", fix, damaged=[path], cause=cause)
    return url


def read_manifest(root: str) -> Manifest:
    """Another tool's manifest is bad input, and a broken one of ours is damage."""
    url = inside(root, MANIFEST)
    data = files.read_bytes(url)
    # One that is cut short or zeroed says nothing of itself, so the files beside it must.
    if not reads_as_ours(data) and (_is_json(data) or not _has_programs(root)):
        raise InputError(
            f"{root} isn't a bundle: its {MANIFEST} isn't an hloflow manifest",
            "To read a bundle, pass its folder. To write one, choose a new or empty folder.",
            occupied=True,
        )
    return Manifest.decode(data, url)


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def _has_programs(root: str) -> bool:
    return any(map(_PROGRAM.fullmatch, Owned.named(root, _PROGRAM, ("programs",)).present()))


def is_swapping(root: str) -> bool:
    """Whether a complete new bundle is on its way over the one at `root`."""
    return files.stat(files.join(root, NEXT, MANIFEST)) is not None


def holds_another(root: str, manifest: Manifest) -> bool:
    with suppress(HloflowError):
        return read_manifest(root).files != manifest.files
    return False
