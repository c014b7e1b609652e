"""A job as its steps see it: absolute locations, and a quick way to tell that it changed."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from hloflow.runtime.targets.target import NO_TARGET, find_targets, target_in
from hloflow.spec import digests
from hloflow.spec.errors import InputError
from hloflow.spec.generation import SHORT, context_length
from hloflow.spec.manifest import Manifest
from hloflow.spec.options import (
    CHECKPOINTS,
    DRIVER_PATH_OPTIONS,
    PATH_OPTIONS,
    PROGRAM_OPTIONS,
    RUN_OPTIONS,
    Options,
    flag_of,
)
from hloflow.spec.series import NAMES_FILE
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.cache import Cache, default_root
from hloflow.storage.formats.tensor_files import read_arrays
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.tasks.base.locate import factory, inventory, model_folder

_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@[\w./-]+)?")
_PINNED = re.compile(r"@[0-9a-f]{40}")
_FILE_SUFFIX = re.compile(r"\.(mlir|mlirbc|bc|gz|txt|bin|pb|json|safetensors|npz|pt2?|stablehlo)$")
_BY_CONTENT = ("inputs", "expected", "calibration_text")


@dataclass(frozen=True)
class Job:
    source: str
    options: Options
    cache: Cache
    base: str | None = None
    """The model that the source, an adapter, was trained on: found once, for every worker."""

    @classmethod
    def prepare(cls, source: str, options: Options) -> Job:
        """Refuse what is plainly wrong before anything is started."""
        options.require_consistent()
        targets = find_targets(options.target)
        if any(target.spelling != target.name for target in targets):
            # A GPU's description is passed as text, so that workers needn't see its file.
            options = options.replace(target=[t.spelling for t in targets])
        size = options.tensor_parallel or 1
        if isinstance(options.devices, int) and options.devices % size:
            raise InputError(
                f"--devices {options.devices} isn't a multiple of --tensor-parallel {size}",
                f"It counts all the devices: use {size}, {2 * size} and so on, or auto.",
            )
        paths = {n: files.absolute(p) for n in PATH_OPTIONS if (p := getattr(options, n))}
        for name, path in paths.items():
            if name not in CHECKPOINTS:
                files.require(path)
            elif not _exists(path):
                raise InputError(f"--checkpoint {path} doesn't exist", "Check the path.")
        for name in paths.keys() & {"inputs", "expected"}:
            read_arrays(paths[name])  # Reading a large model first would take minutes.
        paths |= {n: files.absolute(p) for n in DRIVER_PATH_OPTIONS if (p := getattr(options, n))}
        source, options = locate(source, options.replace(**paths))
        if is_bundle(source):
            options = _inherit(options, Bundle.open(source))
        needs_base = not options.checkpoint and model_folder.is_adapter(source)
        base = model_folder.base_model(source) if needs_base else None
        return cls(source, options, Cache(default_root()), base)

    @property
    def reading(self) -> Options:
        """The options for a reader, to which an adapter's base model is its checkpoint."""
        return self.options.replace(checkpoint=self.base or self.options.checkpoint)

    @property
    def locations(self) -> list[str]:
        """The source, and the files that options name."""
        return [self.source, *filter(None, (getattr(self.reading, n) for n in PATH_OPTIONS))]

    def settings(self) -> dict[str, Any]:
        """The options that shape the bundle, with files named by content and not by path."""
        unrecorded = {*RUN_OPTIONS, *PATH_OPTIONS, "target"}
        chosen = self.options.model_dump(mode="json", exclude=unrecorded, exclude_defaults=True)
        chosen["target"] = sorted(target.name for target in find_targets(self.options.target))
        for name in _BY_CONTENT:
            if path := getattr(self.options, name):
                size = files.require(path).size
                chosen[name] = digests.checksum(files.read_chunks(path, 0, size))
        return chosen

    def files_read(self, dest: str) -> dict[str, FileInfo]:
        """By their names in the provenance. DEST may lie inside a source, and is no part of it."""
        beside = (files.join(ledger.split(dest)[0], n) for n in (f"{ledger.SERIES}/", NAMES_FILE))
        ours = () if self.source == dest else (f"{dest}/", *beside)
        listed = inventory.files_read(self.source, self.reading, "base" if self.base else None)
        return {name: file for name, file in listed.items() if not file.url.startswith(ours)}

    def modified(self, dest: str) -> float:
        """When the last of the files that the job reads was written."""
        return max((file.modified for file in self.files_read(dest).values()), default=0)

    def fingerprint(self, dest: str) -> str:
        """A digest of the sizes and versions of the files that the job reads."""
        by_content = [getattr(self.options, name) for name in _BY_CONTENT]
        listed = (item for item in self.files_read(dest).items() if item[1].url not in by_content)
        return digests.digest_of([(name, file.size, file.version) for name, file in listed])


