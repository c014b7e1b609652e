import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.audit.distance import _Sums
from hloflow.tasks.steps.validate.cases import sample_inputs
from tests.pipeline import convert_directly
from tests.tasks.sources.read.huggingface.running import plain_model

CHANGED = "model.layers.1.mlp.down_proj.weight"


def apart(a, b):
    return float((a.double() - b.double()).norm() / max(a.double().norm(), b.double().norm()))


def test_distance_starts_at_the_layer_that_changed(llama, llama_bundle, tmp_path, hloflow):
    other = shutil.copytree(llama, tmp_path / "m")
    weights = load_file(llama / "model.safetensors")
    save_file(
        weights | {CHANGED: weights[CHANGED] * 8}, other / "model.safetensors", {"format": "pt"}
    )
    convert_directly(other, tmp_path / "b", seq_len=16, store="zarr", no_validate=True)
    found = hloflow("diff", llama_bundle, tmp_path / "b", "--json").json
    [change] = found["weights"]
    assert (change["name"], change["distance"]) == (CHANGED, pytest.approx(7 / 8))
    assert change["max_abs"] == 7 * float(weights[CHANGED].abs().max())

    layers = {each["name"]: each for each in found["layers"]}
    assert (layers["model.layers.0"]["weights"], layers["model.layers.0"]["outputs"]) == (0, 0)
    own = [name for name in weights if name.startswith("model.layers.1.")]
    sides = (weights, load_file(other / "model.safetensors"))
    flat = (torch.cat([side[name].flatten() for name in own]) for side in sides)
    assert layers["model.layers.1"]["weights"] == pytest.approx(apart(*flat))
    assert layers["model.layers.1"]["outputs"] > 0

    specs = Bundle.open(llama_bundle).manifest.functions["forward"].inputs
    ids = torch.tensor(sample_inputs(specs, Options(), -1)["input_ids"])
    theirs = apart(*(plain_model(each)(ids).logits.detach() for each in (llama, other)))
    assert found["outputs"]["logits"]["distance"] == pytest.approx(theirs, rel=0.05)
    assert (
        "layers" not in hloflow("diff", llama_bundle, tmp_path / "b", "--checksums", "--json").json
    )


def test_bundles_of_different_models_are_still_compared(llama_bundle, mlp_bundle, hloflow):
    done = hloflow("diff", llama_bundle, mlp_bundle)
    assert done.code == 0 and "take different inputs" in done.out


def test_masks_do_not_count_and_a_lone_nan_is_no_number():
    a, b = np.array([-np.inf, np.nan, 3, 0]), np.array([-np.inf, np.nan, 3, 4])
    assert _Sums().add(a, b).gap.distance == 0.8
    assert _Sums().add(a, np.zeros(4)).gap.distance is None
