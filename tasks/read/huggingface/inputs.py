"""The inputs of a transformers model's `forward`, worked out from its signature and config."""

from __future__ import annotations

import inspect
import re
from typing import Any

from hloflow.runtime import arguments, padding
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.generation import IDS, MASK
from hloflow.spec.options import Options
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import Length, StagedFunction
from hloflow.storage.formats.tensor_files import read_arrays
from hloflow.tasks.read.huggingface.architecture import Config
from hloflow.tasks.read.torch.layers import Module

DECODER_IDS = "decoder_input_ids"
TOKEN_GROUPS = ((IDS, MASK, "token_type_ids"), (DECODER_IDS,))
"""The inputs that share one sequence length."""

_USUAL_IMAGE_SIZE = 224
_POSITION_TABLE = re.compile(r"(^|[._])(wpe|pos|position|positions|positional)([._]|$)")


def call_settings(model: Module) -> dict[str, Any]:
    """What `forward` is called with besides tensors."""
    accepted = inspect.signature(model.forward).parameters
    return {"return_dict": True} | ({"use_cache": False} if "use_cache" in accepted else {})


def model_inputs(model: Module, options: Options, dtype: str) -> list[TensorSpec]:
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
    specs = [_input(name, model.config, options, dtype) for name in names]
    for spec in specs:
        if spec.name.endswith("input_ids"):
            _require_positions(model, spec.shape[-1] or 0)
    if options.inputs:
        _require_suited(specs, options.inputs)
    return specs


def _require_suited(specs: list[TensorSpec], url: str) -> None:
    """Refuse the user's inputs before tracing, if no padding could make them fit."""
    names = {spec.name for spec in specs}
    groups = ([name for name in group if name in names] for group in TOKEN_GROUPS)
    lengths = tuple(Length(inputs=dict.fromkeys(group, 0), outputs={}) for group in groups)
    hoped = StagedFunction(inputs=tuple(specs), outputs=(), stages=(), results=(), lengths=lengths)
    arguments.bind(specs, padding.pad(hoped, read_arrays(url))[0])


def _input(name: str, config: Config, options: Options, dtype: str) -> TensorSpec:
    given = options.shapes.get(name)
    tokens = given or options.shapes.get("input_ids") or (options.batch, options.seq_len)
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
        name=name, dtype=dtype, shape=given or (options.batch, *_sample_shape(name, config))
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
    return any(getattr(table, "padding_idx", None) is not None for table in tables)


def _require_positions(model: Module, length: int) -> None:
    """Refuse a length past a table of positions: XLA would silently reuse its last row."""
    text = model.config.get_text_config()
    most = getattr(text, "max_position_embeddings", None) or getattr(
        text, "max_target_positions", None
    )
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
