"""An output goes back in as the input that it updates, however either is spelt."""

import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from tests import stacked
from tests.pipeline import convert_directly

STATE = {"state.total": np.float32(0), "state.x": stacked.weights()["embed"][:2]}


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    source, checkpoint = stacked.write_stateful(folder := tmp_path_factory.mktemp("stateful"))
    np.savez(folder / "in", **{"state['x']": STATE["state.x"], "total": 0.0, "noise": np.ones(5)})
    convert_directly(source, folder / "bundle", checkpoint=checkpoint, inputs=folder / "in.npz")
    return load(folder / "bundle")


def test_outputs_are_fed_back_as_they_are(step):
    assert [spec.name for spec in step.manifest.main.inputs] == list(STATE)
    first = step.run(STATE)
    second = step(**first, noise=np.ones(5))
    assert second["total"] == pytest.approx(first["x"].sum() + second["x"].sum())


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"nose": np.ones(4)}, "there is no input nose"),
        ({"noise": np.ones(5), "more": np.ones(5)}, "there is no input more"),
        ({"state['x']": STATE["state.x"]}, r"state\.x is given twice"),
    ],
)
def test_only_an_argument_that_jax_dropped_is_ignored(step, more, cause):
    with pytest.raises(InputError, match=cause):
        step.run(STATE | more)
