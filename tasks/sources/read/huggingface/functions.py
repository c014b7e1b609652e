"""A transformers model's functions: `forward`, and where it can be done `prefill` and `decode`.

One trace gives both `forward` and `prefill`, which only returns more, so they share their programs.
For a long context they stay short, and `decode` is traced again for each size of chunk and cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from hloflow.spec.errors import InputError, first_line
from hloflow.spec.generation import (
    DECODE,
    FORWARD,
    IDS,
    LOGITS,
    MASK,
    POSITIONS,
    PREFILL,
    SHORT,
    DecoderStep,
)
from hloflow.spec.options import Options
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import State
from hloflow.tasks.base import repeats
from hloflow.tasks.base.model import Function, Repeat
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.calling.arrays import Module
from hloflow.tasks.sources.calling.transformers_model import (
    COUNTS,
    cache_argument,
    call_forward,
    code_with,
    layer_configs,
    layer_kinds,
    layer_windows,
    names_of,
)
from hloflow.tasks.sources.read.huggingface import chunks
from hloflow.tasks.sources.read.huggingface.inputs import (
    counts_from_padding_row,
    fix_rope,
    model_inputs,
    own_context,
    paddable_lengths,
    require_suited,
    rope_switch,
)
from hloflow.tasks.sources.read.huggingface.mixers import find_mixers
from hloflow.tasks.sources.read.huggingface.stepping import Stepper
from hloflow.tasks.sources.read.torch.exporter import Bind, Traced, lower, trace


def export_functions(
    model: Module, options: Options, dtype: str, bind: Bind
) -> tuple[dict[str, Function], list[str]]:
    """The functions by name, and notes on why a model that generates has fewer than it might."""
    notes, reason = list[str](), None
    generating = model.can_generate() and not options.forward_only
    context = options.length or SHORT
    usual = model_inputs(model, options, dtype, options.length or 1)
    may_chunk = generating and not (options.no_chunks or options.shapes or _obstacle(model, usual))
    if may_chunk and not options.length:
        context = min(chunks.DEFAULT_CONTEXT, own_context(model) or chunks.DEFAULT_CONTEXT)
    inputs = model_inputs(model, options, dtype, context)
    fix_rope(model, inputs)
    if options.inputs:
        require_suited(inputs, options.inputs)
    if may_chunk and context > SHORT:
        functions, reason = _attempted(model, options, bind, inputs, chunked=True)
        if functions:
            return functions, []
        inputs = model_inputs(model, options, dtype, options.length or SHORT)
        length = inputs[0].shape[-1]
        notes = [f"The model can't run in chunks, so a call computes {length} positions: {reason}."]
    if generating:
        functions, reason = _attempted(model, options, bind, inputs, chunked=False)
        if functions:
            return functions, notes
    progress.report("read", doing=f"tracing {FORWARD}")
    forward = lower(trace(model, inputs, call_forward), bind)
    forward = replace(forward, lengths=paddable_lengths(model, inputs, forward.outputs))
    note = f"The bundle has only forward, with no prefill, decode or chunks: {reason}."
    return {FORWARD: forward}, [note] if reason else []


def _attempted(
    model: Module, options: Options, bind: Bind, inputs: Sequence[TensorSpec], *, chunked: bool
) -> tuple[dict[str, Function], str | None]:
    """The functions, or why there are none. If `forward` is at fault too, it fails again later."""
    try:
        if reason := _obstacle(model, inputs):
            return {}, reason
        return _with_cache(model, options, bind, inputs, chunked=chunked), None
    except MemoryError:
        raise
    except Exception as error:
        return {}, first_line(error).rstrip(".")


def _obstacle(model: Module, inputs: Sequence[TensorSpec]) -> str | None:
    """What would make a token at a time differ from `forward`, or can't be expressed."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder, and only causal language models get a KV cache"
    if [spec.name for spec in inputs] != [IDS, MASK] or inputs[0].shape != inputs[1].shape:
        return f"its inputs aren't just {IDS} and an {MASK} of the same shape"
    both_ways = getattr(config, "use_bidirectional_attention", 0) in (True, "all")
    if both_ways or not getattr(config, "is_causal", True):
        return "its attention isn't causal"
    if not cache_argument(model):
        return "its forward takes no KV cache"
    try:
        layer_kinds(model)
    except (AttributeError, TypeError):
        return "its config doesn't say which layers it has"
    if counts_from_padding_row(model):
        return "it numbers positions by the tokens before them, which decode doesn't see"
    length = inputs[0].shape[-1] or 0
    if (switch := rope_switch(model)) and length > switch:
        return f"its RoPE changes scale after {switch} positions; use --seq-len {switch} or less"
    for name, buffer in model.named_buffers():
        square = buffer.ndim > 1 and buffer.shape[-1] == buffer.shape[-2] >= length
        known = square and buffer.dtype == torch.bool and type(buffer) is torch.Tensor
        if known and not buffer.is_meta and not buffer[..., length - 1, :length].all():
            return (
                f"the window in {name} takes every query to be the last; lower --seq-len to fit it"
            )
    return None


