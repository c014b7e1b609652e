"""An export: all that `read` needs PyTorch for, in a form that the cache holds and JSON reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

from pydantic import ConfigDict

from hloflow.spec import digests
from hloflow.spec.errors import missing_extra
from hloflow.spec.options import Options
from hloflow.spec.signature import Record, TensorSpec
from hloflow.storage.code_digest import code_digest
from hloflow.storage.tensors.lazy import AbsentTensor, InlineTensor
from hloflow.tasks.base.model import Function
from hloflow.tasks.base.origin import ModelProfile, SentencePipeline
from hloflow.tasks.sources.read.huggingface.adapter import Adapted, AdapterOutline


@dataclass(frozen=True)
class TraceInputs:
    """All that an export is made from, beside the options."""

    config: Mapping[str, Any]
    checkpoint: Mapping[str, TensorSpec] | None
    """None for the one that the config describes."""
    adapter: AdapterOutline | None
    pipeline: SentencePipeline | None
    packed: frozenset[str] = frozenset()
    """The keys that are decoded into whatever type the model computes in."""
    linear: frozenset[str] = frozenset()
    """Those of them that are stored as a linear layer's weight is, whatever their module."""


class CheckpointExport(Record):
    """It depends on the checkpoint's names, shapes and types, and never on its values."""

    model_config = ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )

    profile: ModelProfile
    architecture: str
    modules: tuple[bytes, ...]
    signatures: dict[str, tuple[Function, int]]
    """Each function less its module, which others may share, and the place of that in `modules`."""
    weights: dict[str, AbsentTensor]
    """The checkpoint's tensors that the functions read, in the type that ships."""
    buffers: dict[str, InlineTensor]
    """The tensors that the model computes when it is built."""
    spare: dict[str, str]
    """The checkpoint's other tensors, each with what it is known to be, or else ""."""
    adapted: Adapted
    ties: dict[str, str]
    """Keys that the config ties to another key of the checkpoint, and that other key."""
    projections: tuple[str, ...]
    """Where there is only a config, the keys that a quantiser would take."""
    notes: tuple[str, ...]

    @property
    def functions(self) -> dict[str, Function]:
        return {n: replace(f, module=self.modules[at]) for n, (f, at) in self.signatures.items()}


def library_versions() -> dict[str, str]:
    try:
        return {name: metadata.version(name) for name in ("torch", "transformers", "jax", "jaxlib")}
    except metadata.PackageNotFoundError:
        raise missing_extra("torch", "Reading a Hugging Face checkpoint") from None


def cache_key(trace_inputs: TraceInputs, options: Options) -> str:
    types = {
        name: (spec.dtype, spec.shape) for name, spec in (trace_inputs.checkpoint or {}).items()
    }
    asked = options.dtype, options.batch, options.seq_len, options.shapes, options.forward_only
    return digests.digest_of(
        trace_inputs.config,
        trace_inputs.checkpoint is None,
        [types, sorted(trace_inputs.packed), sorted(trace_inputs.linear)],
        [part and part.model_dump_json() for part in (trace_inputs.adapter, trace_inputs.pipeline)],
        [*asked, options.size, options.no_chunks, options.stages is None],
        library_versions(),
        code_digest("hloflow.tasks.sources.read.huggingface.export"),
    )
