"""What differs between two bundles, and the job that a bundle's provenance describes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from hloflow.runtime.targets.target import NO_TARGET
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.spec.manifest import Manifest, Weight
from hloflow.spec.options import Options
from hloflow.spec.signature import Record
from hloflow.spec.wiring import Stage
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.job import recorded_options
from hloflow.tasks.base.locate import factory
from hloflow.tasks.steps.publish.provenance import PROVENANCE, read_provenance

T = TypeVar("T")

CALIBRATED_ON = "the CPU that calibrated it"


class Change(Record):
    name: str
    change: Literal["changed", "only in A", "only in B"]
    a: str | None
    b: str | None


class Difference(Record):
    weights: tuple[Change, ...]
    programs: tuple[Change, ...]
    """By function and stage."""
    options: tuple[Change, ...]
    versions: tuple[Change, ...]
    sources: tuple[Change, ...]
    """Source files whose digests, or else sizes, differ."""


def job_to_rebuild(bundle: Bundle, source: str | None, given: Options) -> tuple[str, Options]:
    """The source and options that should give the same programs and weights again."""
    origin = read_provenance(bundle)
    if origin is None:
        raise InputError(f"{bundle.root} has no {PROVENANCE}", "Convert its source again.")
    recorded = recorded_options(bundle.manifest).model_dump()
    is_factory = source is None and factory.is_python(origin.source)
    ran_code = is_factory or bundle.manifest.job.options.get("trust_remote_code")
    if ran_code and not given.trust_remote_code:
        raise InputError(
            "the bundle was made by running code that came with its checkpoint",
            "Pass --trust-remote-code to run that code again.",
        )
    # Neither executables nor validation change what is compared, unless they chose the layout.
    targets = recorded["target"] if recorded.get("devices") == "auto" else [NO_TARGET]
    paths = {name: url for name, url in origin.paths.items() if name not in ("inputs", "expected")}
    chosen = {**recorded, **paths, "target": targets, "no_validate": True}
    chosen |= {"require_device": False, "max_kl": None}
    return source or origin.source, Options(**{**chosen, **given.model_dump(exclude_unset=True)})


def compare(a: Bundle, b: Bundle) -> Difference:
    """By the manifests' checksums, which are the same in either store. No weight is read."""
    one, other = a.manifest, b.manifest
    origins = [read_provenance(bundle) for bundle in (a, b)]
    sources = [origin.sources if origin and all(origins) else {} for origin in origins]
    return Difference(
        weights=_changes(one.weights, other.weights, _weight),
        programs=_changes(dict(_stages(one)), dict(_stages(other)), _stage),
        options=_changes(*_options(one, other), json.dumps),
        versions=_changes(_versions(one), _versions(other), str),
        sources=_changes(sources[0], sources[1], str),
    )


def _changes(
    a: Mapping[str, T], b: Mapping[str, T], show: Callable[[T], str]
) -> tuple[Change, ...]:
    changes = []
    for name in {**a, **b}:
        left, right = (show(side[name]) if name in side else None for side in (a, b))
        if left != right:
            kind: Any = "only in B" if left is None else "only in A" if right is None else "changed"
            changes.append(Change(name=name, change=kind, a=left, b=right))
    return tuple(changes)


def _versions(manifest: Manifest) -> dict[str, str]:
    cpu = manifest.quantised and manifest.quantised.cpu
    return manifest.job.versions | ({CALIBRATED_ON: cpu} if cpu else {})


def _weight(weight: Weight) -> str:
    return f"{dtypes.describe(weight.dtype, weight.shape)} {weight.checksum}"


def _stages(manifest: Manifest) -> Iterator[tuple[str, Stage]]:
    for name, function in manifest.functions.items():
        yield from ((f"{name}/{stage.name}", stage) for stage in function.stages)


def _stage(stage: Stage) -> str:
    """One program with other arguments computes something else."""
    return f"{stage.program}({', '.join(operand.name for operand in stage.arguments)})"


def _options(a: Manifest, b: Manifest) -> tuple[dict[str, Any], dict[str, Any]]:
    """A manifest leaves out the options that had their defaults."""
    named = sorted({*a.job.options, *b.job.options})
    usual = Options().model_dump(mode="json")
    one, other = ({n: side.job.options.get(n, usual.get(n)) for n in named} for side in (a, b))
    return one, other
