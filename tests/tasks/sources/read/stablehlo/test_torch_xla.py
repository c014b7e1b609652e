"""The folder was written by torch_xla itself: see `make.py` beside it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from hloflow.tasks.operations.batch.readiness import unfinished
from tests.pipeline import convert_directly

SCORER = Path(__file__).parents[4] / "fixtures" / "torch_xla" / "scorer"


def assert_scores(bundle):
    loaded, told = load(bundle), np.load(SCORER.with_suffix(".npz"))
    made = loaded(arg0=told["ids"], arg2=told["gain"])
    assert {"table.weight", "first.bias", "shift", "constants/0"} <= set(loaded.weights)
    for name in ("scores", "best"):
        np.testing.assert_allclose(made[name], told[name], atol=1e-6)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SCORER, tmp_path / "scorer")


def test_bundle_has_its_names_and_gives_what_the_module_gave(folder, tmp_path):
    with (folder / "data/first.weight").open("wb") as file:  # As a transposed parameter is saved.
        np.save(file, np.asfortranarray(np.load(SCORER / "data/first.weight")))
    summary = convert_directly(folder, tmp_path / "b")
    assert summary.validation.status == "passed" and "spare" in summary.notes[0]
    assert unfinished(str(folder)) is None
    assert_scores(tmp_path / "b")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_its_weights_may_come_from_a_wrapped_distributed_checkpoint(folder, tmp_path):
    state = {f"_orig_mod.{p.name}": torch.tensor(np.load(p)) for p in (folder / "data").iterdir()}
    dcp.save({"model": state}, checkpoint_id=tmp_path / "step", no_dist=True)
    shutil.rmtree(folder / "data")
    convert_directly(folder, tmp_path / "b", checkpoint=tmp_path / "step", leave_out="*spare")
    told = np.load(SCORER.with_suffix(".npz"))
    made = load(tmp_path / "b")(arg0=told["ids"], arg2=told["gain"])
    np.testing.assert_allclose(made["scores"], told["scores"], atol=1e-6)


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("data/shift", None, "data/shift is missing"),
        ("constants/0", b"\x93NUMPY", "truncated, damaged"),
        ("functions/forward.meta", b"{}", "isn't as torch_xla writes it"),
        ("functions/forward.bytecode", None, "doesn't exist"),
    ],
)
def test_a_file_that_is_missing_or_damaged_is_named(folder, path, content, message, tmp_path):
    (folder / path).write_bytes(content) if content else (folder / path).unlink()
    with pytest.raises(InputError, match=message):
        convert_directly(folder, tmp_path / "b")
