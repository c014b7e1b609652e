"""We delete only what we can show that we wrote."""

import gzip
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from hloflow.spec.errors import InputError, StorageError
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from tests.pipeline import convert_directly, tree
from tests.tasks.steps.dest.unfinished import half_done

FOREIGN = ["weights/best.ckpt", "reports/eval.json", "assets/logo.png", "programs/old/notes.txt"]


@pytest.fixture(scope="module")
def original(example, tmp_path_factory):
    dest = tmp_path_factory.mktemp("original") / "b"
    convert_directly(example, dest)
    return dest


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "b")


def put(folder, contents):
    for name, data in contents.items():
        files.write_bytes(str(folder / name), data)


@pytest.mark.parametrize(
    "manifest",
    [b'{"format_version": 2, "executables": ["train.sh"], "programs": []}', b"", bytes(100)],
)
def test_another_tools_folder_is_no_damaged_bundle(manifest, example, tmp_path, hloflow):
    theirs = {
        "manifest.json": manifest,
        "weights/best.ckpt": b"a month of training",
        "weights/model-00001-of-00001.safetensors": b"named as ours are",
    }
    put(tmp_path / "d", theirs)
    for overwrite in (False, True):
        with pytest.raises(InputError, match="isn't a bundle") as refusal:
            convert_directly(example, tmp_path / "d", overwrite=overwrite)
        assert "--overwrite" not in str(refusal.value)
    assert hloflow("verify", tmp_path / "d").code == 2
    assert tree(tmp_path / "d") == theirs


@pytest.mark.parametrize(
    "harm",
    [lambda m: b"", lambda m: m[:40], lambda m: m[:600], lambda m: bytes(len(m))],
    ids=["emptied", "cut in its seal", "cut later", "zeroed"],
)
def test_our_own_broken_manifest_is_damage_that_overwrite_mends(harm, bundle, example, hloflow):
    (bundle / "manifest.json").write_bytes(harm((bundle / "manifest.json").read_bytes()))
    outcome = hloflow("verify", bundle, "--json")
    assert (outcome.code, outcome.json["damaged"]) == (3, ["manifest.json"])
    convert_directly(example, bundle, overwrite=True, store="zarr", no_validate=True)
    assert tree(bundle).keys() == {"manifest.json", *Bundle.open(bundle).manifest.files}


@pytest.mark.parametrize("state", ["intact", "damaged", "unfinished"])
@pytest.mark.parametrize("name", FOREIGN)
def test_foreign_file_among_ours_is_named_and_never_deleted(name, state, bundle, example):
    if state == "unfinished":
        shutil.rmtree(bundle)
        half_done(example, bundle, 1)
    elif state == "damaged":
        os.truncate(bundle / "manifest.json", 600)
    put(bundle, {name: b"theirs"})
    before = tree(bundle)
    with pytest.raises(InputError, match=f"didn't write: {name}"):
        convert_directly(example, bundle, overwrite=True, store="zarr")
    assert tree(bundle) == before


def test_linked_folder_is_not_emptied(bundle, original, example, tmp_path):
    (bundle / "weights").rename(tmp_path / "shared")
    (bundle / "weights").symlink_to(tmp_path / "shared")
    with pytest.raises(InputError, match="didn't write: weights"):
        convert_directly(example, bundle, overwrite=True, store="zarr")
    assert tree(tmp_path / "shared") == tree(original / "weights")


def test_a_killed_jobs_marker_does_not_make_the_users_folder_ours(example, tmp_path):
    theirs = {"weights/model-00001-of-00002.safetensors": b"theirs", ".hloflow/reach-1": b""}
    put(tmp_path / "d", theirs)
    with pytest.raises(InputError, match="isn't a bundle"):
        convert_directly(example, tmp_path / "d")
    assert tree(tmp_path / "d") == theirs


def test_verify_names_foreign_files(bundle, hloflow):
    put(bundle, dict.fromkeys(FOREIGN, b"theirs"))
    outcome = hloflow("verify", bundle, "--json")
    assert (outcome.code, outcome.json["damaged"]) == (3, sorted(FOREIGN))


def test_litter_is_neither_objected_to_nor_deleted(example, tmp_path, hloflow):
    put(tmp_path / "b", {".DS_Store": b"1"})
    convert_directly(example, tmp_path / "b", no_validate=True)
    litter = {".DS_Store": b"1", "weights/.DS_Store": b"2", "weights/._model.safetensors": b"3"}
    put(tmp_path / "b", litter)
    assert hloflow("verify", tmp_path / "b").code == 0
    convert_directly(example, tmp_path / "b", overwrite=True, store="zarr", no_validate=True)
    assert litter.items() <= tree(tmp_path / "b").items()


def test_every_file_of_a_bundle_is_known_without_its_manifest(llama_bundle):
    """Or a killed job's own files would be foreign to its rerun."""
    from hloflow.storage.bundle import folder as bundle_folder

    assert bundle_folder.owned(str(llama_bundle), None).foreign() == []


def test_prune_leaves_others_files_in_the_caches_folders(example, tmp_path, empty_cache, hloflow):
    hashed = hashlib.sha256(b"theirs").hexdigest()
    names = ["exports/q3.csv", "exports/a/model.onnx", "unpacked/data.bin", f"executables/{hashed}"]
    theirs = dict.fromkeys(names, hashed.encode() + b" is not the digest of this")
    put(empty_cache, theirs)
    packed = tmp_path / "m.mlir.gz"
    packed.write_bytes(gzip.compress(example.read_bytes()))
    convert_directly(packed, tmp_path / "b", no_validate=True)
    assert {name.split("/")[0] for name in tree(empty_cache) - theirs.keys()} >= {"unpacked"}
    assert hloflow("cache", "prune").code == 0
    assert tree(empty_cache) == theirs


AS_NOBODY = """
import os, sys
from hloflow.tasks.base.job import Job, Options
from hloflow.tasks.steps.publish.freshness import done_by_fingerprint

job = Job.prepare(sys.argv[1], Options())
job.settings()
if os.geteuid() == 0:
    os.seteuid(65534)
for dest in sys.argv[2:]:
    try:
        print(done_by_fingerprint(job, dest).up_to_date)
    except Exception as error:
        print(type(error).__name__, str(error).splitlines()[0])
"""


def test_read_only_dest_is_found_first_and_a_bundle_there_is_up_to_date(example):
    with tempfile.TemporaryDirectory() as place:
        source = shutil.copy(example, place)
        os.chmod(source, 0o444)
        convert_directly(source, f"{place}/done")
        files.write_bytes(f"{place}/done/.hloflow/lock", b"")
        subprocess.check_call(["chmod", "-R", "a+rX,a-w", f"{place}/done"])
        os.chmod(place, 0o555)
        words = [sys.executable, "-c", AS_NOBODY, source, f"{place}/new/b", f"{place}/done"]
        assert subprocess.check_output(words, text=True).splitlines() == [
            f"StorageError can't write {place}/new/b: Permission denied",
            "True",
        ]


def test_dest_below_a_file_is_found_before_the_source_is_read(example, tmp_path):
    (tmp_path / "f").write_text("")
    with pytest.raises(StorageError, match="can't write"):
        convert_directly(example, tmp_path / "f" / "b", tamper=lambda _: pytest.fail("it was read"))
