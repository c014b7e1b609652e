"""Whether DEST already holds this very job's bundle."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace

from hloflow.spec import digests
from hloflow.spec.errors import InputError, IntegrityError, ValidationError
from hloflow.spec.generation import AS_SAVED, long_steps
from hloflow.spec.manifest import MANIFEST, READER, RUN_RECORD
from hloflow.spec.options import flag_of
from hloflow.spec.report import Summary
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.bundle.signature import SIGNATURE, is_signed_with
from hloflow.storage.fs import files
from hloflow.storage.tensors.restacked import restacked
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate import factory
from hloflow.tasks.base.process import progress
from hloflow.tasks.base.text.documents import lacks_quality
from hloflow.tasks.sources.read.stablehlo.as_stored import as_one_function
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.dest.guards import require_overwrite, require_writable
from hloflow.tasks.steps.dest.workspace import existing_bundle, recover
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.plan.planner import make_plan
from hloflow.tasks.steps.publish.known_faults import may_be_wrong
from hloflow.tasks.steps.publish.provenance import read_provenance
from hloflow.tasks.steps.validate.published import source_of, validate_afresh
from hloflow.tasks.steps.validate.validator import InOrder


def _occupied(job: Job, dest: str, what: str) -> None:
    require_overwrite(job.options.overwrite, dest, what)


def _candidate(job: Job, dest: str) -> Bundle | None:
    """The bundle at DEST, if it was made with this job's options."""
    bundle = existing_bundle(dest)
    if isinstance(bundle, IntegrityError):
        _occupied(job, dest, "a bundle whose manifest is damaged")
    elif bundle:
        made = bundle.manifest.job
        ours, theirs = made.implied | job.settings(), made.implied | made.options
        differing = sorted(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n))
        if differing:
            flags = ", ".join(map(flag_of, differing))
            _occupied(job, dest, f"a bundle made with other options ({flags})")
        elif job.options.sign and not is_signed_with(bundle, job.options.sign):
            # Signing it as it lies would vouch for whatever anyone had put there.
            _occupied(job, dest, "a bundle that the key of --sign didn't sign")
        elif not lacks_quality(bundle.manifest.quality, job.options):
            return bundle
        elif job.options.kl_limit is not None and not is_bundle(job.source):
            _occupied(job, dest, "a bundle that wasn't judged on this --eval-text")
        elif not job.options.overwrite:
            return bundle
    return None


def _untouched(bundle: Bundle) -> bool:
    """Whether each file has its size and is no newer than the manifest, which was written last."""
    present = files.list_files(bundle.root)
    published = present[MANIFEST].modified
    return published > 0 and all(
        (file := present.get(path)) and file.size == record.size and file.modified <= published
        for path, record in bundle.manifest.files.items()
    )


def require_intact(bundle: Bundle, quick: bool = False) -> None:
    if not (quick and _untouched(bundle)):
        with progress.aside("verify", total=bundle.file_bytes, unit="bytes") as advance:
            bundle.verify(advance)


def _intact(job: Job, bundle: Bundle, quick: bool = False) -> Summary | None:
    try:
        require_intact(bundle, quick)
    except IntegrityError as damage:
        _occupied(job, bundle.root, f"a damaged bundle ({damage.details['damaged'][0]})")
        return None
    return Draft(bundle).summary().replace(up_to_date=True)


def done_by_fingerprint(job: Job, dest: str, *, quick: bool = False) -> Summary | None:
    """The answer for source files that nothing has touched. It also refuses a taken DEST.

    If `quick`, a bundle that looks untouched isn't read. Nor is one in an object store, whose
    weights would pass through the driver.
    """
    recover(dest)
    # Code may read any file, so only what it makes can tell.
    runs_code = factory.is_python(job.source) or job.options.trust_remote_code
    bundle = _candidate(job, dest)
    if bundle is None and job.options.overwrite and is_bundle(dest):
        require_writable(dest)
    if bundle and not runs_code:
        with suppress(IntegrityError):
            fingerprint = job.fingerprint(dest)
            recorded = json.loads(bundle.read(RUN_RECORD))["source_fingerprint"]
            is_same = recorded == fingerprint and not may_be_wrong(bundle.manifest, job)
            if is_same or job.cache.get("exports", _match(bundle, fingerprint)):
                return _intact(job, bundle, quick or files.is_remote(dest))
    return None


def _match(bundle: Bundle, fingerprint: str) -> str:
    return digests.digest_of(
        bundle.manifest.job.recipe, bundle.manifest.weights_digest, fingerprint
    )


