"""Planning `--quantize`: which weights are packed, and the text that calibrates them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.spec.generation import Assets, predicts_text
from hloflow.spec.options import Options
from hloflow.spec.packing import Packing
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.folder import CODES
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import packed_among
from hloflow.tasks.base import repeats
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate.model_folder import CONFIG
from hloflow.tasks.base.model import Function, Model
from hloflow.tasks.base.process import child
from hloflow.tasks.base.text.documents import CALIBRATION, read_eval_text
from hloflow.tasks.base.text.tokens import (
    SourceAssets,
    require_enough,
    require_measurable,
    why_unmeasurable,
)
from hloflow.tasks.steps.quantise import schemes
from hloflow.tasks.steps.quantise.quantising import Calibration, Quantising

if TYPE_CHECKING:
    from hloflow.ir.rewrite.weight_products import Use

MOST_CALIBRATION_TOKENS = 1 << 15
"""Their hidden states are all held between two layers."""


def plan_quantising(model: Model, job: Job, dest: str | None) -> Quantising | None:
    """None if there is nothing to quantise. A bundle keeps the packed weights that it has.

    With no `dest` the plan is only shown. Its source may then have been read without a tokenizer,
    so it assumes that there is one.
    """
    options, source = job.options, SourceAssets(job.source, model.assets)
    if not options.quantize or model.programs:
        return None
    if packed_among(model.weights):
        raise InputError(
            f"{job.source} is quantised already",
            "Leave out --quantize to keep its codes, or add --dequantize to round it again.",
        )
    own = {
        name: tensor
        for name, tensor in model.weights.items()
        if name not in model.buffers and tensor.dtype in (*dtypes.HALF_PRECISION, "float32")
    }
    asked = next(iter(model.functions.values())), model.weights, set(own), options
    function, programs, packings = child.call(
        _choose, *asked, CONFIG in model.assets, doing="choosing the weights to quantise"
    )
    if options.calibration_text:
        require_measurable(model.functions, source, CALIBRATION)
    why = why_unmeasurable(model.functions, source)
    # At 8 bits, calibrating a large model would take many times as long as all the rest.
    wanted = options.calibration_text or options.quantize == "int4" or schemes.is_small(own)
    calibration, notes = None, list[str]()
    if wanted and not why:
        tokens, notes = _calibration_tokens(source, options)
        calibration = Calibration(function, programs, tokens)
    elif wanted and not dest and predicts_text(model.functions, source.asset):
        calibration = Calibration(function, programs, ())
    if not dest:
        return Quantising(model.weights, packings, calibration, None)
    folder, warnings = files.join(dest, CODES), _unmeasured(why, source, options)
    return Quantising(model.weights, packings, calibration, folder, (*notes,), (*warnings,))


def _unmeasured(why: tuple[str, str] | None, source: Assets, options: Options) -> list[str]:
    warning = "what --quantize cost isn't measured"
    if why:
        return [f"{warning}, since that needs {why[0].replace(source.root, 'the source')}."]
    return [] if options.compares else [f"{warning}."]


def _calibration_tokens(source: Assets, options: Options) -> tuple[tuple[int, ...], list[str]]:
    """The tokens, and what the user should know of them."""
    text = read_eval_text(options.calibration_text, CALIBRATION)
    tokens, notes = require_enough(source, text, CALIBRATION), []
    if text.built_in:
        notes.append(f"It was calibrated with the built-in text. {CALIBRATION} takes yours.")
    elif len(tokens) > MOST_CALIBRATION_TOKENS:
        notes.append(f"The first {MOST_CALIBRATION_TOKENS} tokens of {CALIBRATION} were used.")
    return tuple(tokens[:MOST_CALIBRATION_TOKENS]), notes


def _choose(
    main: Function,
    weights: Mapping[str, LazyTensor],
    eligible: set[str],
    options: Options,
    named: bool,
) -> tuple[StagedFunction, dict[str, bytes], dict[str, Packing]]:
    from hloflow.ir import mlir
    from hloflow.ir.rewrite import expert_stacks
    from hloflow.ir.rewrite.weight_products import use_of

    function, programs = repeats.staged(main)
    # Each expert has codes of its own, and is calibrated with its own inputs.
    function = expert_stacks.taken_apart(function, programs)
    programs = {stage.program: programs[stage.program] for stage in function.stages}
    by_program: dict[str, list[Use | None]] = {}
    for key, program in programs.items():
        with mlir.parsed(program) as module:
            by_program[key] = list(map(use_of, mlir.main_block(module).arguments))
    uses: dict[str, Use] = {}
    for stage in function.stages:
        for position, operand in stage.weights.items():
            use, known = by_program[stage.program][position], uses.get(operand.name)
            if use and operand.name in eligible and (not known or known.lookup):
                uses[operand.name] = use
    return function, programs, schemes.choose(function, weights, uses, options, named)