def recorded_options(manifest: Manifest) -> Options:
    """The options that a bundle was made with, but for those that named files."""
    # Trust is given by whoever runs the command, never by a manifest.
    known = Options.model_fields.keys() - {*PATH_OPTIONS, *RUN_OPTIONS, "trust_remote_code"}
    recorded = {name: value for name, value in manifest.job.options.items() if name in known}
    if recorded.get("devices") == "auto":
        recorded["devices"] = manifest.layout.devices
        if manifest.layout.tensor_parallel > 1:
            recorded["tensor_parallel"] = manifest.layout.tensor_parallel
    if manifest.job.implied.get("no_chunks"):
        recorded["no_chunks"] = True
    targets = [target_in(manifest, name).spelling for name in manifest.targets]
    return Options(**{**recorded, "target": targets or [NO_TARGET]})


def _inherit(options: Options, source: Bundle) -> Options:
    """A bundle made from a bundle keeps its programs, its targets and what isn't asked anew."""
    made_with = recorded_options(source.manifest)
    asked = options.model_dump(exclude_unset=True)
    for name in PROGRAM_OPTIONS:
        kept: tuple[object, ...] = (getattr(made_with, name), Options.model_fields[name].default)
        if name == "seq_len":
            kept = (*kept, context_length(source.manifest.functions) or kept[0] or SHORT)
        if asked.pop(name, kept[0]) not in kept:
            raise InputError(
                f"{flag_of(name)} can't change in a bundle, whose programs are fixed",
                "Convert the source that it was made from.",
            )
    if asked.get("target") != [NO_TARGET]:
        asked["target"] = [*made_with.target, *asked.get("target", [])]
    return Options(**{**made_with.model_dump(exclude={"no_validate", "publish_inputs"}), **asked})


def _exists(url: str) -> bool:
    if files.is_remote(url):
        return bool(files.stat(url) or files.list_files(url))
    return os.path.exists(url)


def is_hub_name(source: str, folder: str = ".") -> bool:
    """Whether it reads as `org/name`, and not as a path from `folder`, even a mistyped one."""
    name = _HUB_NAME.fullmatch(source)
    return bool(name and not _FILE_SUFFIX.search(name[2]) and not _exists(f"{folder}/{name[1]}"))


def locate(source: str, options: Options) -> tuple[str, Options]:
    """The source as a worker in another folder must name it. A factory's name becomes `entry`."""
    if factory.is_python(source):
        source, entry = factory.locate(source, options.entry)
        return source, options.replace(entry=entry)
    if is_hub_name(source) or (source.startswith("hf://") and not _PINNED.search(source)):
        from hloflow.storage import hub

        return hub.resolve(source), options
    url = files.absolute(source)
    if source and not _exists(url) and ledger.pointer_of(url):
        return Bundle.open(url).root, options
    if not source or not _exists(url):
        raise InputError(
            f"{source or 'an empty SOURCE'} doesn't exist",
            "Pass a StableHLO file, a checkpoint's folder, a bundle, or a hub name like org/model.",
        )
    return url, options
