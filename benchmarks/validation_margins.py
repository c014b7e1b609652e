"""How far the tolerance rule lies from honest noise, and from the faintest faults.

    python -m benchmarks.validation_margins [--seeds 10]

Faults are judged by the numbers alone here, although the weights' checksums catch most first.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.audit.against import validate_against
from tests.pipeline import convert_directly

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALED = ("model.layers.28.self_attn.k_proj.weight", "model.layers.2.self_attn.v_proj.weight")


def honest(source: Path, dest: Path, dtype: str, seeds: int, tokens: int) -> None:
    convert_directly(source, dest, dtype=dtype, seq_len=tokens)
    found = json.loads((dest / "reports" / "validation.json").read_text())["comparisons"]
    for seed in range(1, seeds):
        report = validate_against(Bundle.open(dest), str(source), Options(seed=seed))
        found += report.model_dump()["comparisons"]
    worst: dict[str, float] = defaultdict(float)
    for each in found:
        worst[each["check"]] = max(worst[each["check"]], each["error"] / each["bound"])
    shares = ", ".join(f"{check} {share:.3f}" for check, share in worst.items())
    print(f"{dtype}, {seeds} seeds, worst honest error / bound: {shares}", flush=True)


def faulty(source: Path, bundle: Path, altered: Path) -> None:
    config, weights = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    faults = {f"{name} x 1.01": ({}, {name: weights[name] * 1.01}) for name in SCALED}
    faults["norm epsilon 1e-6 for 1e-5"] = ({"rms_norm_eps": 1e-6}, {})
    altered.mkdir()
    for name, (settings, changed) in faults.items():
        (altered / "config.json").write_text(json.dumps(config | settings))
        save_file(weights | changed, altered / "model.safetensors", {"format": "pt"})
        try:
            validate_against(Bundle.open(bundle), str(altered), Options())
            print(f"{name}: MISSED")
        except ValidationError as error:
            shutil.rmtree(error.details["reproducer"])
            logic = [c for c in error.details["comparisons"] if c["check"] == "logic"]
            print(
                f"{name}: logic error / bound {max(c['error'] / c['bound'] for c in logic):.1f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seq-len", type=int, default=32)
    given = parser.parse_args()
    source = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
        for dtype in ("f32", "bf16", "f16"):
            honest(source, Path(folder, dtype), dtype, given.seeds, given.seq_len)
        faulty(source, Path(folder, "bf16"), Path(folder, "altered"))


if __name__ == "__main__":
    main()
