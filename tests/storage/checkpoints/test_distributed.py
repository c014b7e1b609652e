"""Checkpoints that two ranks wrote, of a model whose sizes are odd."""

import os
import pickle
import shutil
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.checkpoints.wrappers import unwrapped
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import HeldTensor
from hloflow.storage.tensors.tiles import Tile, TiledTensor
from hloflow.tasks.operations.batch.readiness import unfinished
from hloflow.tasks.sources.transform.pipeline import read_model
from tests.checkpoints import tiny_checkpoint
from tests.distributed import write_by_two_ranks
from tests.pipeline import convert_directly, job_for, tree

pytestmark = pytest.mark.xdist_group("ranks")

LAYOUTS = [
    "fsdp2",
    "fsdp1",
    "accelerate",
    "torchtitan",
    "safetensors",
    "embedded",
    "columns",
    "apart",
]
QUICK = {"forward_only": True, "seq_len": 8}
HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    sizes = {"vocab_size": 97, "intermediate_size": 45, "layers": 1, "dtype": "bfloat16"}
    return tiny_checkpoint(tmp_path_factory.mktemp("twin"), **sizes)


@pytest.fixture(scope="module")
def written(twin, tmp_path_factory):
    out = write_by_two_ranks(twin, tmp_path_factory.mktemp("ranks"))
    for layout in LAYOUTS:
        shutil.copy(twin / "config.json", out / layout)
    return out


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written / "fsdp2", tmp_path / "step")


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tensor_is_its_twins_to_us_and_to_the_stock_readers(written, twin, layout):
    ours = unwrapped(open_checkpoint(str(written / layout)), "")
    theirs = open_checkpoint(str(twin))
    assert ours.keys() == theirs.keys() and len(ours[HEAD].tiles) == 2
    for name, tensor in theirs.items():
        assert ours[name].checksum() == tensor.checksum()
        assert stock_readers.read(ours[name], name).tobytes() == tensor.read().tobytes()
    assert ours[HEAD].rows(40, 60).checksum() == theirs[HEAD].rows(40, 60).checksum()
    assert unfinished(str(written / layout)) is None


@pytest.mark.parametrize(
    "layout", [n if n == "columns" else pytest.param(n, marks=pytest.mark.slow) for n in LAYOUTS]
)
def test_bundle_has_the_same_weights_as_the_consolidated_twins(written, twin, layout, tmp_path):
    summary = convert_directly(written / layout, tmp_path / "a", **QUICK)
    convert_directly(twin, tmp_path / "b", no_validate=True, target="none", **QUICK)
    assert summary.validation.status == "passed"
    assert tree(tmp_path / "a", "weights") == tree(tmp_path / "b", "weights")
    assert any("prefixes" in note for note in summary.notes) == (layout == "columns")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp2", "safetensors"])
def test_it_is_a_checkpoint_from_a_bucket_where_it_has_no_config(
    written, twin, layout, s3, tmp_path
):
    for path in (written / layout).iterdir():
        if path.name != "config.json":
            files.write_bytes(f"{s3.url}/step/{path.name}", path.read_bytes())
    with pytest.raises(InputError, match="--checkpoint"):
        convert_directly(f"{s3.url}/step", tmp_path / "a")
    config = shutil.copytree(twin, tmp_path / "config", ignore=lambda *_: ["model.safetensors"])
    convert_directly(config, tmp_path / "a", checkpoint=f"{s3.url}/step", **QUICK)
    convert_directly(tmp_path / "a", tmp_path / "b", checkpoint=twin)
    assert tree(tmp_path / "a", "weights") == tree(tmp_path / "b", "weights")


def test_a_rewritten_tile_changes_the_jobs_fingerprint(folder, tmp_path):
    job = job_for(folder)
    before = job.fingerprint(str(tmp_path / "b"))
    os.utime(folder / "__1_0.distcp", (1, 1))
    assert job.fingerprint(str(tmp_path / "b")) != before


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("__1_0.distcp", None, r"a tile of \S+weight is missing .* __1_0.distcp isn't there"),
        ("__0_0.distcp", 2000, r"a tile of \S+weight is missing .* cut short"),
        (".metadata", None, "not its .metadata"),
        (".metadata", 300, "truncated"),
    ],
)
def test_one_that_is_not_whole_is_refused_and_waited_for(folder, name, size, message):
    os.truncate(folder / name, size) if size else (folder / name).unlink()
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(folder))
    with pytest.raises(InputError, match=message):
        convert_directly(folder, folder.parent / "b")
    assert unfinished(str(folder))


