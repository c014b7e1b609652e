"""Checkpoints that two FSDP ranks really write: `python -m tests.distributed MODEL OUT`."""

import subprocess
import sys
from pathlib import Path


def write_by_two_ranks(model, out):
    command = [sys.executable, "-m", "tests.distributed", model, out]
    subprocess.run(command, check=True, cwd=Path(__file__).parent.parent, timeout=300)
    return out


def _rank(rank, source, out):
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed import fsdp, tensor
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.checkpoint.state_dict import get_state_dict

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{out}/meeting", rank=rank, world_size=2)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    whole = {key: value.clone() for key, value in model.state_dict().items()}
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = fsdp.fully_shard(checkpoint_wrapper(layer), mesh=mesh)
    fsdp.fully_shard(model, mesh=mesh)
    state, moments = get_state_dict(model, torch.optim.Adam(model.parameters(), lr=0))

    dcp.save({"app": {"model": state, "optim": moments}}, checkpoint_id=out / "fsdp2")
    dcp.save({"model": state}, checkpoint_id=out / "accelerate/pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id=out / "accelerate/optimizer_0")
    replicated = {"model.norm.weight": whole["model.norm.weight"]}
    dcp.save({"model": state | replicated}, checkpoint_id=out / "apart", use_collectives=False)
    others = {"optimizer": moments, "train_state": {"step": torch.tensor(5), "note": "five"}}
    dcp.save(state | others, checkpoint_id=out / "torchtitan")
    dcp.save(
        state,
        storage_writer=dcp.HuggingFaceStorageWriter(f"{out}/safetensors", save_distributed=True),
    )
    embedded = dcp.FileSystemWriter(
        out / "embedded", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save({"model": state, "epoch": 1}, storage_writer=embedded)
    by_columns = {
        f"module._orig_mod.{key}": tensor.distribute_tensor(
            value, mesh, [tensor.Shard(value.ndim - 1)]
        )
        for key, value in whole.items()
    }
    dcp.save(by_columns, checkpoint_id=out / "columns")

    first = transformers.AutoModelForCausalLM.from_pretrained(source)
    first = fsdp.FullyShardedDataParallel(first, device_id=torch.device("cpu"), device_mesh=mesh)
    with first.state_dict_type(first, fsdp.StateDictType.SHARDED_STATE_DICT):
        dcp.save({"model": first.state_dict()}, checkpoint_id=out / "fsdp1")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    import os

    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(
        _rank, (sys.argv[1], Path(sys.argv[2])), 2, start_method="fork"
    )
