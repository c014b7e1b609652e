"""What happens to DEST."""

import os
import shutil
from dataclasses import replace

import pytest

from hloflow.spec.errors import (
    DoesNotFitError,
    InputError,
    IntegrityError,
    StorageError,
    ValidationError,
)
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import InlineTensor
from hloflow.tasks.steps.dest import workspace
from hloflow.tasks.steps.stream import stream_shard
from tests.pipeline import convert_directly, plan_for, tree
from tests.tasks.steps.dest.unfinished import half_done


@pytest.fixture
def source(example, tmp_path):
    return shutil.copy(example, tmp_path / "model.mlir")


def change_a_weight(source):
    """Keeping the file's size and modification time."""
    before, text = os.stat(source), source.read_text()
    at = text.index('dense<"0x') + 9
    source.write_text(text[:at] + ("1" if text[at] == "0" else "0") + text[at + 1 :])
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))


def broken(model):
    wrong = InlineTensor.of(-model.weights["const0"].read())
    return replace(model, weights={**model.weights, "const0": wrong})


def test_same_job_again_does_nothing_even_from_a_copy_of_the_source(source, tmp_path):
    convert_directly(source, tmp_path / "b")
    before = tree(tmp_path / "b")
    for again in (source, shutil.copy(source, tmp_path / "copy.mlir")):
        summary = convert_directly(again, tmp_path / "b", workers=3)
        assert (summary.up_to_date, summary.compiled, summary.bytes_streamed) == (True, 0, 0)
    assert tree(tmp_path / "b") == before


def test_other_bundle_is_replaced_only_with_overwrite_and_only_by_a_good_one(source, tmp_path):
    dest = tmp_path / "b"
    convert_directly(source, dest, store="zarr")
    (dest / "notes.txt").write_text("the user's")
    before = tree(dest)
    with pytest.raises(InputError, match=r"other options \(--store\)"):
        convert_directly(source, dest)
    change_a_weight(source)
    with pytest.raises(InputError, match="before it changed"):
        convert_directly(source, dest, store="zarr")
    with pytest.raises(ValidationError):
        convert_directly(source, dest, overwrite=True, tamper=broken)
    assert tree(dest) == before

    convert_directly(source, dest, overwrite=True)
    assert tree(dest).keys() == {"manifest.json", "notes.txt", *Bundle.open(dest).manifest.files}
    Bundle.open(dest).verify()


def test_damaged_bundle_is_not_taken_for_done(source, tmp_path):
    convert_directly(source, tmp_path / "b")
    next((tmp_path / "b" / "programs").iterdir()).write_bytes(b"")
    with pytest.raises(InputError, match="a damaged bundle"):
        convert_directly(source, tmp_path / "b")
    assert not convert_directly(source, tmp_path / "b", overwrite=True).up_to_date
    Bundle.open(tmp_path / "b").verify()


@pytest.mark.parametrize("name", ["thesis.txt", "weights/mine.bin", "manifest.json"])
def test_folder_that_is_no_bundle_is_never_touched(name, source, tmp_path):
    files.write_bytes(str(tmp_path / "d" / name), b'{"name": "my app"}')
    with pytest.raises(InputError, match=r"isn't"):
        convert_directly(source, tmp_path / "d", overwrite=True)
    assert tree(tmp_path / "d") == {name: b'{"name": "my app"}'}


@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_rerun_streams_only_what_is_missing_or_damaged_and_clears_the_rest(store, source, tmp_path):
    plan, _ = half_done(source, tmp_path / "b", 3, store=store)
    first = tmp_path / "b" / next(iter(plan.shards[0].paths.values()))
    first = first / "c.0.0" if store == "zarr" else first
    first.write_bytes(bytes(first.stat().st_size))
    (tmp_path / "b" / "weights" / f".{'a' * 32}.partial").write_bytes(b"abandoned")
    summary = convert_directly(source, tmp_path / "b", shard_size=1, store=store)
    assert summary.bytes_streamed == plan.weight_bytes - sum(s.nbytes for s in plan.shards[1:3])
    convert_directly(source, tmp_path / "calm", shard_size=1, store=store)
    assert tree(tmp_path / "b").keys() == tree(tmp_path / "calm").keys()
    assert tree(tmp_path / "b", "programs", "weights") == tree(
        tmp_path / "calm", "programs", "weights"
    )


def test_rerun_notices_a_changed_source(source, tmp_path):
    half_done(source, tmp_path / "b", 6, no_validate=True)
    change_a_weight(source)
    for dest in ("b", "calm"):
        convert_directly(source, tmp_path / dest, shard_size=1, no_validate=True)
    assert tree(tmp_path / "b", "weights") == tree(tmp_path / "calm", "weights")


def test_source_that_changes_midway_is_not_published(source, tmp_path):
    with pytest.raises(InputError, match="changed while"):
        convert_directly(
            source, tmp_path / "b", no_validate=True, tamper=lambda m: change_a_weight(source) or m
        )
    assert not (tmp_path / "b").exists()


def test_two_jobs_cannot_mix(source, tmp_path):
    plan, killed = half_done(source, tmp_path / "b", 1)
    with pytest.raises(KeyboardInterrupt), workspace.claim(str(tmp_path / "b"), plan):
        with pytest.raises(StorageError, match="another job is writing"):
            convert_directly(source, tmp_path / "b")
        with pytest.raises(StorageError, match="took over"):  # A worker that outlived its job.
            stream_shard(plan.shards[1], plan.job.options, killed)
        raise KeyboardInterrupt


@pytest.mark.parametrize("moves", [1, 4])
def test_replacement_cut_short_is_finished_by_the_next_run(moves, source, tmp_path, monkeypatch):
    convert_directly(source, tmp_path / "b", store="zarr")
    move, budget = files.move, iter(range(moves))

    def dying(*paths):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        move(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "move", dying)
        convert_directly(source, tmp_path / "b", overwrite=True)
    with pytest.raises(IntegrityError, match="is being replaced"):
        Bundle.open(tmp_path / "b").verify()
    summary = convert_directly(source, tmp_path / "b", overwrite=True)
    assert (summary.store, summary.bytes_streamed) == ("safetensors", 0)
    Bundle.open(tmp_path / "b").verify()
    assert not (tmp_path / "b" / ".hloflow").exists()


def test_job_too_large_for_the_disk_is_refused_before_it_writes(source, tmp_path):
    plan = plan_for(source)
    huge = replace(plan, projection=plan.projection.model_copy(update={"disk_bytes": 1 << 60}))
    with (
        pytest.raises(DoesNotFitError, match="of disk"),
        workspace.claim(str(tmp_path / "b"), huge),
    ):
        pytest.fail("it started")
    assert not (tmp_path / "b").exists()
