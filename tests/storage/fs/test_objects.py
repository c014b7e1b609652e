import itertools
import json
import threading

import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import IntegrityError, StorageError, TransientStorageError
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files, lease, objects
from tests.pipeline import convert_directly, tree

BIG = np.random.default_rng(0).bytes(11 << 20)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(objects, "PART_BYTES", 5 << 20)


def test_large_file_goes_up_in_parts_and_comes_back_by_range(s3, small_parts):
    with files.create(f"{s3.url}/big") as writer:
        for start in range(0, len(BIG), 1 << 20):
            writer.write(memoryview(BIG)[start : start + (1 << 20)])
    assert "-" in files.stat(f"{s3.url}/big").version  # The ETag of a multipart upload.
    before = s3.sent
    assert b"".join(files.read_chunks(f"{s3.url}/big", 7_000_000, 100)) == BIG[7_000_000:][:100]
    assert s3.sent - before < 10_000
    assert files.read_bytes(f"{s3.url}/big") == BIG


def test_parts_are_of_one_size(s3, small_parts):
    with files.create(f"{s3.url}/big") as writer:
        for start, stop in itertools.pairwise((0, 100, 6 << 20, 11 << 20)):
            writer.write(BIG[start:stop])
    parts = (s3.client.head_object(Bucket=s3.bucket, Key="big", PartNumber=n) for n in (1, 2, 3))
    assert [part["ContentLength"] for part in parts] == [5 << 20, 5 << 20, 1 << 20]
    assert files.read_bytes(f"{s3.url}/big") == BIG


def test_failed_write_leaves_no_object_and_no_upload(s3, small_parts):
    with pytest.raises(ZeroDivisionError), files.create(f"{s3.url}/d/big") as writer:
        writer.write(BIG)
        raise ZeroDivisionError
    assert not files.list_files(f"{s3.url}/d")
    assert not s3.client.list_multipart_uploads(Bucket=s3.bucket).get("Uploads")


def test_read_outlasts_an_outage(s3):
    files.write_bytes(f"{s3.url}/f", b"kept")
    s3.up = False
    threading.Timer(2, setattr, (s3, "up", True)).start()
    assert files.read_bytes(f"{s3.url}/f") == b"kept"


def test_lasting_outage_and_missing_bucket_are_clear_errors(s3, monkeypatch):
    with pytest.raises(StorageError, match="Check that the bucket exists"):
        files.write_bytes("s3://no-such-bucket/f", b"")
    monkeypatch.setenv("HLOFLOW_STORAGE_PATIENCE", "0")
    s3.up = False
    with pytest.raises(TransientStorageError, match="can't reach"):
        files.read_bytes(f"{s3.url}/f")


@pytest.mark.parametrize("store", ["safetensors", pytest.param("zarr", marks=pytest.mark.slow)])
def test_source_dest_and_cache_in_s3_give_the_local_bundle(store, s3, llama, tmp_path, monkeypatch):
    convert_directly(llama, tmp_path / "local", seq_len=16, store=store)
    monkeypatch.setenv("HLOFLOW_CACHE_DIR", f"{s3.url}/cache")
    s3.client.create_multipart_upload(
        Bucket=s3.bucket, Key="out/weights/model-00007-of-00009.safetensors"
    )
    s3.client.put_object(Bucket=s3.bucket, Key="out/.hloflow/owner", Body=b"a killed job")
    summary = convert_directly(s3.upload(llama, "in"), f"{s3.url}/out", seq_len=16, store=store)
    assert summary.validation.status == "passed"
    remote = s3.contents("out")
    assert remote.keys() == tree(tmp_path / "local").keys()
    assert tree(tmp_path / "local", "programs", "weights").items() <= remote.items()
    assert not s3.client.list_multipart_uploads(Bucket=s3.bucket).get("Uploads")
    assert len(s3.contents("cache/executables")) == 2 * 6  # As they ship, and in f32.

    ids = np.arange(16)[None]
    theirs, ours = (
        load(url)(input_ids=ids)["logits"] for url in (tmp_path / "local", summary.dest)
    )
    np.testing.assert_array_equal(ours, theirs)


def test_overwrite_in_s3_replaces_the_whole_bundle(s3, example):
    convert_directly(example, f"{s3.url}/out", store="zarr")
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key="out/weights/somebody-elses")
    early = Bundle.open(f"{s3.url}/out")
    convert_directly(example, f"{s3.url}/out", overwrite=True)
    assert s3.client.list_multipart_uploads(Bucket=s3.bucket).get("Uploads")
    with pytest.raises(IntegrityError, match="was replaced"):
        early.weights["const0"][0:1]
    weight = Bundle.open(f"{s3.url}/out").weights["const0"]
    np.testing.assert_array_equal(weight[2:4, 1], weight.read()[2:4, 1])
    remote = s3.contents("out")
    assert remote.keys() == {"manifest.json", *json.loads(remote["manifest.json"])["files"]}
    assert not any("zarr" in path for path in remote)


def test_lease_shuts_out_a_second_job_until_its_holder_goes_quiet(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    url = f"{s3.url}/lock"
    with lease.exclusive(url, "out") as confirm:
        with pytest.raises(StorageError, match="another job"), lease.exclusive(url, "out"):
            pass
        confirm()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    files.write_bytes(url, json.dumps({"token": "t", "machine": "elsewhere", "pid": 1}).encode())
    with lease.exclusive(url, "out") as confirm:
        confirm()
