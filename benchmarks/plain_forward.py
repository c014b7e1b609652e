"""The baseline for validation: one streamed f32 forward pass in plain PyTorch, with no hloflow.

python benchmarks/plain_forward.py CHECKPOINT INPUTS [--out FILE]

The weights stay memory-mapped, and each module's are upcast while it runs. Prints JSON.
"""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file


def _upcast_while_running(module: Any) -> None:
    stored = {weight: weight.data for weight in module.parameters(recurse=False)}

    def upcast(*_: object) -> None:
        for weight, data in stored.items():
            weight.data = data.float()

    def release(*_: object) -> None:
        for weight, data in stored.items():
            weight.data = data

    module.register_forward_pre_hook(upcast)
    module.register_forward_hook(release)


def plain_forward(checkpoint: Path, inputs: dict[str, Any]) -> tuple[Any, dict[str, float]]:
    """The logits, and the seconds that loading and the pass itself took."""
    start = time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="auto")
    for module in model.modules():
        _upcast_while_running(module)
    loaded = time.perf_counter()
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits
    return logits, {"load_seconds": loaded - start, "forward_seconds": time.perf_counter() - loaded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("inputs", type=Path, help=".safetensors or .npz, with input_ids")
    parser.add_argument("--out", type=Path, help="a .safetensors file for the logits")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.inputs.suffix == ".npz":
        inputs = {name: torch.from_numpy(array) for name, array in np.load(args.inputs).items()}
    else:
        inputs = load_file(args.inputs)
    logits, seconds = plain_forward(args.checkpoint, inputs)
    if args.out:
        save_file({"logits": logits.contiguous()}, args.out)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
