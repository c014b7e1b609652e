"""An export: all that `read` needs PyTorch for, in a form that the cache holds and JSON reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from pydantic import ConfigDict

from hloflow.spec import digests
from hloflow.spec.errors import missing_extra
from hloflow.spec.options import Options
from hloflow.spec.signature import Record, TensorSpec
from hloflow.spec.wiring import Layer, Length, Operand
from hloflow.storage.code_digest import code_digest
from hloflow.tasks.read.huggingface.sentence_modules import Pipeline
from hloflow.tasks.transform.lora import Outline


@dataclass(frozen=True)
class Blueprint:
    """All that an export is made from, beside the options."""

    config: Mapping[str, Any]
    checkpoint: Mapping[str, TensorSpec] | None
    """None for the one that the config describes."""
    adapter: Outline | None
    pipeline: Pipeline | None


class Buffer(Record):
    """A tensor that the model computes when it is built."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    spec: TensorSpec
    data: bytes


class Signature(Record):
    """A `Function`, with its module given by its place in `Exported.modules`."""

    module: int
    arguments: tuple[Operand, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    probes: tuple[str, ...]
    layers: tuple[Layer, ...]
    cache: tuple[str, ...]
    lengths: tuple[Length, ...]


class Exported(Record):
    """It depends on the checkpoint's names, shapes and types, and never on its values."""

    model_config = ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )

    dtype: str
    """The type that the model computes in."""
    modules: tuple[bytes, ...]
    functions: dict[str, Signature]
    weights: tuple[TensorSpec, ...]
    """The checkpoint's tensors that the functions read, in the type that ships."""
    buffers: tuple[Buffer, ...]
    config: dict[str, Any]
    """The config, with the class and the sizes that an adapter or `modules.json` gave it."""
    architecture: str
    spare: dict[str, str]
    """The checkpoint's other tensors, each with what it is known to be, or else ""."""
    copies: dict[str, str]
    """New keys for tied weights that an adapter may part, and the key that each starts from."""
    targets: dict[str, tuple[str, ...]]
    """For each name in an adapter's outline, the keys that it changes: first its own."""
    ties: dict[str, str]
    """Keys that the config ties to another key of the checkpoint, and that other key."""
    largest_parameter: int
    """In elements."""
    largest_whole: int
    """The most elements of one weight that the reference holds at once, blocks of rows aside."""
    notes: tuple[str, ...]


def library_versions() -> dict[str, str]:
    try:
        return {name: metadata.version(name) for name in ("torch", "transformers", "jax", "jaxlib")}
    except metadata.PackageNotFoundError:
        raise missing_extra("torch", "Reading a Hugging Face checkpoint") from None


def cache_key(blueprint: Blueprint, options: Options) -> str:
    types = {name: (spec.dtype, spec.shape) for name, spec in (blueprint.checkpoint or {}).items()}
    asked = options.dtype, options.batch, options.seq_len, options.shapes, options.forward_only
    return digests.digest_of(
        blueprint.config,
        blueprint.checkpoint is None,
        types,
        [part and part.model_dump_json() for part in (blueprint.adapter, blueprint.pipeline)],
        asked,
        library_versions(),
        code_digest("hloflow.tasks.read.huggingface.export"),
    )
