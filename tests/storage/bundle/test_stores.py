import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import tensorstore
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from hloflow.spec import dtypes
from hloflow.spec.errors import IntegrityError
from hloflow.spec.manifest import JobRecord, Manifest, Validation
from hloflow.storage.bundle import zarr_store
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from hloflow.storage.bundle.weights import STORES
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import InlineTensor

EACH_STORE = pytest.mark.parametrize("store", ["safetensors", "zarr"])


def stored(root, store, arrays):
    """A bundle that has only weights."""
    tensors = {n: InlineTensor.of(a) if isinstance(a, np.ndarray) else a for n, a in arrays.items()}
    writer = STORES[store]
    written = writer.write(str(root), writer.lay_out([tensors])[0], lambda _: None)
    manifest = Manifest(
        job=JobRecord(source_kind="test", frontend="stablehlo", options={}, versions={}, recipe=""),
        functions={},
        programs={},
        store=store,
        weights=written.weights,
        targets=(),
        executables=(),
        validation=Validation(status="skipped", targets={}),
        files=written.files | write_recorded(str(root), writer.index(written.weights)),
    )
    return Bundle(str(root), manifest)


def with_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec).result().read().result()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(zarr_store, "CHUNK_BYTES", 96)
    monkeypatch.setattr(files, "CHUNK_BYTES", 64)


@EACH_STORE
def test_every_element_type_comes_back_bit_for_bit(store, tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        d.name: rng.integers(0, 2 ** min(d.bits, 8), (3, 5 * d.itemsize), np.uint8).view(d.numpy)
        for d in dtypes.ALL
    }
    weights = stored(tmp_path, store, arrays).weights
    for name, array in arrays.items():
        back = weights[name].read()
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, (3, 5), array.tobytes())
    if store == "safetensors":
        with safetensors.safe_open(next(tmp_path.rglob("*.safetensors")), "numpy") as stock:
            assert set(stock.keys()) == set(arrays)


@EACH_STORE
def test_fortran_big_endian_empty_and_scalar_arrays_come_out_right(store, tmp_path, small_chunks):
    grid = np.arange(7 * 11 * 3, dtype="float32").reshape(7, 11, 3)
    arrays = {
        "fortran": np.asfortranarray(grid),
        "big": grid.astype(">f8"),
        "both": np.asfortranarray(grid.astype(">i4")),
        "empty": np.zeros((4, 0, 2), "float32"),
        "scalar": np.array(2.5, "float32"),
    }
    np.savez(tmp_path / "in.npz", **arrays)
    bundle = stored(tmp_path, store, open_checkpoint(str(tmp_path / "in.npz")))
    for name, array in arrays.items():
        path = tmp_path / bundle.manifest.weights[name].path
        if store == "zarr":
            theirs = with_tensorstore(path)
        else:
            with safetensors.safe_open(path, "numpy") as stock:
                theirs = stock.get_tensor(name)
        for back in (theirs, bundle.weights[name].read()):
            assert back.shape == array.shape
            np.testing.assert_array_equal(back, array)
        assert bundle.weights[name].checksum() == bundle.manifest.weights[name].checksum


