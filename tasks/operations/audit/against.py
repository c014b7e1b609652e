"""`validate --against`: a published bundle's validation afresh, and then its quality."""

from __future__ import annotations

from collections.abc import Callable

from hloflow.spec.errors import InputError
from hloflow.spec.manifest import Quality
from hloflow.spec.options import Options, flag_of
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import Oracle, Reference
from hloflow.tasks.base.text.documents import EvalText, read_eval_text
from hloflow.tasks.base.text.tokens import require_enough, require_measurable, why_unmeasurable
from hloflow.tasks.steps.quality.limit import recorded_limit, within_limit
from hloflow.tasks.steps.quality.perplexity import measure
from hloflow.tasks.steps.validate.published import source_of, validate_afresh
from hloflow.tasks.steps.validate.validator import Executor, InOrder


def validate_against(
    bundle: Bundle,
    source: str,
    given: Options,
    target: str | None = None,
    executables: bool = True,
    read: Callable[[Bundle, str, Options], tuple[Job, Reference]] = source_of,
    evaluate: Callable[[Bundle, EvalText, None, Callable[[], Oracle]], Quality] = measure,
    executor: Executor | None = None,
) -> Report:
    """In this process, unless a flow gives the last three, which send the steps to workers."""
    text, manifest = _text_for(bundle, given), bundle.manifest
    job, reference = read(bundle, source, given)
    report = validate_afresh(
        bundle, job, reference, given, target, executables, executor or InOrder()
    )
    if not text:
        return report
    if not reference.original:
        raise InputError("quality is measured against a checkpoint", "Pass one to --against.")
    quality = evaluate(bundle, text, None, reference.original)
    limit = recorded_limit(manifest, text) if given.max_kl is None else given.max_kl
    return report.replace(quality=within_limit(quality, limit, manifest))


def _text_for(bundle: Bundle, given: Options) -> EvalText | None:
    """None if the bundle isn't to be compared with its original."""
    functions = bundle.manifest.functions
    asked = [name for name in ("eval_text", "max_kl") if getattr(given, name) is not None]
    if asked:
        require_measurable(functions, bundle, flag_of(asked[0]))
    elif not bundle.manifest.quantised or why_unmeasurable(functions, bundle):
        return None
    require_enough(bundle, text := read_eval_text(given.eval_text))
    return text
