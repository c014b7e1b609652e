import math
from dataclasses import replace
from unittest import mock

import numpy as np
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from hloflow.spec.manifest import JobRecord, Manifest, Validation
from hloflow.storage.bundle import zarr_store
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.tensors.lazy import InlineTensor

AXES = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=3)


@settings(max_examples=30)
@given(AXES, st.sampled_from([24, 100, 10_000]))
def test_chunks_lie_within_one_part_and_every_reader_agrees(tmp_path_factory, axes, chunk_bytes):
    root, store = tmp_path_factory.mktemp("split"), zarr_store.ZarrStore()
    shape, split = [size * parts for size, parts in axes], tuple(parts for _, parts in axes)
    array = np.arange(math.prod(shape), dtype="int16").reshape(shape)
    (shard,) = store.lay_out([{"w": InlineTensor.of(array)}])
    with mock.patch.object(zarr_store, "CHUNK_BYTES", chunk_bytes):
        written = store.write(str(root), replace(shard, splits={"w": split}), lambda _: None)
    stock = zarr.open_array(root / written.weights["w"].path, mode="r")
    assert all(size % chunk == 0 for (size, _), chunk in zip(axes, stock.chunks, strict=True))
    np.testing.assert_array_equal(stock[...], array)

    manifest = Manifest(
        job=JobRecord(source_kind="test", frontend="stablehlo", options={}, versions={}, recipe=""),
        functions={},
        programs={},
        store="zarr",
        weights=written.weights,
        targets=(),
        executables=(),
        validation=Validation(status="skipped", targets={}),
        files=written.files,
    )
    ours = Bundle(str(root), manifest).weights["w"]
    assert b"".join(bytes(chunk) for chunk in ours.chunks()) == array.tobytes()