def _with_cache(
    model: Module, options: Options, bind: Bind, inputs: Sequence[TensorSpec], *, chunked: bool
) -> dict[str, Function]:
    batch, context = inputs[0].static_shape or ()
    length = SHORT if chunked and context > chunks.LONGEST_WHOLE else context
    inputs = [spec.replace(shape=(batch, length)) for spec in inputs]
    progress.report("read", doing=f"tracing {PREFILL}")
    stepper = Stepper(find_mixers(model, batch))
    whole = trace(model, inputs, stepper.prefill)
    if code_with(model, COUNTS) and not stepper.sequential:
        stepper.counts_right_padding = True
        whole = trace(model, inputs, stepper.prefill)
    prefill, found = lower(whole, bind), stepper.state
    cache = [spec for spec in prefill.outputs if spec.name in found]
    own = prefill.outputs[: len(prefill.outputs) - len(cache)]
    if not cache or any(
        s.shape[0] != batch or found[s.name].with_slots(s, length) != s for s in cache
    ):
        raise InputError("it doesn't keep a key and a value for each token")
    if [spec.shape[:2] for spec in own if spec.name == LOGITS] != [(batch, length)]:
        raise InputError(f"it doesn't give {LOGITS} for each token")
    names, padding = tuple(spec.name for spec in cache), paddable_lengths(model, inputs, own)

    steps, alike = [DecoderStep(DECODE, 1, length)], tuple[Repeat, ...]()
    if length < context:
        if len(own) > 1 or not padding:
            raise InputError(f"it gives more than {LOGITS}, or its inputs can't be padded")
        width, heads = (
            max(getattr(config, size, 1) for config in layer_configs(model))
            for size in ("hidden_size", "num_attention_heads")
        )
        attends = any(each.slot_axis for each in found.values())
        steps += chunks.long_steps_for(context, width, batch * heads if attends else 0)
        if options.stages is None:
            alike = repeats.find_repeats(repeats.staged(prefill)[0], prefill.layers)
        stepper.state = found | _rings(model, found, context)
    stepper.skips_padding = _skips_padding(whole, stepper)

    def traced() -> dict[str, Function]:
        return {s.name: _step(model, s, stepper, bind, inputs, cache, alike) for s in steps[::-1]}

    def ignores_length() -> bool:
        """Whether `decode` is the same program wherever the model is told that it stands."""
        with suppress(InputError):
            told = (replace(stepper, claimed=n) for n in (1, context - 1))
            made = (_step(model, steps[0], each, bind, inputs, cache, alike) for each in told)
            return len({function.module for function in made}) == 1
        return False

    while True:
        try:
            made = traced()
            break
        except InputError:
            if stepper.state != found:  # Its attention may need a key at each position.
                stepper.state = found
            elif stepper.claimed is None and ignores_length():
                stepper.claimed = 1
            else:
                raise
    prefill = replace(prefill, sizes=_sizes(inputs, length, length), lengths=padding)
    return {
        FORWARD: replace(prefill, role="forward", outputs=own, probes=(*names, *prefill.probes)),
        PREFILL: replace(prefill, role="prefill", state=tuple(stepper.state.values())),
        **{step.name: made[step.name] for step in steps},
    }


def _rings(model: Module, state: Mapping[str, State], context: int) -> dict[str, State]:
    """The keys and values that a sliding window makes shorter than the context."""
    return {
        name: state[name].replace(ring=chunks.ring_for(window))
        for index, window in enumerate(layer_windows(model))
        for name in names_of(index)
        if window and name in state and chunks.ring_for(window) < context
    }


def _skips_padding(whole: Traced, stepper: Stepper) -> bool:
    """Before any attention, only the positions can bring the mask into a value."""
    early = [layer.input for layer in whole.layers[:1]]
    early += [] if stepper.mixers.found else stepper.state.keys() & names_of(0)[:1]
    return any(MASK in whole.inputs_behind(name) for name in early)


def _sizes(inputs: Sequence[TensorSpec], tokens: int, slots: int) -> dict[str, int]:
    return {"batch": inputs[0].shape[0] or 0, "tokens": tokens, "slots": slots}


def _step(
    model: Module,
    step: DecoderStep,
    stepper: Stepper,
    bind: Bind,
    inputs: Sequence[TensorSpec],
    cache: Sequence[TensorSpec],
    alike: tuple[Repeat, ...],
) -> Function:
    (ids, mask), batch = inputs, inputs[0].shape[0]
    starts = step.slots if stepper.sequential else step.slots - step.tokens + 1
    taken = (
        ids.replace(shape=(batch, step.tokens)),
        ids.replace(name=POSITIONS, shape=(batch, 1), limit=starts),
        mask.replace(shape=(batch, step.slots)),
    )
    state = tuple(stepper.state.values())
    cache = [each.with_slots(spec, step.slots) for each, spec in zip(state, cache, strict=True)]
    untraced = {name for repeat in alike for name in repeat.names.values()}
    kept = [spec for spec in cache if spec.name not in untraced]
    progress.report("read", doing=f"tracing {step.name}")
    made = lower(
        trace(model, [*taken, *kept], stepper.decode, {each.layer for each in alike}), bind
    )
    if list(made.outputs[-len(kept) :]) != kept:
        raise InputError("its cache for one token isn't laid out as it is for many")
    return replace(
        made,
        inputs=(*taken, *cache),
        outputs=(*made.outputs[: -len(kept)], *cache),
        role="decode" if step.tokens == 1 else "chunk",
        sizes=_sizes(inputs, step.tokens, step.slots),
        state=state,
        repeats=alike,
    )
