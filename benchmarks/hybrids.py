"""Models of linear and full attention, in Qwen3.5's shapes, with seeded random weights.

    python -m benchmarks.hybrids speed [--dtype f32|bf16] [--folder PATH]
    python -m benchmarks.hybrids large [--layers N] [--folder PATH]

`speed` has a model of 0.5B generate, in turns with transformers. `large` converts and validates
Qwen3.5-27B's shapes in fp8. To halve the disk that this needs, the source's layers of each kind
share their bytes. Each is still read, stored and checked by itself.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import re
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks import decode_speed
from benchmarks.generators import ours, theirs
from benchmarks.measuring import hloflow

_ATTENTION = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
SMALL = _ATTENTION | {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 32768,
    "tie_word_embeddings": True,
}
LARGE = _ATTENTION | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
}
_BLOCK, _POOL, _SPREAD = 128, 1 << 24, 64


def _normal(shape: torch.Size, spread: float, dtype: torch.dtype) -> torch.Tensor:
    """Rows are windows on one pool of values, which is far faster than drawing each."""
    pool = (torch.randn(min(_POOL, 2 * shape.numel())) * spread).to(dtype).view(torch.uint8)
    windows = pool.unfold(0, shape[-1] * dtype.itemsize, dtype.itemsize)
    return windows[torch.randint(len(windows), shape[:-1])].view(dtype)


def _tensors(name: str, shape: torch.Size, fp8: bool) -> dict[str, torch.Tensor]:
    """By the ending that each adds to the name."""
    spread = 0.1 if len(shape) == 1 else shape[-1] ** -0.5
    if not (fp8 and "proj" in name and shape[0] % _BLOCK == 0):
        return {"": _normal(shape, spread, torch.bfloat16)}
    scales = (0.5 + torch.rand(shape[0] // _BLOCK, shape[1] // _BLOCK)) * spread / _SPREAD
    return {"": _normal(shape, _SPREAD, torch.float8_e4m3fn), "_scale_inv": scales}


def write_model(folder: Path, sizes: dict[str, int], *, fp8: bool) -> Path:
    config = transformers.Qwen3_5TextConfig(**sizes, dtype="bfloat16")
    config.architectures = ["Qwen3_5ForCausalLM"]
    with torch.device("meta"):
        model = transformers.Qwen3_5ForCausalLM(config)
    torch.manual_seed(0)
    made, state = functools.cache(_tensors), {}
    for name, weight in model.named_parameters():
        own = made(re.sub(r"layers\.\d+", "", name) if fp8 else name, weight.shape, fp8)
        state |= {name + ending: tensor for ending, tensor in own.items()}
    if fp8:
        config.quantization_config = {"quant_method": "fp8", "weight_block_size": [_BLOCK] * 2}
    config.save_pretrained(folder)
    torch.save(state, folder / "pytorch_model.bin")
    return folder


def speed(folder: Path, given: argparse.Namespace) -> None:
    source, bundle = folder / "source", str(folder / given.dtype)
    if not source.exists():
        write_model(source, SMALL, fp8=False)
    hloflow("convert", source, bundle, "--dtype", given.dtype, "--no-validate")
    dtype = decode_speed.DTYPES[given.dtype]
    pipes = decode_speed.started(
        {
            decode_speed.THEIRS: functools.partial(theirs, str(source), dtype),
            decode_speed.LONG: functools.partial(ours, bundle),
        }
    )
    ids = torch.randint(3, SMALL["vocab_size"], (1500,), generator=torch.manual_seed(0)).tolist()
    decode_speed.compare(pipes, ids[:10], 32, given.rounds)
    decode_speed.compare(pipes, ids, 16, given.rounds)
    for pipe in pipes.values():
        pipe.send(None)


def large(folder: Path, given: argparse.Namespace) -> None:
    sizes = LARGE | ({"num_hidden_layers": given.layers} if given.layers else {})
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # It gives its memory back.
        source = pool.apply(write_model, (folder / "source", sizes), {"fp8": True})
    os.environ["HLOFLOW_CACHE_DIR"] = str(folder / "cache")
    done = hloflow("convert", source, folder / "bundle")
    print(done, done.json["validation"]["status"], done.json["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "large"))
    parser.add_argument("--dtype", choices=decode_speed.DTYPES, default="f32")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Keep the source and the bundle here.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        {"speed": speed, "large": large}[given.what](given.folder or Path(scratch), given)


if __name__ == "__main__":
    main()
