"""npz and Orbax checkpoints give C-ordered, little-endian bytes, however they were saved."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints import npz
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.fs import files

VALUES = np.random.default_rng(0).standard_normal((7, 5, 3), np.float32)
ARRAYS = {
    "plain": VALUES,
    "fortran": np.asfortranarray(VALUES),
    "big": VALUES.astype(">f8"),
    "both": np.asfortranarray((VALUES + 1j * VALUES[::-1]).astype(">c8")),
    "half": VALUES.astype(ml_dtypes.bfloat16),
    "a/mask": VALUES > 0,
    "scalar": np.array(3),
    "empty": np.zeros((0, 2), np.float32),
}


def assert_holds(url: Path, arrays: dict[str, np.ndarray]) -> None:
    tensors = open_checkpoint(str(url))
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        read = tensors[name].read()
        assert (read.dtype.name, read.shape) == (array.dtype.name, array.shape)
        assert (read == array).all(), name
        if array.shape == VALUES.shape:
            assert (tensors[name].rows(2, 6).rows(1, 3).read() == array[3:5]).all(), name


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_read_in_small_parts_whatever_its_layout(
    save: Callable[..., None], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    save(tmp_path / "w.npz", **ARRAYS)
    monkeypatch.setattr(files, "CHUNK_BYTES", 64)
    monkeypatch.setattr(npz, "TRANSPOSE_BYTES", 200)
    assert_holds(tmp_path / "w.npz", ARRAYS)


def test_npz_with_a_pickle_or_damage_is_refused(tmp_path: Path) -> None:
    path = tmp_path / "w.npz"
    np.savez(path, params=np.array({"a": 1}))
    with pytest.raises(InputError, match="No pickle is loaded"):
        open_checkpoint(str(path))
    np.savez(path, w=np.zeros(10_000))
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    with pytest.raises(InputError, match="truncated or damaged"):
        open_checkpoint(str(path))
    path.write_bytes(whole[:50_000] + b"x" + whole[50_001:])
    with pytest.raises(InputError, match="CRC"):
        open_checkpoint(str(path))["w"].read()


def test_folder_with_no_checkpoint_is_refused(tmp_path: Path) -> None:
    with pytest.raises(InputError, match="holds no checkpoint"):
        open_checkpoint(str(tmp_path))
    with pytest.raises(InputError, match="doesn't exist"):
        open_checkpoint(str(tmp_path / "absent"))


@pytest.mark.slow
@pytest.mark.parametrize(("database", "zarr3"), [(True, False), (True, True), (False, False)])
def test_orbax_is_read_in_each_of_its_layouts(database: bool, zarr3: bool, tmp_path: Path) -> None:
    import orbax.checkpoint as orbax

    tree = {"a": {"w": VALUES, "half": ARRAYS["half"]}, "list": [np.array(3)]}
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=database, use_zarr3=zarr3)
    orbax.Checkpointer(handler).save(tmp_path / "100" / "default", tree)
    assert_holds(tmp_path, {"a.w": VALUES, "a.half": ARRAYS["half"], "list.0": np.array(3)})
    orbax.Checkpointer(handler).save(tmp_path / "200" / "default", tree)
    with pytest.raises(InputError, match="several Orbax checkpoints"):
        open_checkpoint(str(tmp_path))
    if not database:
        (tmp_path / "100" / "default" / "a.w" / "0.0.0").unlink()
        with pytest.raises(InputError, match="incomplete or damaged"):
            open_checkpoint(str(tmp_path / "100"))["a.w"].read()
