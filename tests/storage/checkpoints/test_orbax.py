"""Orbax's layout, written with tensorstore as Orbax writes it, from wherever it is stored."""

import urllib.error
import urllib.request

import numpy as np
import pytest
import tensorstore

from hloflow.spec.errors import InputError, TransientStorageError
from hloflow.spec.stacking import Stacking
from hloflow.storage.checkpoints import orbax, stock_readers
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.tensors.restacked import by_layers, restacked
from tests.storage.checkpoints.orbax_files import HALF_ZEROS, saved


@pytest.mark.parametrize("database", [False, True])
def test_absent_chunk_is_zeros_only_where_orbax_left_zeros_out(database, tmp_path):
    older = open_checkpoint(str(saved(tmp_path / "older", database=database)))["a b.w"]
    np.testing.assert_array_equal(older.read(), HALF_ZEROS)
    np.testing.assert_array_equal(stock_readers.read(older, "a b.w"), HALF_ZEROS)
    newer = saved(tmp_path / "newer", database=database, store_array_data_equal_to_fill_value=True)
    with pytest.raises(InputError, match="incomplete or damaged"):
        open_checkpoint(str(newer))["a b.w"].read()


@pytest.mark.parametrize("database", [False, True])
def test_remote_checkpoint_is_read_by_the_storage_settings(database, s3, tmp_path, monkeypatch):
    url = s3.upload(saved(tmp_path, database=database), "run 1")
    tensor, before = open_checkpoint(url)["a b.w"], s3.sent
    np.testing.assert_array_equal(tensor.rows(3, 7).read(), HALF_ZEROS[3:7])
    assert s3.sent > before
    if database:
        monkeypatch.setenv("HLOFLOW_STORAGE_PATIENCE", "0")
        s3.up = False
        with pytest.raises(TransientStorageError, match="can't reach"):
            tensor.read()


def test_relay_gives_nothing_without_its_secret(tmp_path):
    from hloflow.storage.fs.relay import relayed

    (tmp_path / "f").write_text("weights")
    with relayed(str(tmp_path)) as address:
        assert urllib.request.urlopen(f"{address}/f").read() == b"weights"
        for wrong in (f"{address[:-32]}f", f"{address[:-32]}{'0' * 32}/f"):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                urllib.request.urlopen(wrong)


@pytest.mark.parametrize(
    ("driver", "width"),
    [("zarr3", 500), *(pytest.param(d, 200, marks=pytest.mark.slow) for d in ("zarr", "zarr3"))],
)
def test_layers_along_axis_1_take_one_pass_over_the_chunks(
    driver, width, s3, tmp_path, monkeypatch
):
    whole = np.random.default_rng(0).standard_normal((96, 8, 500), np.float32)
    layout = tensorstore.ChunkLayout(chunk_shape=(48, 8, width))
    kvstore = {"driver": "ocdbt", "base": f"file://{tmp_path}/", "path": "w/"}
    spec = {"driver": driver, "kvstore": kvstore}
    how = {"dtype": "float32", "shape": whole.shape, "chunk_layout": layout}
    tensorstore.open(spec, create=True, **how).result().write(whole).result()
    (tmp_path / "_METADATA").write_text("{}")
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    for name in ("BAND_BYTES", "_BLOCK_BYTES", "_LARGE_CHUNK_BYTES"):
        monkeypatch.setattr(orbax, name, 100_000)
    ours = open_checkpoint(s3.upload(tmp_path, "run"))["w"]
    stacking = Stacking(shape=whole.shape, grid=whole.shape, axes=(1,))
    for tensor in (ours, stock_readers.StockTensor(ours.dtype, ours.shape, ours, "w")):
        before, layers = s3.sent, by_layers(restacked(tensor, stacking))
        for n in reversed(range(8)):
            np.testing.assert_array_equal(layers.read_row(n)[0], whole[:, n])
        assert s3.sent - before < 1.1 * stored
        np.testing.assert_array_equal(tensor.read(), whole)
        assert max(values.nbytes for _, values in tensor.boxes(whole.shape)) <= 100_000
    np.testing.assert_array_equal(ours.rows(40, 60).read(), whole[40:60])
