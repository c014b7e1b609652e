"""How a bundle was made, as an in-toto statement with a SLSA provenance predicate."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import pwd
import socket
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from hloflow.spec.credentials import redact
from hloflow.spec.manifest import Manifest
from hloflow.spec.options import PATH_OPTIONS
from hloflow.spec.sizes import MIB
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.process import progress

PROVENANCE = "reports/provenance.json"
BUILDER_VARIABLE = "HLOFLOW_BUILDER_ID"
BUILD_TYPE = "urn:hloflow:convert:v1"

HASHED_BYTES = 64 * MIB
"""How much of a source is read a second time for digests, smallest files first, unless all is."""

Descriptor = dict[str, Any]
"""An in-toto resource descriptor."""


@dataclass(frozen=True)
class SourceFile:
    name: str
    """The option that names it, and then its path below that."""
    file: FileInfo
    hashed: bool


def source_groups(job: Job, dest: str) -> list[list[SourceFile]]:
    """The files to describe, a list for each task: first all that take next to no time."""
    groups: list[list[SourceFile]] = [[]]
    total = 0
    for name, info in sorted(job.files_read(dest).items(), key=lambda item: item[1].size):
        total += info.size
        if total > HASHED_BYTES and job.options.hash_sources:
            groups.append([SourceFile(name, info, hashed=True)])
        else:
            groups[0].append(SourceFile(name, info, hashed=total <= HASHED_BYTES))
    return list(filter(None, groups))


def describe_sources(group: Sequence[SourceFile]) -> list[Descriptor]:
    """Take the digests of source files, for the provenance statement."""
    size = sum(source.file.size for source in group if source.hashed)
    with progress.aside(f"digest {group[0].name}", total=size, unit="bytes") as advance:
        return [describe(source, advance) for source in group]


def describe(source: SourceFile, advance: Callable[[int], None]) -> Descriptor:
    file = source.file
    described = {"name": source.name, "uri": file.url}
    if files.scheme(file.url) == "hf":  # The commit names every file's content.
        return {**described, "digest": {"gitCommit": file.version}}
    notes = {"annotations": {"size": file.size, "version": file.version}}
    if not source.hashed:
        return {**described, **notes}
    hasher = hashlib.sha256()
    for chunk in files.read_chunks(file.url, 0, file.size):
        hasher.update(chunk)
        advance(len(chunk))
    return {**described, "digest": {"sha256": hasher.hexdigest()}, **notes}


def builder() -> str:
    """Who is building: what the user says, or else this account on this machine."""
    try:
        account = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container's user may have only a number.
        account = str(os.getuid())
    own = f"urn:hloflow:builder:{quote(account)}@{quote(socket.gethostname())}"
    return redact(os.environ.get(BUILDER_VARIABLE) or own)


def statement(
    job: Job, manifest: Manifest, groups: Sequence[Sequence[Descriptor]], run_id: str | None = None
) -> bytes:
    """Its subjects are the bundle's files but for the reports, which differ from run to run."""
    paths = {name: url for name in PATH_OPTIONS if (url := getattr(job.options, name))}
    sources = sorted((each for group in groups for each in group), key=lambda each: each["name"])
    tensors = {"name": "tensors", "digest": {"hloflowTensors": manifest.weights_digest}}
    document = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            {"name": path, "digest": {"blake3": record.digest}}
            for path, record in sorted(manifest.files.items())
        ],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": BUILD_TYPE,
                "externalParameters": {
                    "source": job.source,
                    "options": {**manifest.job.options, **paths},
                },
                "internalParameters": {"platform": f"{platform.system()} {platform.machine()}"},
                "resolvedDependencies": [*sources, tensors],
            },
            "runDetails": {
                "builder": {
                    "id": builder(),
                    "version": {**manifest.job.versions, "python": platform.python_version()},
                },
                "metadata": {
                    "invocationId": run_id or str(uuid.uuid4()),
                    "finishedOn": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                },
            },
        },
    }
    return json.dumps(document, indent=1).encode()


@dataclass(frozen=True)
class Provenance:
    source: str
    paths: dict[str, str]
    """The options that named files."""
    sources: dict[str, str]
    """Each source file's digest, or else its size."""

    def has_digest(self, name: str) -> bool:
        return not self.sources.get(name, " bytes").endswith(" bytes")

    def still_holds(self, name: str, file: FileInfo) -> bool:
        source = SourceFile(name, file, hashed=self.has_digest(name))
        return _identity(describe(source, lambda _: None)) == self.sources[name]


def _identity(described: Descriptor) -> str:
    if "digest" in described:
        return str(next(iter(described["digest"].values())))
    return f"{described['annotations']['size']} bytes"


def read_provenance(bundle: Bundle) -> Provenance | None:
    if PROVENANCE not in bundle.manifest.files:
        return None
    try:
        build = json.loads(bundle.read(PROVENANCE))["predicate"]["buildDefinition"]
        asked = build["externalParameters"]
        paths = {name: str(url) for name, url in asked["options"].items() if name in PATH_OPTIONS}
        listed = build["resolvedDependencies"]
        sources = {each["name"]: _identity(each) for each in listed if "uri" in each}
        return Provenance(str(asked["source"]), paths, sources)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise bundle.damaged(PROVENANCE, "isn't a provenance statement of hloflow's") from None
