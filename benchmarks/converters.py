"""Two converters that check nothing against their source, each in an environment of its own."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import Measured, discard, measure, warm
from hloflow.tasks.base.process.memory import total_bytes

_TORCH = "torch==2.13.0"
PACKAGES = {
    "optimum": (_TORCH, "optimum-intel[openvino]"),
    "genai": (_TORCH, "onnxruntime-genai", "onnx", "onnx-ir", "transformers", "tqdm"),
}
_OFFLINE = ("unshare", "--map-root-user", "--net", "env", "HF_HUB_OFFLINE=1")
"""Both send telemetry if they can."""


def install(name: str, folder: Path) -> Path:
    """Its Python, in an environment that is made if it isn't there."""
    if not (python := folder / name / "bin" / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES[name]], check=True)
        # A text model doesn't need it, and it doesn't import beside a CPU build of PyTorch.
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"])
    return python


def convert_with(name: str, python: Path, source: Path) -> Measured:
    """In 16 bits and with a KV cache, as hloflow's default job is. optimum would quantise."""
    warm(source)
    dest = source.with_name("made")
    words = {
        "optimum": (
            *("optimum.commands.optimum_cli", "export", "openvino", "--model", source, dest),
            *("--task", "text-generation-with-past", "--weight-format", "fp16"),
        ),
        "genai": (
            *("onnxruntime_genai.models.builder", "--input", source, "--output", dest),
            *("--precision", "bf16", "--execution_provider", "cuda", "--cache_dir", dest / "cache"),
        ),
    }[name]
    run = measure(*_OFFLINE, python, "-m", *words, cap_bytes=0.9 * total_bytes(), may_fail=True)
    if dest.exists():
        discard(dest)
    return run
