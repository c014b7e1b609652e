"""The limit on a bundle's divergence from the original, and the error for one that is past it."""

from __future__ import annotations

import shlex
from itertools import takewhile

from hloflow.spec.errors import ValidationError
from hloflow.spec.manifest import Manifest, Quality
from hloflow.tasks.base.job import recorded_options
from hloflow.tasks.base.text.documents import CALIBRATION, EVALUATION, EvalText

_NAMED_LAYERS = 3


def recorded_limit(manifest: Manifest, text: EvalText) -> float | None:
    """The limit that a published bundle is held to on this text."""
    options = recorded_options(manifest)
    limit, usual = options.kl_limit, options.replace(max_kl=None).kl_limit
    if limit is None or (manifest.quality and manifest.quality.text == text.digest):
        return limit
    return usual and max(usual, limit)  # A strict limit was meant for another text.


def within_limit(quality: Quality, limit: float | None, manifest: Manifest) -> Quality:
    """The figures with their limit. It raises if they are past it."""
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
        own = sorted({owners[part] for part in stages[name].weight_names if part in owners})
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
