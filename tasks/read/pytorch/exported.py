"""An export: all that `read` needs PyTorch for, in a form that the cache holds and JSON reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from pydantic import ConfigDict

from hloflow.spec import digests
from hloflow.spec.errors import missing_extra
from hloflow.spec.options import Options
from hloflow.spec.signature import Record, TensorSpec
from hloflow.spec.wiring import Layer, Length, Operand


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

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    dtype: str
    """The type that the model computes in."""
    modules: tuple[bytes, ...]
    functions: dict[str, Signature]
    weights: tuple[TensorSpec, ...]
    """The checkpoint's tensors that the functions read, in the type that ships."""
    buffers: tuple[Buffer, ...]
    keys: dict[str, str]
    """The checkpoint's key for each parameter that is stored as it is."""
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


@functools.cache
def _exporter_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digests.digest(b"".join(path.read_bytes() for path in sources))


def cache_key(config: bytes, checkpoint: Mapping[str, TensorSpec] | None, options: Options) -> str:
    types = {name: (spec.dtype, spec.shape) for name, spec in (checkpoint or {}).items()}
    asked = options.dtype, options.batch, options.seq_len, options.shapes, options.forward_only
    return digests.digest_of(
        digests.digest(config),
        checkpoint is None,
        types,
        asked,
        library_versions(),
        _exporter_digest(),
    )
