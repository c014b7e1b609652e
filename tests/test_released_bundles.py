"""Bundles that a release wrote. Never make these again: a later format gets folders of its own."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from hloflow.runtime import load
from hloflow.runtime.generate import session
from tests.checkpoints import tiny_model

BUNDLES = Path(__file__).with_name("bundles")


@pytest.mark.parametrize("name", ["v1-safetensors", "v1-zarr"])
def test_it_verifies_and_matches_the_reference_values_that_it_carries(name, hloflow):
    assert hloflow("verify", BUNDLES / name).code == 0
    for trust in ([], ["--no-executables"]):
        assert hloflow("validate", BUNDLES / name, "--json", *trust).json["status"] == "passed"


def test_export_in_zarr_gives_what_its_function_gives(example):
    x = np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16)
    theirs = runpy.run_path(example.with_suffix(".py"))["mlp"](x)
    np.testing.assert_allclose(load(BUNDLES / "v1-zarr")(arg0=x)["out0"], theirs, atol=1e-6)


def test_checkpoint_in_safetensors_gives_transformers_logits_and_decodes():
    ids, loaded = [5, 17, 40, 8], load(BUNDLES / "v1-safetensors")
    model = tiny_model(layers=2)
    stored = {name: loaded.weights[name].read().astype("float32") for name in model.state_dict()}
    model.load_state_dict({name: torch.from_numpy(array) for name, array in stored.items()})
    theirs = model(torch.tensor([ids])).logits.detach().numpy()
    ours = loaded(input_ids=[ids])["logits"].astype("float32")
    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)
    tokens = list(session.greedy(loaded, ids, 3))
    assert len(tokens) == 3 and tokens[0] == ours[0, -1].argmax()
