"""`diff`, `reproduce` and `validate --endpoint`."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hloflow.cli.display import showing_progress
from hloflow.cli.flags import WEIGHT_OPTIONS, BundlePath, argument, command, flag
from hloflow.cli.output import Output, columns, count, short_path
from hloflow.spec.errors import ValidationError, some
from hloflow.spec.options import CLUSTER_OPTIONS, Options

if TYPE_CHECKING:
    from hloflow.storage.bundle.reader import Bundle

_DIGEST = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{20,}")


def validate_endpoint(bundle: Bundle, url: str, model: str | None) -> Output:
    from hloflow.runtime.check.served import validate_served

    report = validate_served(bundle, url, model)
    rows = [
        (each.name, f"{each.compared}; off by {each.error:.3g}, and the bound is {each.bound:.3g}")
        for each in report.texts
    ]
    title = f"{report.endpoint} serves the model of {short_path(bundle.root)}"
    rows += (("note", note) for note in report.notes)
    return Output(report.model_dump(mode="json"), [title, *columns(rows)])


@command()
def diff(
    a: Annotated[str, argument("A", "A bundle's folder or URL.")],
    b: Annotated[str, argument("B", "Another.")],
    checksums: Annotated[
        bool, typer.Option("--checksums", help="Compare only the manifests: read and run nothing.")
    ] = False,
) -> Output:
    """Say what differs between two bundles, and how far apart each layer is."""
    from hloflow.storage.bundle.reader import Bundle
    from hloflow.tasks.operations.audit.difference import compare
    from hloflow.tasks.operations.audit.distance import measure

    bundles = Bundle.open(a), Bundle.open(b)
    found = compare(*bundles).model_dump(mode="json")
    identical = not any(found[part] for part in ("weights", "programs", "options"))
    same = [f"{a} and {b} have the same weights, programs and options"] if identical else []
    if checksums or not (found["weights"] or found["programs"]):
        return Output({"identical": identical, **found}, [*same, *_lines(found)])
    with showing_progress(quiet=True):
        far = measure(*bundles).model_dump(mode="json")
    gaps = far.pop("weights")
    found["weights"] = [change | gaps.get(change["name"], {}) for change in found["weights"]]
    return Output({"identical": identical, **found, **far}, [*_lines(found), *_far_lines(far)])


def _figure(distance: float | None) -> str:
    return "-" if distance is None else f"{distance:.2e}" if distance else "0"


def _far_lines(far: dict[str, Any]) -> Iterator[str]:
    yield "distance by layer, as the norm of the difference over that of the larger side"
    rows = ((e["name"], _figure(e["weights"]), _figure(e["outputs"])) for e in far["layers"])
    yield from columns([("layer", "weights", "outputs"), *rows])
    yield from (f"output {name}: {_gap(gap)}" for name, gap in far["outputs"].items())
    yield from (f"note: {note}" for note in far["notes"])


def _gap(gap: dict[str, Any]) -> str:
    if gap["distance"] is None:
        return "NaN or infinite on one side"
    return f"{_figure(gap['distance'])} apart, and by at most {gap['max_abs']:.3g} in one element"


def _lines(found: dict[str, Any]) -> Iterator[str]:
    for part, changes in found.items():
        if changes:
            yield f"{part}: {count(len(changes), 'difference')}"
            yield from columns((each["name"], _how(each)) for each in changes)


def _how(change: dict[str, str]) -> str:
    if change["change"] != "changed":
        return change["change"]
    if "distance" in change:
        types = dict.fromkeys(change[side].rpartition(" ")[0] for side in "ab")
        return f"{' -> '.join(types)}: {_gap(change)}"
    sides = [_DIGEST.sub(r"\1", change[side]).partition("(")[0] for side in "ab"]
    return "other arguments" if sides[0] == sides[1] else " -> ".join(sides)


@command(*WEIGHT_OPTIONS, "calibration_text", "trust_remote_code", "memory_limit", *CLUSTER_OPTIONS)
def reproduce(
    bundle: BundlePath,
    options: Options,
    source: Annotated[str | None, flag("PATH", "Where the source is now, if it has moved.")] = None,
    dest: Annotated[
        str | None, flag("PATH", "Rebuild here, and keep it. By default, in TMPDIR.")
    ] = None,
) -> Output:
    """Rebuild a bundle from its provenance, and report any program or weight that differs."""
    from hloflow.flows.launch import run_convert
    from hloflow.storage.bundle.reader import Bundle
    from hloflow.tasks.operations.audit.difference import CALIBRATED_ON, compare, job_to_rebuild
    from hloflow.tasks.steps.publish.freshness import require_intact

    original = Bundle.open(bundle)
    source, options = job_to_rebuild(original, source, options)
    with showing_progress(quiet=True):
        require_intact(original)
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch, _cache_at(f"{scratch}/cache"):
        with showing_progress():
            rebuilt = run_convert(source, dest or f"{scratch}/bundle", options).dest
        found = compare(original, Bundle.open(rebuilt)).model_dump(mode="json", exclude={"options"})
    # Files that only validation reads aren't needed again.
    found["sources"] = [s for s in found["sources"] if s["name"] not in ("inputs", "expected")]
    if differing := [each["name"] for each in (*found["weights"], *found["programs"])]:
        causes = [each["name"] for each in (*found["sources"], *found["versions"])]
        failure = ValidationError(
            f"{bundle} isn't reproduced: {some(differing)} came out otherwise",
            f"Changed since it was made: {some(causes)}." if causes else "",
            "Calibration gives the same codes only on the same kind of CPU."
            if CALIBRATED_ON in causes
            else "",
            **found,
        )
        return Output({}, _lines(found), failure)
    manifest = original.manifest
    parts = f"{count(len(manifest.programs), 'program')}, {count(len(manifest.weights), 'weight')}"
    title = f"{bundle} is reproduced from {source}: {parts}, all identical"
    return Output({"status": "passed", "source": source, **found}, [title, *_lines(found)])


@contextmanager
def _cache_at(folder: str) -> Iterator[None]:
    """Use another cache, since a rebuild must trace the model again to prove anything."""
    before = os.environ.get("HLOFLOW_CACHE_DIR", "")
    os.environ["HLOFLOW_CACHE_DIR"] = folder
    try:
        yield
    finally:
        os.environ["HLOFLOW_CACHE_DIR"] = before
