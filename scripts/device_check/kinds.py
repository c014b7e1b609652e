"""The bundles that the device check makes. To check one more, add it to `KINDS`."""

from __future__ import annotations

import fcntl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.checkpoint_files import write_checkpoint
from scripts.device_check.goals import BF16, INT8
from tests.checkpoints import tiny_checkpoint

_MLP = Path(__file__).resolve().parents[2] / "examples" / "mlp.mlir"
_QUANTISED = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "quantised"
_DECODER = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID = {
    **_DECODER,
    "layer_types": ["linear_attention", "full_attention"],
    "max_position_embeddings": 2048,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


LARGE_SOURCE = Path("large-source")
"""In the check's working folder."""


@dataclass(frozen=True)
class Kind:
    source: Callable[[Path], Path] | None
    """Writes a seeded source at the path that it is given, and says where that is.

    None stands for `large_source`.
    """
    options: Mapping[str, Any] = field(default_factory=dict)
    timed: tuple[str, ...] = ()
    """The steps that need the machine to themselves. Those of one entry share a process."""


def large_source(target: str) -> Path:
    """Llama-3.1-8B's shapes, or for a CPU a small model's. The first kind to ask writes it."""
    model, layers = ("smollm2-135m", 2) if target == "cpu" else ("llama-3.1-8b", None)
    with LARGE_SOURCE.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not LARGE_SOURCE.exists():
            written = write_checkpoint(LARGE_SOURCE.with_suffix(".part"), model, layers=layers)
            written.rename(LARGE_SOURCE)
    return LARGE_SOURCE.resolve()


def _checkpoint(architecture: str, dtype: str, **config: Any) -> Callable[[Path], Path]:
    return lambda path: tiny_checkpoint(path, architecture, dtype=dtype, **config)


def _library_calls(path: Path) -> Path:
    """A JAX export of the ops, other than products, that XLA hands to a GPU's libraries."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    triangle = np.tril(np.random.default_rng(0).normal(size=(64, 64))) / 16 + np.eye(64)

    def function(x: Any) -> tuple[Any, ...]:
        solved = jax.lax.linalg.triangular_solve(triangle.astype("float32"), x, lower=True)
        return solved, jnp.abs(jnp.fft.rfft(x)), jnp.sort(x.reshape(-1)), jax.lax.top_k(x.T, 4)[0]

    shape = jax.ShapeDtypeStruct((1024, 64), "float32")
    # For the CPU, JAX would write a call to LAPACK in place of the solve.
    exported = jax.export.export(jax.jit(function), platforms=["tpu"])(shape)
    path.write_bytes(exported.mlir_module_serialized)
    return path


KINDS = {
    BF16: Kind(None, {"seq_len": 128}, ("loading,decoding,whole_programs", "starting")),
    INT8: Kind(None, {"seq_len": 128, "quantize": "int8"}, ("loading,decoding",)),
    "decoder-bf16": Kind(
        _checkpoint("llama", "bfloat16", layers=8, **_DECODER),
        {"seq_len": 64},
        ("loading,decoding,whole_programs",),
    ),
    "export": Kind(lambda path: _MLP),
    "experts": Kind(
        _checkpoint("mixtral", "bfloat16", layers=2, **_EXPERTS),
        {"seq_len": 64},
        ("loading,decoding",),
    ),
    "chunks-bf16": Kind(_checkpoint("llama", "bfloat16", max_position_embeddings=2048, **_DECODER)),
    "hybrid": Kind(
        _checkpoint("Qwen3_5ForCausalLM", "bfloat16", layers=2, **_HYBRID),
        {"seq_len": 300, "batch": 2},
    ),
    "decoder-f32": Kind(_checkpoint("llama", "float32", layers=2, **_DECODER), {"seq_len": 32}),
    **{
        f"quantize-{scheme}": Kind(
            _checkpoint("llama", "bfloat16", layers=2, **_DECODER),
            {"seq_len": 32, "quantize": scheme, "batch": batch},
        )
        for scheme, batch in (("int8", 1), ("fp8", 1), ("int4", 3))
    },
    "experts-stacked": Kind(
        _checkpoint("GptOssForCausalLM", "bfloat16", layers=2, **_EXPERTS), {"seq_len": 32}
    ),
    "convolution": Kind(_checkpoint("vit", "float32", layers=2)),
    "library-calls": Kind(_library_calls),
    **{
        f"packed-{name}": Kind(lambda path, name=name: _QUANTISED / name, {"seq_len": 16})
        for name in ("gptq-desc-act", "fp8-experts", "nf4-double", "mxfp4")
    },
    "export-fast": Kind(lambda path: _MLP, {"matmul_precision": "fast"}),
    "chunks-fast": Kind(
        _checkpoint("mistral", "float32", layers=2, **_DECODER),
        {"seq_len": 300, "matmul_precision": "fast"},
    ),
}
"""The most telling come first."""
