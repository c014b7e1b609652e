"""The baseline: the one script that a competent user would write for the same job.

    python -m benchmarks.one_script CHECKPOINT DEST TARGET...

No published converter from PyTorch to StableHLO works with these versions, so the script borrows
hloflow's table of ops, and its calls to XLA. Each step's name is printed as it starts.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_model

from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU, TARGETS
from hloflow.tasks.sources.calling.arrays import to_numpy
from hloflow.tasks.sources.read.torch.lowering import graph
from hloflow.tasks.sources.read.torch.lowering.decompose import functional


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any) -> Any:
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def export(module: Logits, inputs: tuple[Any, ...]) -> tuple[bytes, list[Any]]:
    """The whole model as one program, and its arguments."""
    program = functional(torch.export.export(module, inputs, strict=False))
    state, given = program.state_dict | program.constants, iter(inputs)
    arguments = {
        spec.arg.name: to_numpy(state[spec.target] if spec.target else next(given))
        for spec in program.graph_signature.input_specs
    }

    def main(*values: Any) -> list[Any]:
        named = dict(zip(arguments, values, strict=True))
        results = program.graph.output_node().args[0]
        return graph.evaluate(program.graph, results, lambda node: named[node.name])

    types = [(array.dtype.name, array.shape) for array in arguments.values()]
    return graph.to_stablehlo(main, types), list(arguments.values())


@torch.no_grad()
def convert(checkpoint: str, dest: Path, targets: list[str]) -> None:
    print("load", flush=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype="auto", attn_implementation="eager"
    )
    ids = torch.randint(model.config.vocab_size, (1, 128))
    module, inputs = Logits(model), (ids, torch.ones_like(ids))

    print("export", flush=True)
    program, arguments = export(module, inputs)

    print("save", flush=True)
    dest.mkdir()
    (dest / "model.mlirbc").write_bytes(program)
    save_model(model, str(dest / "model.safetensors"))
    for target in targets:
        print(f"compile for {target}", flush=True)
        (dest / target).write_bytes(xla.build_ahead(program, TARGETS[target]).raw)
    os.sync()

    print("compare", flush=True)
    loaded = xla.load_executable((dest / "cpu").read_bytes(), CPU, xla.devices_of(CPU)[:1])
    ours = loaded.on_host(arguments)[0].astype("float32")
    theirs = module(*inputs).float().numpy()
    if np.linalg.norm(ours - theirs) > 0.1 * np.linalg.norm(theirs):
        sys.exit("the logits differ")


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