def _same_weights(plan: Plan, bundle: Bundle) -> bool:
    """Those that are to be quantised are compared as they are before that."""
    weights = plan.quantising.weights if plan.quantising else plan.weights
    known, stacked = bundle.manifest.checksums, bundle.manifest.stacked
    if bundle.manifest.left_out not in (None, plan.left_out):
        return False
    with progress.aside("compare", total=Weights(weights).nbytes, unit="bytes") as advance:
        for name, tensor in weights.items():
            own = tensor if plan.stacked == stacked else restacked(tensor, stacked.get(name))
            if own.checksum() != known.get(name):
                return False
            advance(tensor.nbytes)
    return True


def done_by_content(plan: Plan, dest: str, fingerprint: str) -> Summary | None:
    """The sure answer, for a source that was copied or saved again. It reads the weights.

    A published bundle never changes, so the cache notes that files with this `fingerprint` hold its
    model, and they needn't be read again.
    """
    bundle = _candidate(plan.job, dest)
    if bundle is None:
        return None
    made = bundle.manifest.job
    if made.implied.get("no_chunks") and long_steps(plan.programs.functions):
        job = replace(plan.job, options=plan.job.options.replace(no_chunks=True))
        plan = make_plan(read_model(job), job)
    if bundle.manifest.left_out is None:  # It is from before bundles kept their source's files.
        kept = {n: data for n, data in plan.assets.items() if not n.startswith(f"{AS_SAVED}/")}
        plan = replace(plan, assets=kept)
    alone = as_one_function(plan.job, plan.programs.functions, bundle.manifest)
    own = replace(make_plan(read_model(alone), alone), job=plan.job) if alone else plan
    same_recipe = own.recipe(made.options) == made.recipe
    if _same_weights(own, bundle) if same_recipe else _was_cut_otherwise(own, bundle):
        if plan.job.fingerprint(dest) == fingerprint:
            plan.job.cache.put("exports", _match(bundle, fingerprint), b"same")
        return _intact(plan.job, bundle)
    if not _was_completed(plan, bundle):
        other = "a bundle of another source, or of this one before it changed"
        faulty = ", or one that an earlier release got wrong (CHANGELOG.md lists those)"
        _occupied(plan.job, dest, other if made.reader == READER else other + faulty)
    return None


def _was_cut_otherwise(plan: Plan, bundle: Bundle) -> bool:
    """Whether an earlier release made it from this same source, though in other programs."""
    job, manifest = plan.job, bundle.manifest
    if manifest.job.reader == READER or is_bundle(job.source):
        return False
    traced = plan.frontend == "pytorch"
    if (traced and _may_differ(plan, bundle)) or not _same_weights(plan, bundle):
        return False
    origin, now = read_provenance(bundle), job.files_read(bundle.root)
    deciding = [name for name in now if name.partition("/")[0] in ("source", "mapping")]
    if traced and origin:  # More of a checkpoint's files are read now, for its exports.
        deciding = [name for name in now if name in origin.sources]
    if (
        origin
        and deciding
        and not factory.is_python(job.source)
        and all(origin.has_digest(n) and origin.still_holds(n, now[n]) for n in deciding)
    ):
        return True
    try:  # No digest can tell, so it must pass as a conversion of today's source would.
        again, reference = source_of(bundle, job.source, job.options)
        validate_afresh(bundle, again, reference, job.options, None, False, InOrder())
    except (InputError, ValidationError):
        return False
    return True


def _may_differ(plan: Plan, bundle: Bundle) -> bool:
    """In what no check of its numbers would show: its assets, and the inputs that it refuses."""
    assets = {name: digests.digest(content) for name, content in plan.assets.items()}
    ours, theirs = (
        ([(s.name, s.strict) for s in main.inputs], [s.name for s in main.outputs])
        for main in (plan.main, bundle.manifest.main)
    )
    return may_be_wrong(bundle.manifest, plan.job) or assets != _assets(bundle) or ours != theirs


def _assets(bundle: Bundle) -> dict[str, str]:
    listed = bundle.manifest.files.items()
    return {p.removeprefix("assets/"): r.digest for p, r in listed if p.startswith("assets/")}


def _was_completed(plan: Plan, bundle: Bundle) -> bool:
    """Whether the source has only gained files, such as its tokenizer, and is the same model."""
    made, origin, assets = bundle.manifest, read_provenance(bundle), _assets(bundle)
    loses_signature = not plan.job.options.sign and files.stat(files.join(bundle.root, SIGNATURE))
    if not origin or loses_signature or not assets.keys() <= plan.assets.keys():
        return False
    now = plan.job.files_read(bundle.root)
    return (
        plan.recipe(made.job.options, assets) == made.job.recipe != plan.recipe(made.job.options)
        and bool(now.keys() - origin.sources.keys())
        and all(origin.still_holds(name, now[name]) for name in now.keys() & origin.sources.keys())
        and _same_weights(plan, bundle)
    )
