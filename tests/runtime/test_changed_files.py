"""A call gives the answer of the bundle that was opened, or an error."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hloflow.runtime import load, xla
from hloflow.spec.errors import IntegrityError
from hloflow.storage.bundle import signed_blocks, weights

INPUT = {"arg0": np.ones((2, 16), "float32")}

TRUNCATING = """
import os, sys, numpy as np
from hloflow.runtime import load
model, ones = load(sys.argv[1]), np.ones((2, 16), "float32")
[before] = model(arg0=ones).values()
os.truncate(sys.argv[2], 0)
[after] = model(arg0=ones).values()
assert (before == after).all()
"""


@pytest.fixture
def bundle(signed_original, tmp_path):
    return Path(shutil.copytree(signed_original, tmp_path / "copy"))


def zero_a_weight(model):
    name, weight = max(model.manifest.weights.items(), key=lambda item: item[1].nbytes)
    with open(Path(model.bundle.root, weight.path), "r+b") as file:
        file.seek(weight.offset)
        file.write(bytes(weight.nbytes))
    return name


@pytest.mark.parametrize("signed", [False, True])
def test_model_that_has_run_ignores_a_change_in_place(signed, bundle, keys):
    model = load(bundle, key=keys["ours"].public if signed else None)
    before = {name: array.copy() for name, array in model(**INPUT).items()}
    zero_a_weight(model)
    np.testing.assert_equal(model(**INPUT), before)


def test_model_that_has_run_outlives_a_truncated_file(bundle):
    [shard] = bundle.glob("weights/*.safetensors")
    assert subprocess.run([sys.executable, "-c", TRUNCATING, bundle, shard]).returncode == 0


@pytest.mark.parametrize("block", [64, 1 << 18])
def test_with_a_key_a_matching_checksum_is_not_enough(block, bundle, keys, monkeypatch):
    monkeypatch.setattr(signed_blocks, "BLOCK_BYTES", block)
    np.testing.assert_equal(load(bundle, key=keys["ours"].public)(**INPUT), load(bundle)(**INPUT))
    model = load(bundle, key=keys["ours"].public)
    weight = model.weights[zero_a_weight(model)]
    monkeypatch.setattr(weights.StoredTensor, "_expect", lambda *_: None)
    for use in (lambda: model(**INPUT), lambda: weight[0], weight.checksum):
        with pytest.raises(IntegrityError, match="since its signature was checked"):
            use()


def test_with_a_key_no_machine_code_comes_from_the_cache(bundle, keys, monkeypatch):
    expected = load(bundle, executables=False)(**INPUT)
    monkeypatch.delattr(xla, "load_executable")
    model = load(bundle, executables=False, key=keys["ours"].public)
    np.testing.assert_equal(model(**INPUT), expected)


@pytest.mark.parametrize("executables", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_server_that_has_run_once_needs_no_file(executables, long_bundle, tmp_path):
    model = load(copy := shutil.copytree(long_bundle, tmp_path / "b"), executables=executables)
    model(input_ids=[[3, 4, 5]])
    shutil.rmtree(copy)
    intact = load(long_bundle, executables=executables)
    for prompt in ("ab" * 600, [{"role": "user", "content": "Hello"}]):
        assert list(model.generate(prompt, 3)) == list(intact.generate(prompt, 3))
