"""Arrays that pass between validation's tasks."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from hloflow.spec.errors import StorageError
from hloflow.tasks.steps.validate.array_file import ArrayFile

LARGE = 5 << 20


@pytest.mark.parametrize("size", [0, 3, 1 << 17, LARGE])
def test_arrays_come_back_as_they_were_and_may_be_changed(tmp_path, size):
    odd = {"mask": np.array([True, False, True]), "half": np.ones((2, 3), ml_dtypes.bfloat16)}
    groups = {"odd": odd, "none": {}, "rest": {"x": np.arange(size, dtype="f4"), "n": np.array(7)}}
    file = ArrayFile.of(groups, str(tmp_path / "a"))
    file.open()["odd"]["mask"][:] = False
    found = ArrayFile.model_validate_json(file.model_dump_json()).open()
    assert {g: list(own) for g, own in found.items()} == {g: list(own) for g, own in groups.items()}
    for group, own in groups.items():
        for name, array in own.items():
            np.testing.assert_array_equal(found[group][name], array, strict=True)
            assert found[group][name].flags.aligned


def test_large_file_takes_no_memory_and_is_still_checked(tmp_path):
    file = ArrayFile.of({"truth": {"logits": np.ones(LARGE, "f4")}}, str(tmp_path / "a"))
    tracemalloc.start()
    try:
        assert file.open()["truth"]["logits"].sum() == LARGE
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    with open(file.url, "r+b") as changed:
        changed.seek(-1, 2)
        changed.write(b"\0")
    with pytest.raises(StorageError, match="changed after it was written"):
        file.open()
