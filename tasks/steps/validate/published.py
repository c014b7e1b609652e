"""Validating bundles that are already published, as the command and a schedule do."""

from __future__ import annotations

import functools
import os
import tempfile
import uuid
from typing import Any

from hloflow.runtime.check.tolerance import bundle_rule
from hloflow.runtime.targets.target import target_in
from hloflow.spec.errors import InputError
from hloflow.spec.generation import predicts_text
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.bundle.weights import ModelWeights
from hloflow.storage.fs import globs
from hloflow.storage.tensors.packed import packed_among
from hloflow.tasks.base.job import Job, recorded_options
from hloflow.tasks.base.model import Reference
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.read.stablehlo.as_stored import as_one_function, as_stored_in
from hloflow.tasks.sources.reference.references import reference_for
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.plan.coverage import cover
from hloflow.tasks.steps.validate.devices import against_stored
from hloflow.tasks.steps.validate.request import Candidate
from hloflow.tasks.steps.validate.validator import Executor, Validator

_ITS_SOURCE = "Pass the source that the bundle was made from, and its --checkpoint if any."


def find_bundles(pattern: str) -> list[str]:
    if not globs.is_glob(pattern, "."):
        return [Bundle.open(pattern).root]
    if found := list(filter(is_bundle, globs.matches(pattern, "."))):
        return found
    raise InputError(f"no bundle matches {pattern}", "Check the pattern.")


def validate_published(bundle: Bundle, target: str, given: Options, executables: bool) -> Report:
    """Check a bundle's files against its manifest, and then its numbers against its own values."""
    bundle.verify_for_validation()
    return against_stored(bundle, target, given, executables)


def source_of(bundle: Bundle, source: str, given: Options) -> tuple[Job, Reference]:
    """Check a bundle's files, and read its source with the options that made it."""
    progress.report("read", doing="checking the bundle's files")
    bundle.verify_for_validation()
    options = recorded_options(bundle.manifest)
    job = Job.prepare(source, options.replace(**given.model_dump(exclude_unset=True)))
    model = read_model(job)
    if alone := as_one_function(job, model.functions, bundle.manifest):
        job, model = alone, read_model(alone)
    model = as_stored_in(model, bundle.manifest)
    progress.report("read", finished=True)
    if not isinstance(reference := reference_for(model), Reference):
        raise InputError(
            f"{source} is a bundle", "Pass --against the source that it was made from."
        )
    for name, function in bundle.manifest.functions.items():
        theirs = model.functions.get(name)
        # How a language model's state is laid out is our choice, and not the source's.
        ours = () if function.role == "plain" else function.carried
        taken = (function.inputs, theirs.inputs if theirs else ())
        forms = [[(s.name, s.dtype, s.shape) for s in own if s.name not in ours] for own in taken]
        if theirs is None or forms[0] != forms[1]:
            raise InputError(
                f"{source} has no function {name} with the bundle's inputs", _ITS_SOURCE
            )
    if made := bundle.manifest.quantised:
        own = packed_among(ModelWeights(bundle))
        for name, tensor in own.items():
            if name not in model.weights or model.weights[name].shape != tensor.shape:
                raise InputError(
                    f"{source} has no weight {name} of the bundle's shape", _ITS_SOURCE
                )
        values = {name: own[name].as_type("float32") for name in made.originals}
        reference = reference.on(values, model.weights)
    return job, reference


def validate_afresh(
    bundle: Bundle,
    job: Job,
    reference: Reference,
    given: Options,
    target: str | None,
    executables: bool,
    executor: Executor,
) -> Report:
    """Check a published bundle as its conversion did. It is never written to."""
    manifest = bundle.manifest
    rule = bundle_rule(manifest, given.rtol, given.atol)
    name = target_in(manifest, target or "cpu").name
    # A device is one worker's, and what its rounding does is found for the whole model.
    how: dict[str, Any] = {
        "causal": predicts_text(manifest.functions, bundle.asset),
        "divided": name == "cpu",
    }
    coverage = functools.partial(cover, manifest.functions, bundle.weights, reference, **how)
    # Nobody can guess its name, and it is made only if a reproducer is written into it.
    failures = os.path.join(tempfile.gettempdir(), f"hloflow-{uuid.uuid4().hex}.failed")
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        folder = scratch if executor.one_machine else None
        validator = Validator(
            job, reference, rule, manifest.functions, coverage, executor, folder, name
        )
        report = validator.judge(Candidate(bundle, failures, False, target, executables)).report
    assert report
    return report
