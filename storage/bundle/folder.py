"""The folder that holds a bundle: what its files are called, which are ours, and reading them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import pydantic

from hloflow.spec import digests, migration
from hloflow.spec.errors import HloflowError, InputError, IntegrityError, StorageError
from hloflow.spec.manifest import FORMAT_VERSION, MANIFEST, Manifest, Weight, reads_as_ours, seal_of
from hloflow.storage.bundle.signed_blocks import SignedBlocks
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import REQUESTS_AT_ONCE, FileInfo
from hloflow.storage.fs.ownership import Owned

FOLDERS = ("programs", "weights", "executables", "reference", "reports", "assets")

STATE = ".hloflow"
"""Where a job keeps its own files while it writes the bundle."""

NEXT = f"{STATE}/next"
"""Where a bundle is built while the one that it replaces is still there."""

CODES = f"{STATE}/codes"
"""Where --quantize keeps the codes that it has chosen, until they are packed and checked."""

REPAIR = "Copy the bundle again, or convert again with --overwrite."
FOREIGN = "isn't listed in the manifest"

_PROGRAM = re.compile(r"programs/[0-9a-f]{32}\.mlirbc")
_NAMES = re.compile(
    rf"{_PROGRAM.pattern}|executables/[\w-]+/[0-9a-f]{{32}}"
    r"|weights/(model-\d{5,}-of-\d{5,}\.safetensors|model\.safetensors\.index\.json)"
    r"|weights/weights\.zarr/(.+/)?(zarr\.json|c(\.\d+)*)"
    r"|reference/(case\d+-(inputs|values)|long-text)\.npz"
    r"|reports/(report\.html|(run|provenance|validation)\.json)"
    r"|assets/(config|generation_config|tokenizer|tokenizer_config|tokens)\.json"
    r"|assets/(sentence_bert_config|config_sentence_transformers)\.json"
    r"|assets/source/((additional_chat_templates|\d+_\w+)/)?[^/]+\.(json|jinja|txt|model|py)"
    r"|assets/(chat_template|tool_use)\.jinja"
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
    # A truncated or zeroed manifest can't be recognised, so go by the files beside it.
    if not reads_as_ours(data) and (_is_json(data) or not has_programs(root)):
        raise InputError(
            f"{root} isn't a bundle: its {MANIFEST} isn't an hloflow manifest",
            "To read a bundle, pass its folder. To write one, choose a new or empty folder.",
            occupied=True,
        )
    return decode_manifest(data, url)


def decode_manifest(data: bytes, url: str) -> Manifest:
    if not seal_of(data):
        raise IntegrityError(
            f"{url} was changed or damaged: it doesn't match its own digest",
            REPAIR,
            damaged=[MANIFEST],
        )
    try:
        document = json.loads(data)
        if (version := document["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{url} has format version {version}; this hloflow reads up to {FORMAT_VERSION}",
                "Upgrade hloflow.",
            )
        return Manifest.model_validate(migration.upgraded(document))
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = str(error)
    raise InputError(f"{url} isn't a valid manifest: {cause}", "Convert the source again.")


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def has_programs(root: str) -> bool:
    return any(map(_PROGRAM.fullmatch, Owned.named(root, _PROGRAM, ("programs",)).present()))


def is_swapping(root: str) -> bool:
    """Whether a complete new bundle is being moved over the one at `root`."""
    return files.stat(files.join(root, NEXT, MANIFEST)) is not None


@dataclass(frozen=True)
class BundleFolder:
    """A manifest, and the files that it lists: each is checked against it as it is read."""

    root: str
    manifest: Manifest = field(repr=False)
    learnt_blocks: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """By a weight's checksum, those of its blocks, where the manifest has none."""
    signed_blocks: SignedBlocks = field(default_factory=SignedBlocks, repr=False, compare=False)
    serving: bool = field(default=False, compare=False)
    """Whether its answers go to users, so that nothing may change once it is read and checked."""
    kept: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    """By path, the files that `keep` has read."""

    @property
    def is_signed(self) -> bool:
        """Whether it was opened with a key."""
        return bool(self.signed_blocks.blocks)

    @property
    def maps_weights(self) -> bool:
        """A mapping takes no memory, but follows changes to its file, and faults if that is cut."""
        return not (self.serving or self.is_signed)

    def require_signed_bytes(self, path: str, offset: int, data: memoryview) -> None:
        """For bytes that were read from a part of a file."""
        url = files.join(self.root, path)
        if self.is_signed and not self.signed_blocks.covers(path, url, offset, data):
            raise self.damaged(path, "has changed since its signature was checked")

    def locate(self, path: str) -> FileInfo:
        """A listed file, known to be inside the bundle and of the recorded size."""
        record = self.manifest.files.get(path)
        if record is None:
            raise self.damaged(path, FOREIGN)
        info = files.stat(inside(self.root, path))
        if info is None:
            raise self.damaged(path, "is missing")
        if info.size != record.size:
            raise self.damaged(path, f"has {info.size} bytes and should have {record.size}")
        return info

    def read_into(self, path: str, buffer: memoryview) -> None:
        """Fill `buffer` with a whole file, checked against its digest."""
        with self.reading(path):
            files.read_into(self.locate(path).url, 0, buffer)
            if digests.digest(buffer) != self.manifest.files[path].digest:
                raise self.damaged(path, "doesn't match its digest")

    def keep(self, paths: Iterable[str]) -> None:
        """Hold small files in memory. One that can't be read fails only when it is needed."""

        def hold(path: str) -> None:
            with suppress(HloflowError):
                self.kept[path] = self.read(path)

        with ThreadPoolExecutor(REQUESTS_AT_ONCE if files.is_remote(self.root) else 1) as pool:
            list(pool.map(hold, paths))

    def read(self, path: str) -> bytes:
        if path in self.kept:
            return self.kept[path]
        with self.reading(path):
            buffer = bytearray(self.locate(path).size)
        self.read_into(path, memoryview(buffer))
        return bytes(buffer)

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Distinguish a read that fails because of `--overwrite` from one of a damaged file."""
        try:
            yield
        except (IntegrityError, InputError, StorageError, ValueError):
            # In this order, since a swap ends by replacing the manifest.
            if is_swapping(self.root):
                cause = "is being replaced by another bundle"
                fix = "Open it again. If the job that replaces it was killed, run that job again."
            elif self._holds_another():
                cause, fix = "was replaced by another bundle after it was opened", "Open it again."
            elif self._was_published_and_is_gone():
                cause, fix = "was deleted after it was opened", "Open its name again, or another."
            else:
                raise
            raise IntegrityError(
                f"{self.root} {cause}", fix, damaged=[path], replaced=True
            ) from None

    def _holds_another(self) -> bool:
        with suppress(HloflowError):
            return read_manifest(self.root).files != self.manifest.files
        return False

    def _was_published_and_is_gone(self) -> bool:
        with suppress(HloflowError):  # A draft has no record of its run, and no manifest yet.
            return bool(self.manifest.run) and not files.stat(files.join(self.root, MANIFEST))
        return False

    def damaged(self, path: str, cause: str) -> IntegrityError:
        url = files.join(self.root, path)
        return IntegrityError(f"{url} {cause}", REPAIR, damaged=[path], cause=cause)

    def changed(self, weight: Weight) -> IntegrityError:
        name = next(name for name, each in self.manifest.weights.items() if each == weight)
        return self.damaged(weight.path, f"is damaged: {name} has changed")
