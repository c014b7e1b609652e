"""Other people's programs, converted whole."""

from pathlib import Path

import numpy as np
import pytest

from hloflow.runtime import load
from tests.pipeline import convert_directly

CORPUS = Path(__file__).parents[6] / "shared" / "corpus"
PROGRAMS = sorted(CORPUS.glob("*.mlir"))

pytestmark = pytest.mark.skipif(not PROGRAMS, reason="../shared/corpus isn't there")


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if index % 16 else [])
        for index, path in enumerate(PROGRAMS)
    ],
)
def test_corpus_program_gives_its_stated_results_lifted_and_cut(program, tmp_path):
    stated = program.with_suffix(".npz")
    convert_directly(program, tmp_path / "out", min_lift_bytes=0, stages=3, expected=stated)
    outputs = load(tmp_path / "out")()
    with np.load(stated) as expected:
        assert outputs.keys() == set(expected.files)
        for name, ours in outputs.items():
            if ours.dtype.kind in "biu":
                np.testing.assert_array_equal(ours, expected[name], strict=True)
            else:
                half = ours.dtype.name in ("float16", "bfloat16")
                tolerance = 2e-2 if half else 1e-4
                ours = ours.astype("float32") if half else ours
                np.testing.assert_allclose(ours, expected[name], rtol=tolerance, atol=tolerance)
