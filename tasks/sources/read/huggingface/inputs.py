"""The inputs of a transformers model's `forward`, and the axes that follow their lengths."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence

import torch

from hloflow.runtime import arguments, padding
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.generation import IDS, LOGITS, MASK
from hloflow.spec.options import Options
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Length, StagedFunction
from hloflow.storage.formats.tensor_files import read_arrays
from hloflow.tasks.base.origin import EMBEDDING
from hloflow.tasks.sources.calling.arrays import Module
from hloflow.tasks.sources.calling.transformers_model import call_forward, layer_configs
from hloflow.tasks.sources.read.huggingface.architecture import Config
from hloflow.tasks.sources.read.torch.exporter import on_shapes

_DECODER_IDS = "decoder_input_ids"
_TOKEN_GROUPS = ((IDS, MASK, "token_type_ids"), (_DECODER_IDS,))
"""The inputs that share one sequence length."""

_USUAL_IMAGE_SIZE = 224
_FROM_IDS = "create_position_ids_from_input_ids"
_POSITION_TABLE = re.compile(r"(^|[._])(wpe|pos|position|positions|positional)([._]|$)")


def model_inputs(model: Module, options: Options, dtype: str, length: int) -> list[TensorSpec]:
    accepted = inspect.signature(model.forward).parameters
    main = model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if "input_ids" in names:
        names.append("attention_mask")
        if getattr(model.config, "type_vocab_size", 0) > 1:
            names.append("token_type_ids")
        if hasattr(model.config, "vision_config") and not model.can_generate():
            names.append("pixel_values")
    if model.config.is_encoder_decoder and model.can_generate():
        names.append("decoder_input_ids")
    names = [name for name in dict.fromkeys(names) if name in accepted]
    for name in options.shapes:
        if name not in names:
            raise InputError(
                f"--input-shape names {name}, but the model's inputs are {some(names)}",
                did_you_mean(name, names),
            )
    specs = [_input(name, model.config, options, dtype, length) for name in names]
    for spec in specs:
        if spec.name.endswith(IDS):
            _require_positions(model, spec.shape[-1] or 0)
    return specs


def require_suited(specs: Sequence[TensorSpec], url: str) -> None:
    """Refuse the user's inputs before tracing, if no padding could make them fit."""
    names = {spec.name for spec in specs}
    groups = ([name for name in group if name in names] for group in _TOKEN_GROUPS)
    lengths = tuple(Length(inputs=dict.fromkeys(group, 0), outputs={}) for group in groups)
    hoped = StagedFunction(inputs=tuple(specs), outputs=(), stages=(), results=(), lengths=lengths)
    arguments.bind(specs, padding.pad(hoped, read_arrays(url))[0])


def _input(name: str, config: Config, options: Options, dtype: str, length: int) -> TensorSpec:
    given = options.shapes.get(name)
    tokens = given or options.shapes.get("input_ids") or (options.rows, length)
    if name.endswith("input_ids"):
        text = config.get_text_config(decoder=True if name.startswith("decoder") else None)
        return TensorSpec(
            name=name, dtype="int64", shape=tokens, limit=text.vocab_size, strict=True
        )
    if name == "attention_mask":
        return TensorSpec(name=name, dtype="int64", shape=tokens, fill=1, limit=2, mask=True)
    if name == "token_type_ids":
        kinds = config.type_vocab_size
        return TensorSpec(name=name, dtype="int64", shape=tokens, fill=0, limit=kinds, strict=True)
    return TensorSpec(
        name=name, dtype=dtype, shape=given or (options.rows, *_sample_shape(name, config))
    )


def _sample_shape(name: str, config: Config) -> tuple[int, ...]:
    if name == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", None) or _USUAL_IMAGE_SIZE
        sides = (size, size) if isinstance(size, int) else tuple(size)
        return (getattr(vision, "num_channels", 3), *sides)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        # The encoder's convolutions halve the frames.
        return config.num_mel_bins, 2 * config.max_source_positions
    raise InputError(
        f"the config doesn't say what shape the input {name} has",
        f"Give it, batch first, like --input-shape {name}=1x16000.",
    )


def counts_from_padding_row(model: Module) -> bool:
    """Whether positions are numbered from the ids, as RoBERTa's are."""
    tables = (module for name, module in model.named_modules() if _POSITION_TABLE.search(name))
    padded = any(getattr(table, "padding_idx", None) is not None for table in tables)
    code = (*model.modules(), inspect.getmodule(model))
    return padded and any(hasattr(each, _FROM_IDS) for each in code)


