"""Whether DEST already holds this very job's bundle."""

from __future__ import annotations

import json
from contextlib import suppress

from hloflow.spec.errors import InputError, IntegrityError
from hloflow.spec.manifest import MANIFEST
from hloflow.spec.options import flag_of
from hloflow.spec.report import Summary
from hloflow.storage import files
from hloflow.storage.bundle import Bundle
from hloflow.tasks import factory
from hloflow.tasks.job import Job
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.publish import RUN_RECORD, summarise
from hloflow.tasks.workspace import existing_bundle, recover


def _occupied(job: Job, dest: str, what: str) -> None:
    if not job.options.overwrite:
        raise InputError(
            f"{dest} already holds {what}",
            "Choose another DEST, or replace it with --overwrite.",
            occupied=True,
        )


def _candidate(job: Job, dest: str) -> Bundle | None:
    """The bundle at DEST, if it was made with this job's options."""
    bundle = existing_bundle(dest)
    if isinstance(bundle, IntegrityError):
        _occupied(job, dest, "a bundle whose manifest is damaged")
    elif bundle:
        ours, theirs = job.settings(), bundle.manifest.job.options
        differing = sorted(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n))
        if not differing:
            return bundle
        flags = ", ".join(map(flag_of, differing))
        _occupied(job, dest, f"a bundle made with other options ({flags})")
    return None


def _untouched(bundle: Bundle) -> bool:
    """Whether each file has its size and is no newer than the manifest, which was written last."""
    present = files.list_files(bundle.root)
    published = present[MANIFEST].modified
    return published > 0 and all(
        (file := present.get(path)) and file.size == record.size and file.modified <= published
        for path, record in bundle.manifest.files.items()
    )


def _intact(job: Job, bundle: Bundle, quick: bool = False) -> Summary | None:
    try:
        if not (quick and _untouched(bundle)):
            bundle.verify()
    except IntegrityError as damage:
        _occupied(job, bundle.root, f"a damaged bundle ({damage.details['damaged'][0]})")
        return None
    return summarise(bundle.root, bundle.manifest, up_to_date=True)


def done_by_fingerprint(job: Job, dest: str, *, quick: bool = False) -> Summary | None:
    """The answer for source files that nothing has touched. It also refuses a taken DEST.

    If `quick`, a bundle that looks untouched isn't read. Nor is one in an object store, whose
    weights would pass through the driver.
    """
    recover(dest)
    # A factory may read any file, so only what it makes can tell.
    if (bundle := _candidate(job, dest)) and not factory.is_python(job.source):
        with suppress(IntegrityError):
            if json.loads(bundle.read(RUN_RECORD))["source_fingerprint"] == job.fingerprint(dest):
                return _intact(job, bundle, quick or files.is_remote(dest))
    return None


def done_by_content(plan: Plan, dest: str) -> Summary | None:
    """The sure answer, for a source that was copied or saved again. It reads the weights."""
    bundle = _candidate(plan.job, dest)
    if bundle is None:
        return None
    stored = bundle.manifest.weights
    if plan.recipe() == bundle.manifest.job.recipe and all(
        tensor.checksum() == stored[name].checksum for name, tensor in plan.weights.items()
    ):
        return _intact(plan.job, bundle)
    _occupied(plan.job, dest, "a bundle of another source, or of this one before it changed")
    return None