def test_stock_zarr_reads_bf16_without_importing_anything_of_ours(tmp_path, small_chunks):
    array = np.arange(200).reshape(25, 8).astype(dtypes.named("bfloat16").numpy)
    stored(tmp_path, "zarr", {"model.w": array, "a/b": array.astype(dtypes.named("int4").numpy)})
    script = (
        "import sys, json, zarr; g = zarr.open_group(sys.argv[1], mode='r'); w = g['model.w'][:];"
        "print(json.dumps([w.dtype.name, w.tobytes().hex(), g['a/b'][0].astype(int).tolist()]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / zarr_store.ROOT])
    assert json.loads(printed) == ["bfloat16", array.tobytes().hex(), list(range(8))]


@pytest.mark.parametrize("harm", ["delete", "flip", "shorten"])
def test_harmed_zarr_chunk_is_an_error_and_never_zeros(harm, tmp_path, small_chunks):
    bundle = stored(tmp_path, "zarr", {"w": np.zeros((12, 8), "float32")})
    chunk = tmp_path / zarr_store.ROOT / "w" / "c.1.0"
    data = chunk.read_bytes()
    chunk.unlink()
    if harm != "delete":
        chunk.write_bytes(b"\1" + data[1:] if harm == "flip" else data[:-4])
    for read in (lambda w: w.read(), lambda w: w[4], lambda w: w.checksum()):
        with pytest.raises(IntegrityError, match=r"c\.1\.0"):
            read(bundle.weights["w"])
    assert bundle.weights["w"][:3].shape == (3, 8)  # The other chunks aren't touched.


@EACH_STORE
def test_names_cannot_leave_the_store_or_collide(store, tmp_path):
    names = [
        "../../up",
        "/abs",
        "a",
        "a/b",
        "zarr.json",
        "x/zarr.json",
        "",
        "é" * 300,
        "__metadata__",
    ]
    arrays = {name: np.full(2, index, "int32") for index, name in enumerate(names)}
    bundle = stored(tmp_path / "deep" / "b", store, arrays)
    assert [bundle.weights[name][0] for name in names] == list(range(len(names)))
    inside = tmp_path / "deep" / "b" / "weights"
    assert all(inside in path.parents for path in tmp_path.rglob("*") if path.is_file())


@EACH_STORE
@settings(max_examples=40)
@given(data=st.data())
def test_any_slice_equals_numpys(store, tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 9), max_size=3))
    array = np.arange(np.prod(shape, dtype=int), dtype="int32").reshape(shape)
    key = tuple(
        data.draw(st.slices(size) | st.integers(-size, size - 1))
        for size in shape[: data.draw(st.integers(0, len(shape)))]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zarr_store, "CHUNK_BYTES", data.draw(st.sampled_from([4, 28, 100, 4096])))
        weight = stored(tmp_path_factory.mktemp("s"), store, {"w": array}).weights["w"]
    np.testing.assert_array_equal(weight[key], array[key], strict=True)


def test_zarr_releases_all_but_its_latest_chunks_and_they_stay_whole(tmp_path, monkeypatch):
    released, release = [], files.release
    monkeypatch.setattr(zarr_store, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(zarr_store, "_KEPT_BYTES", 3 * 4096)
    monkeypatch.setattr(files, "release", lambda url: released.append(url) or release(url))
    array = np.arange(8192, dtype="float32")
    bundle = stored(tmp_path, "zarr", {"w": array})
    assert released == [f"{tmp_path}/{zarr_store.ROOT}/w/c.{index}" for index in range(6)]
    read = zarr_store.ZarrStore().read(bundle, bundle.manifest.weights["w"], [range(8192)])
    np.testing.assert_array_equal(read, array)


ROWS = np.arange(5 * 200_000, dtype="int32").reshape(5, -1)  # Rows and MiB blocks don't line up.


def flip_in_last_row(bundle):
    weight = bundle.manifest.weights["w"]
    with open(f"{bundle.root}/{weight.path}", "r+b") as file:
        file.seek(weight.offset + weight.nbytes - 2)
        file.write(b"\xff")


def test_part_of_a_tensor_is_checked_by_reading_it_once(tmp_path):
    bundle = stored(tmp_path, "safetensors", {"w": ROWS})
    np.testing.assert_array_equal(bundle.weights["w"][1], ROWS[1])
    flip_in_last_row(bundle)
    for handle, key in ((Bundle(bundle.root, bundle.manifest), 0), (bundle, 4), (bundle, (..., 0))):
        with pytest.raises(IntegrityError, match="w has changed"):
            handle.weights["w"][key]
    np.testing.assert_array_equal(bundle.weights["w"][1:3], ROWS[1:3])  # It isn't read again.


def test_part_of_a_large_tensor_is_checked_by_its_blocks_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("hloflow.storage.bundle.safetensors_store.WORTH_RECORDING_BYTES", 1 << 20)
    bundle = stored(tmp_path, "safetensors", {"w": ROWS})
    data = ROWS.tobytes()
    each = (xxhash.xxh3_64_hexdigest(data[at:][: 1 << 20]) for at in range(0, len(data), 1 << 20))
    assert bundle.manifest.weights["w"].blocks == "".join(each)
    np.testing.assert_array_equal(bundle.weights["w"][4], ROWS[4])
    flip_in_last_row(bundle)
    fresh = Bundle(bundle.root, bundle.manifest).weights["w"]
    np.testing.assert_array_equal(fresh[1:3], ROWS[1:3])
    with pytest.raises(IntegrityError, match="w has changed"):
        fresh[4]
