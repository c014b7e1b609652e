"""Writes seeded random bf16 checkpoints in the exact shapes of real LLaMA models, at disk speed.

python benchmarks/checkpoint_files.py llama-2-7b FOLDER [--layers N] [--config-only]
"""

from __future__ import annotations

import argparse
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from hloflow.spec.dtypes import Array
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.tensors.lazy import AbsentTensor

SHARD_BYTES = 5 * 10**9
_BLOCK_ELEMENTS = 1 << 21
_SIGNS_AND_LOW_BITS = 0x800F_800F_800F_800F


def _llama(
    hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: Any
) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        **more,
    }


_LLAMA_3_1 = {
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}

MODELS = {
    "smollm2-135m": _llama(576, 1536, 30, 9, 3, vocab_size=49152, tie_word_embeddings=True),
    "tinyllama-1.1b": _llama(2048, 5632, 22, 32, 4, max_position_embeddings=2048),
    "llama-2-7b": _llama(4096, 11008, 32, 32, 32),
    "llama-2-13b": _llama(5120, 13824, 40, 40, 40),
    "llama-2-70b": _llama(8192, 28672, 80, 64, 8),
    "llama-3.1-8b": _llama(4096, 14336, 32, 32, 8, **_LLAMA_3_1),
    "llama-3.1-70b": _llama(8192, 28672, 80, 64, 8, **_LLAMA_3_1),
    "llama-3.1-405b": _llama(16384, 53248, 126, 128, 8, **_LLAMA_3_1),
}


def model_config(model: str, layers: int | None = None) -> dict[str, Any]:
    return MODELS[model] | ({"num_hidden_layers": layers} if layers else {})


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    head = {"lm_head.weight": (config["vocab_size"], hidden)}
    return {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        **{
            f"model.layers.{index}.{name}.weight": shape
            for index in range(config["num_hidden_layers"])
            for name, shape in layer.items()
        },
        "model.norm.weight": (hidden,),
        **({} if config["tie_word_embeddings"] else head),
    }


def checkpoint_bytes(model: str, layers: int | None = None) -> int:
    """What `write_checkpoint` needs of the disk, headers aside."""
    return sum(
        2 * math.prod(shape) for shape in tensor_shapes(model_config(model, layers)).values()
    )


class _Values:
    """Normal values, made far faster than by drawing each.

    A block is a window on one pool of normal values, with fresh random signs and low bits. So no
    two blocks are correlated, and a matrix keeps its input's scale.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._normal = np.random.default_rng(seed).standard_normal(2 * _BLOCK_ELEMENTS, np.float32)
        self._pools: dict[int, Array] = {}

    def blocks(self, name: str, shape: tuple[int, ...]) -> Iterator[Array]:
        bits = np.random.SFC64([self._seed, zlib.crc32(name.encode())])
        random = np.random.Generator(bits)
        if len(shape) == 1:
            yield random.normal(1, 0.1, shape).astype(ml_dtypes.bfloat16).view(np.uint16)
            return
        fan_in, count = 1 if "embed_tokens" in name else shape[1], math.prod(shape)
        if fan_in not in self._pools:
            scaled = self._normal / np.float32(math.sqrt(fan_in))
            self._pools[fan_in] = scaled.astype(ml_dtypes.bfloat16).view(np.uint64)
        for start in range(0, count, _BLOCK_ELEMENTS):
            words = min(_BLOCK_ELEMENTS, count - start) // 4
            first = random.integers(_BLOCK_ELEMENTS // 4)
            block = bits.random_raw(words)
            block &= np.uint64(_SIGNS_AND_LOW_BITS)
            block ^= self._pools[fan_in][first : first + words]
            yield block


def _header(shard: dict[str, AbsentTensor]) -> bytes:
    """Published files are aligned to 8 bytes at best, and not to the 64 that XLA maps in place."""
    text = encode_header(shard)[8:] + b" " * 8
    return len(text).to_bytes(8, "little") + text


def write_checkpoint(
    folder: Path, model: str, *, layers: int | None = None, seed: int = 0, config_only: bool = False
) -> Path:
    """Write the config and, unless `config_only`, safetensors shards and their index."""
    config = model_config(model, layers)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if config_only:
        return folder
    shards: list[dict[str, AbsentTensor]] = [{}]
    for name, shape in tensor_shapes(config).items():
        tensor = AbsentTensor("bfloat16", shape)
        if shards[-1] and sum(t.nbytes for t in (*shards[-1].values(), tensor)) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    values, placed = _Values(seed), {}
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        with path.open("wb") as file:
            file.write(_header(shard))
            for name, tensor in shard.items():
                file.writelines(block.data for block in values.blocks(name, tensor.shape))
                placed[name] = path.name
    index = {"metadata": {"total_size": checkpoint_bytes(model, layers)}, "weight_map": placed}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="by default, as many as the real model has")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config-only", action="store_true")
    print(write_checkpoint(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