@pytest.mark.parametrize(
    ("change", "message"), [(1, r"overlap at \[49, 0\]"), (-1, "leave a hole")]
)
def test_tiles_that_overlap_or_leave_a_hole_are_named(folder, change, message):
    def resize(metadata):
        first = min(
            metadata.state_dict_metadata[f"app.model.{HEAD}"].chunks, key=lambda c: c.offsets
        )
        first.sizes = torch.Size([first.sizes[0] + change, first.sizes[1]])

    edit_metadata(folder, resize)
    with pytest.raises(InputError, match=f"{HEAD} in .* {message}"):
        open_checkpoint(str(folder))


def test_ranks_that_saved_apart_are_waited_for_until_the_last_has_finished(written, tmp_path):
    folder = shutil.copytree(written / "apart", tmp_path / "step")
    (folder / "__1.metadata").unlink()
    assert "leave a hole" in unfinished(str(folder))


@pytest.mark.parametrize("layout", ["fsdp2", "apart", "safetensors"])
@pytest.mark.parametrize("seconds", [86400, -3600])
def test_a_ranks_file_from_another_save_is_refused(written, tmp_path, layout, seconds):
    folder = shutil.copytree(written / layout, tmp_path / "step")
    file = min([*folder.glob("*.distcp"), *folder.glob("shard-*")])
    os.utime(file, (0, file.stat().st_mtime + seconds))
    with pytest.raises(
        InputError, match=rf"(?s){file.name}.* different saves.*--allow mixed-saves"
    ):
        read_model(job_for(folder, **QUICK))
    assert read_model(job_for(folder, allow="mixed-saves", **QUICK)).weights


def test_a_copy_that_brought_the_metadata_long_before_the_tiles_is_read(folder):
    os.utime(folder / ".metadata", (0, time.time() - 86400))
    os.utime(folder / "__1_0.distcp", (0, (folder / "__0_0.distcp").stat().st_mtime + 90))
    assert read_model(job_for(folder, **QUICK)).weights


def test_optimiser_state_is_never_read(folder):
    def lose(metadata):
        own = [place for index, place in metadata.storage_data.items() if ".optim." in index.fqn]
        assert own
        for place in own:
            place.relative_path = "gone.distcp"

    edit_metadata(folder, lose)
    assert all(tensor.checksum() for tensor in open_checkpoint(str(folder)).values())


def test_metadata_builds_nothing_else(folder, tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    edit_metadata(folder, lambda metadata: setattr(metadata, "planner_data", Makes()))
    with pytest.raises(InputError, match=r"would run posix\.mkdir"):
        open_checkpoint(str(folder))
    assert not (tmp_path / "made").exists()


@given(st.data())
def test_any_tiling_gives_the_whole_and_any_loss_is_a_hole(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    whole = np.arange(np.prod(shape), dtype="i2").reshape(shape)
    pieces = [((0,) * whole.ndim, whole)]
    for _ in range(data.draw(st.integers(0, 6))):
        corner, piece = pieces.pop(data.draw(st.integers(0, len(pieces) - 1)))
        axis = data.draw(st.integers(0, whole.ndim - 1))
        at = data.draw(st.integers(0, piece.shape[axis]))
        later = tuple(start + at * (n == axis) for n, start in enumerate(corner))
        pieces += zip((corner, later), np.split(piece, [at], axis), strict=True)
    tiles = [Tile(corner, HeldTensor.of(piece)) for corner, piece in pieces if piece.size]
    tensor, start = TiledTensor.of("w", "", "int16", whole.shape, tiles), len(whole) // 2
    np.testing.assert_array_equal(tensor.read(), whole)
    np.testing.assert_array_equal(tensor.rows(start, len(whole)).read(), whole[start:])
    for wrong, message in ((tiles[1:], "hole"), ([*tiles, tiles[0]], "overlap")):
        with pytest.raises(InputError, match=message):
            TiledTensor.of("w", "", "int16", whole.shape, wrong)