def _require_positions(model: Module, length: int) -> None:
    """Refuse a length past a table of positions: XLA would silently reuse its last row."""
    text = model.config.get_text_config()
    most = getattr(text, "max_position_embeddings", None)
    most = most or getattr(text, "max_target_positions", None)
    if not isinstance(most, int):
        return
    for name, table in (*model.named_parameters(), *model.named_buffers()):
        if table.ndim == 2 and most <= len(table) <= most + 2 and _POSITION_TABLE.search(name):
            # With a padding row, positions count from the row after it.
            skipped = getattr(model.get_submodule(name.rpartition(".")[0]), "padding_idx", None)
            limit = most if skipped is None else min(most, len(table) - skipped - 1)
            if length > limit:
                raise InputError(
                    f"--seq-len {length} is more than the {limit} positions that {name} holds",
                    f"Use --seq-len {limit} or less.",
                )


def fix_rope(model: Module, inputs: Sequence[TensorSpec]) -> None:
    """Dynamic RoPE branches on the positions, yet changes nothing within the trained length."""
    length = max((s.shape[-1] or 0 for s in inputs if s.name.endswith("input_ids")), default=0)
    for module in model.modules():
        if getattr(module, "rope_type", None) != "dynamic":
            continue
        if length > module.original_max_seq_len:
            raise InputError(
                f"--seq-len {length} is past the {module.original_max_seq_len} positions where "
                "this model's dynamic RoPE starts to rescale itself, which can't be exported",
                f"Use --seq-len {module.original_max_seq_len} or less.",
            )
        module.rope_type = "default"


def own_context(model: Module) -> int | None:
    """The most positions that the model was made for, and that one set of programs can serve."""
    text = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    sizes = (rope_switch(model), *(getattr(text, name, None) for name in names))
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def rope_switch(model: Module) -> int | None:
    """The length past which LongRoPE gives every position, early ones too, other frequencies."""
    for config in layer_configs(model):
        settings = getattr(config, "rope_parameters", None) or {}
        for each in (settings, *settings.values()):
            if isinstance(each, dict) and each.get("rope_type") == "longrope":
                return int(each["original_max_position_embeddings"])
    return None


def paddable_lengths(
    model: Module, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[Length, ...]:
    """For padding short inputs. Nothing where padding on the right could change the result."""
    shapes = {spec.name: spec.static_shape or () for spec in inputs}
    groups = [[name for name in group if name in shapes] for group in _TOKEN_GROUPS]
    # A decoder is causal, so what follows its tokens can't reach them; an encoder needs its mask.
    groups = [group for group in groups if MASK in group or _DECODER_IDS in group]
    groups = [group for group in groups if len({shapes[name] for name in group}) == 1]
    longest = max((shapes[group[0]][-1] for group in groups), default=0)
    if not groups or longest > (rope_switch(model) or longest):
        return ()
    # XLNet's and XLM's classifiers may summarise by position, whatever the mask says.
    summaries = (getattr(module, "summary_type", "first") for module in model.modules())
    if any(summary != "first" for summary in summaries):
        return ()
    if (axes := _axes_that_shrink(model, inputs, outputs, groups)) is None:
        return ()
    text = model.config.get_text_config()
    token = getattr(text, "pad_token_id", None)
    if not isinstance(token, int) or not 0 <= token < getattr(text, "vocab_size", 0):
        # A classifier finds the last real token by the padding token, and not by the mask.
        pooled = (spec.name for spec in outputs if not any(spec.name in found for found in axes))
        if any(name != EMBEDDING for name in pooled):
            return ()
        token = 0
    return tuple(
        Length(inputs={name: token if name.endswith(IDS) else 0 for name in group}, outputs=found)
        for group, found in zip(groups, axes, strict=True)
    )


def _axes_that_shrink(
    model: Module,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    groups: Sequence[Sequence[str]],
) -> list[dict[str, tuple[int, ...]]] | None:
    """By a call on shapes alone, with group `n` shorter by `n + 1`: sizes can coincide."""
    specs = {spec.name: spec for spec in inputs}
    only_logits = [(LOGITS, specs[groups[0][0]].shape)]
    if len(groups) == 1 and [(spec.name, spec.shape[:-1]) for spec in outputs] == only_logits:
        return [{LOGITS: (1,)}]
    cuts = {name: cut for cut, group in enumerate(groups, 1) for name in group}
    try:
        with on_shapes(model):
            given = {}
            for spec in inputs:
                *rest, last = spec.static_shape or ()
                shape = (*rest, last - cuts.get(spec.name, 0))
                given[spec.name] = torch.zeros(shape, dtype=getattr(torch, spec.dtype))
            shorter = call_forward(model, given)
    except Exception:  # A model that takes only its own length may refuse in any way.
        return None
    axes: list[dict[str, tuple[int, ...]]] = [{} for _ in groups]
    for spec in outputs:
        sizes = zip(spec.static_shape or (), shorter[spec.name].shape, strict=False)
        for axis, (full, short) in enumerate(sizes):
            if not 0 <= (cut := full - short) <= len(groups):
                return None
            if cut:
                if full != specs[groups[cut - 1][0]].shape[-1]:
                    return None
                axes[cut - 1][spec.name] = (*axes[cut - 1].get(spec.name, ()), axis)
    return axes
