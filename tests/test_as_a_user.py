"""The real model, and the package as it is installed elsewhere."""

import json
import os
import shutil
import site
import subprocess
import sys

import numpy as np
import pytest

from hloflow.runtime import load
from tests.paths import ROOT
from tests.pipeline import convert_directly

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_real_model_gives_transformers_logits_and_stock_tools_its_bytes(tmp_path, hloflow):
    import safetensors.numpy
    import tensorstore
    import torch
    import transformers
    import zarr
    from huggingface_hub import hf_hub_download

    text = "The capital of France is Paris, and the capital of Italy is"
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="np").input_ids
    summary = convert_directly(MODEL, tmp_path / "s", seq_len=ids.shape[1])
    assert (summary.stages, summary.programs) == (32, 6)
    convert_directly(tmp_path / "s", tmp_path / "z", store="zarr")

    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        return model(torch.tensor(ids)).logits.detach().float().numpy()

    truth, noisy = theirs(torch.float32), theirs(torch.bfloat16)
    np.savez(tmp_path / "in.npz", input_ids=ids)
    for bundle in "sz":
        hloflow(
            "run", tmp_path / bundle, "--inputs", tmp_path / "in.npz", "--out", tmp_path / "o.npz"
        )
        ours = np.load(tmp_path / "o.npz")["logits"]
        assert np.linalg.norm(ours - truth) < 2 * np.linalg.norm(noisy - truth)
        assert ours[0, -1].argmax() == truth[0, -1].argmax()

    shard = safetensors.numpy.load_file(next(tmp_path.glob("s/weights/*.safetensors")))
    store = tmp_path / "z" / "weights" / "weights.zarr"
    group = zarr.open_group(store, mode="r")
    for name, array in safetensors.numpy.load_file(
        hf_hub_download(MODEL, "model.safetensors")
    ).items():
        spec = {"driver": "zarr3", "kvstore": f"file://{store}/{name}"}
        for stock in (shard[name], group[name][:], tensorstore.open(spec).result().read().result()):
            assert (stock.dtype, stock.tobytes()) == (array.dtype, array.tobytes())


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_converts_the_example(origin, example, tmp_path):
    """Its dependencies are borrowed from this environment; hloflow itself isn't."""
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    package = f"git+file://{tmp_path}/clone"
    if origin == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "clone"], check=True
        )
        package = next(tmp_path.glob("*.whl"))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", "--no-deps", package], check=True)
    shutil.rmtree(tmp_path / "clone")
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(
        site.getsitepackages()[0]
    )

    words = [
        tmp_path / "env/bin/hloflow",
        "convert",
        shutil.copy(example, tmp_path),
        "out",
        "--json",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    printed = subprocess.check_output(words, cwd=tmp_path, env=environment)
    assert json.loads(printed)["validation"]["status"] == "passed"
    assert load(tmp_path / "out")(arg0=np.zeros((2, 16)))["out0"].shape == (2, 16)
