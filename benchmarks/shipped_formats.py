"""One model as bf16, as fp8 and as a distributed checkpoint, each converted and validated.

    python -m benchmarks.shipped_formats [llama-2-7b] [--layers N] [--only fp8|distributed]

The fp8 one has blocks of 128 by 128, as DeepSeek's has. Two ranks write the distributed one.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.checkpoint_files import MODELS, write_checkpoint
from benchmarks.measuring import SHORT, discard, hloflow, warm

BLOCK = 128


def mapped(file: Path) -> dict[str, torch.Tensor]:
    with safe_open(file, "pt", backend="mmap") as opened:
        return {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118


def as_fp8(plain: Path, out: Path, block: int = BLOCK) -> Path:
    shutil.copytree(plain, out, ignore=lambda _, names: [n for n in names if "safetensors" in n])
    placed = {}
    for file in sorted(plain.glob("*.safetensors")):
        tensors = mapped(file)
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            blocks = tensors[key].unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scales = blocks.abs().amax((1, 3), keepdim=True).float() / 448
            tensors[key] = (blocks / scales).to(torch.float8_e4m3fn).view_as(tensors[key])
            tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0]
        save_file(tensors, out / file.name, {"format": "pt"})
        placed |= dict.fromkeys(tensors, file.name)
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    scheme = {"quant_method": "fp8", "weight_block_size": [block, block]}
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": scheme}
    (out / "config.json").write_text(json.dumps(config))
    return out


def _rank(rank: int, plain: Path, out: Path) -> None:
    from torch.distributed import checkpoint, device_mesh, tensor

    torch.distributed.init_process_group("gloo", f"file://{out}/meeting", rank=rank, world_size=2)
    mesh, state = device_mesh.init_device_mesh("cpu", (2,)), {}
    for file in plain.glob("*.safetensors"):
        for key, whole in mapped(file).items():
            state[key] = tensor.DTensor.from_local(whole.chunk(2)[rank], mesh, [tensor.Shard(0)])
    checkpoint.save({"model": dict(sorted(state.items()))}, checkpoint_id=out)
    torch.distributed.destroy_process_group()


def as_distributed(plain: Path, out: Path) -> Path:
    out.mkdir()
    shutil.copy(plain / "config.json", out)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(_rank, (plain, out), 2)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=MODELS, default="llama-2-7b")
    parser.add_argument("--layers", type=int)
    writers = {"fp8": as_fp8, "distributed": as_distributed}
    parser.add_argument("--only", choices=writers)
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        folder, seconds = Path(scratch), {}
        plain = write_checkpoint(folder / "bf16", given.model, layers=given.layers)
        for name in ("bf16", *([given.only] if given.only else writers)):
            write = writers.get(name)
            source = write(plain, folder / name) if write else plain
            os.environ["HLOFLOW_CACHE_DIR"] = f"{scratch}/cache-{name}"
            warm(source)
            done = hloflow("convert", source, folder / "bundle", SHORT)
            seconds[name], status = done.seconds, done.json["validation"]["status"]
            print(f"{name:12} {done}  {done.seconds / seconds['bf16']:.2f}x  {status}", flush=True)
            discard(folder / "bundle")
            if write:
                discard(source)


if __name__ == "__main__":
    main()
