"""`validate --against`: a published bundle's proof afresh, and then its quality."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hloflow.spec.errors import InputError
from hloflow.spec.options import USUAL_MAX_KL, Options, flag_of
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.steps.quality import gate
from hloflow.tasks.steps.quality.perplexity import measure, require_measurable, why_unmeasurable
from hloflow.tasks.steps.quality.text import EvalText, read_eval_text
from hloflow.tasks.steps.validate.proof import Crew
from hloflow.tasks.steps.validate.published import prove, source_of


def validate_against(
    bundle: Bundle,
    source: str,
    given: Options,
    target: str | None = None,
    executables: bool = True,
    run: Callable[..., Any] = lambda function, *arguments: function(*arguments),
    crew: Callable[[], Crew] = Crew,
) -> Report:
    """In this process, unless a flow gives a `run` that sends steps to workers, and a `crew`."""
    text, manifest = _text_for(bundle, given), bundle.manifest
    job, reference = run(source_of, bundle, source, given)
    report = prove(bundle, job, reference, given, target, executables, crew())
    if not text:
        return report
    if not reference.original:
        raise InputError("quality is measured against a checkpoint", "Pass one to --against.")
    quality, max_kl = run(measure, bundle, text, None, reference.original), given.max_kl
    if max_kl is None:
        usual, own = USUAL_MAX_KL.get(manifest.job.options.get("quantize", "")), manifest.quality
        max_kl = manifest.job.options.get("max_kl", usual)
        if max_kl is not None and not (own and own.text == text.digest):
            max_kl = usual and max(usual, max_kl)  # A strict limit was meant for another text.
    return report.replace(quality=gate.judged(quality, max_kl, manifest))


def _text_for(bundle: Bundle, given: Options) -> EvalText | None:
    """None if the bundle isn't to be compared with its original."""
    functions = bundle.manifest.functions
    asked = [name for name in ("eval_text", "max_kl") if getattr(given, name) is not None]
    if asked:
        require_measurable(functions, bundle, flag_of(asked[0]))
    elif not bundle.manifest.quantised or why_unmeasurable(functions, bundle):
        return None
    gate.require_enough(bundle, text := read_eval_text(given.eval_text))
    return text
