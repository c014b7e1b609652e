"""Whether a bundle is still good enough: what is needed to tell, and the refusal if it isn't."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.errors import InputError, ValidationError, first_line
from hloflow.spec.generation import Assets
from hloflow.spec.layout import WARNING
from hloflow.spec.manifest import Manifest, Quality
from hloflow.spec.options import Options, flag_of
from hloflow.tasks.base.model import Oracle, Reference
from hloflow.tasks.base.process import child
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.quality.perplexity import require_measurable, why_unmeasurable
from hloflow.tasks.steps.quality.text import CALIBRATION, EVALUATION, EvalText, read_eval_text

FEWEST_TOKENS = 16
MOST_CALIBRATION_TOKENS = 1 << 15
"""Their hidden states are all held between two layers."""

_NAMED_LAYERS = 3


@dataclass(frozen=True)
class _Planned:
    root: str
    assets: Mapping[str, bytes] = field(repr=False)

    def asset(self, name: str) -> bytes | None:
        return self.assets.get(name)


@dataclass(frozen=True)
class Trial:
    """What a job does with text."""

    original: Callable[[], Oracle] | None = None
    """Set if the bundle is to be compared with it."""
    calibration: tuple[int, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()


def needs_text(options: Options) -> bool:
    return bool(options.eval_text or options.quantize or options.compares)


def prepare(plan: Plan, evaluation: EvalText) -> Trial:
    """Refuse a text or a limit that can't be used, before anything is written."""
    options, functions = plan.job.options, plan.programs.functions
    source, notes = _Planned(plan.job.source, plan.assets), []
    for name in ("eval_text", "max_kl", "calibration_text"):
        if getattr(options, name) is not None:
            require_measurable(functions, source, flag_of(name))
    if why := why_unmeasurable(functions, source):
        said = f"{WARNING}what --quantize cost isn't measured, since that needs {why[0]}."
        return Trial(notes=(said.replace(source.root, "the source"),) if plan.quantising else ())
    original = plan.reference.original if isinstance(plan.reference, Reference) else None
    if not options.compares:
        original = None
        notes += [f"{WARNING}what --quantize cost isn't measured."] if plan.quantising else []
    elif original:
        require_enough(source, evaluation)
    elif options.max_kl not in (None, plan.quality and plan.quality.max_kl):
        raise InputError(
            f"--max-kl needs the original model, and {source.root} is a bundle",
            "Convert its source, or use `hloflow validate BUNDLE --against SOURCE --max-kl X`.",
        )
    tokens: list[int] = []
    if plan.quantising and plan.quantising.walk:
        text = read_eval_text(options.calibration_text, CALIBRATION)
        tokens = require_enough(source, text, CALIBRATION)
        if text.built_in:
            notes.append(f"It was calibrated with the built-in text. {CALIBRATION} takes yours.")
        elif len(tokens) > MOST_CALIBRATION_TOKENS:
            notes.append(f"The first {MOST_CALIBRATION_TOKENS} tokens of {CALIBRATION} were used.")
    return Trial(original, tuple(tokens[:MOST_CALIBRATION_TOKENS]), tuple(notes))


def require_enough(source: Assets, text: EvalText, flag: str = EVALUATION) -> list[int]:
    """The text's tokens."""
    tokens = child.call(_tokens, source, text, flag, doing=f"reading {flag}")
    if len(tokens) < FEWEST_TOKENS:
        raise InputError(
            f"{flag} is too short: it needs {FEWEST_TOKENS} tokens, and has {len(tokens)}",
            "Give a longer text. Some thousands of tokens are best.",
        )
    return tokens


def _tokens(source: Assets, text: EvalText, flag: str) -> list[int]:
    tokenizer = Text(source)
    try:
        return [token for each in text.documents for token in tokenizer.encode(each, answered=True)]
    except InputError as error:
        if not text.built_in:
            raise
        cause = first_line(error).replace("the prompt", "the built-in text")
        raise InputError(cause, f"Pass text that it can encode with {flag}.") from None


def judged(quality: Quality, limit: float | None, manifest: Manifest) -> Quality:
    """With its limit, unless it is past that."""
    quality = quality.replace(max_kl=None if quality.mean_kl is None else limit)
    if quality.max_kl is None or (quality.mean_kl or 0) <= quality.max_kl:
        return quality
    layers = quality.layers or {}
    worst = sorted(layers, key=layers.__getitem__, reverse=True)[:_NAMED_LAYERS]
    text = "the built-in text" if quality.built_in_text else EVALUATION
    raise ValidationError(
        f"the bundle is too much worse than the original: its mean KL divergence on {text} is "
        f"{quality.mean_kl:.3g}, and --max-kl is {limit:g}",
        "The layers that add the most error: "
        + ", ".join(f"{name} ({layers[name]:.2%})" for name in worst)
        + ".",
        f"Try {', or '.join(_remedies(manifest, worst))}.",
        first_failure=next(iter(worst), None),
        quality=quality.model_dump(mode="json"),
    )


def _remedies(manifest: Manifest, worst: list[str]) -> list[str]:
    options, owners, remedies = manifest.job.options, manifest.part_owners, []
    stages = {stage.name: stage for stage in manifest.main.stages}
    patterns = []
    for name in worst if manifest.quantised else ():
        own = sorted({owners[a.name] for a in stages[name].weights.values() if a.name in owners})
        columns = zip(*(each.split(".") for each in own), strict=False)
        shared = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
        patterns += [".".join(shared)] if shared else own[:1]
    if patterns:
        remedies.append(
            " ".join(f"--unquantized {shlex.quote(p)}" for p in dict.fromkeys(patterns))
        )
    if options.get("quantize") in ("int4", "fp8"):
        remedies.append("--quantize int8")
    if options.get("group_size", 0) > 32:
        remedies.append("a smaller --group-size")
    if manifest.quantised and "calibration_text" not in options:
        remedies.append(f"{CALIBRATION} with a sample of your own traffic")
    if manifest.validation.precision and options.get("quantize") not in ("int4", "fp8"):
        remedies.append("--dtype f32")
    return [*remedies, "a higher --max-kl"]
