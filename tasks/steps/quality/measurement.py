"""What a conversion will measure of its bundle's quality."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hloflow.spec.errors import InputError
from hloflow.spec.options import Options, flag_of
from hloflow.tasks.base.model import Oracle, Reference
from hloflow.tasks.base.text.documents import EvalText
from hloflow.tasks.base.text.tokens import (
    SourceAssets,
    require_enough,
    require_measurable,
    why_unmeasurable,
)
from hloflow.tasks.steps.plan.plan import Plan


@dataclass(frozen=True)
class Measurement:
    text: EvalText
    original: Callable[[], Oracle] | None
    """Set if the bundle is to be compared with it."""


def asks_for_quality(options: Options) -> bool:
    return bool(options.eval_text or options.compares)


def plan_measurement(plan: Plan, text: EvalText) -> Measurement | None:
    """Refuse a text or a limit that can't be used, before anything is written."""
    options, functions = plan.job.options, plan.programs.functions
    source = SourceAssets(plan.job.source, plan.assets)
    for name in ("eval_text", "max_kl"):
        if getattr(options, name) is not None:
            require_measurable(functions, source, flag_of(name))
    if why_unmeasurable(functions, source):
        return None
    if options.compares and isinstance(plan.reference, Reference) and plan.reference.original:
        require_enough(source, text)
        return Measurement(text, plan.reference.original)
    if options.max_kl not in (None, plan.quality and plan.quality.max_kl):
        raise InputError(
            f"--max-kl needs the original model, and {source.root} is a bundle",
            "Convert its source, or use `hloflow validate BUNDLE --against SOURCE --max-kl X`.",
        )
    return Measurement(text, None) if options.eval_text else None
