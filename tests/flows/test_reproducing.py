import shutil

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, tree

pytestmark = pytest.mark.xdist_group("flows")


def test_reproduce_passes_and_then_names_the_weight_that_changed_in_the_source(
    cluster, hloflow, example, tmp_path
):
    source = tmp_path / "m.mlir"
    shutil.copy(example, source)
    convert_directly(source, tmp_path / "b", stages=2)
    same = hloflow("reproduce", tmp_path / "b", "--scheduler", cluster, "--dest", tmp_path / "c")
    assert same.code == 0 and "all identical" in same.out, same.err
    parts = "programs", "weights"
    assert tree(tmp_path / "b", *parts) == tree(tmp_path / "c", *parts)

    source.write_text(source.read_text().replace("-0.667687297", "-0.5"))
    other = hloflow("reproduce", tmp_path / "b", "--scheduler", cluster, "--json")
    assert (other.code, len(other.json["weights"]), other.json["programs"]) == (3, 1, [])
    assert "Changed since it was made: source" in other.err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_bytes_do_not_depend_on_workers_folders_or_hash_seeds(
    kind, example, start, server, tmp_path
):
    trees = []
    for workers, folder, seed in ((1, tmp_path / "a", "1"), (3, tmp_path / "b" / "é e", "2")):
        folder.mkdir(parents=True)
        if kind == "export":
            source, flags = shutil.copy(example, folder), ["--store", "zarr"]
        else:
            source, flags = tiny_checkpoint(folder / "in", dtype="bfloat16"), ["--seq-len", 16]
        running = start(
            *(source, folder / "out", "--workers", workers, "--shard-size", "8KB", *flags),
            PYTHONHASHSEED=seed,
            HLOFLOW_CACHE_DIR=str(folder / "cache"),
            **server,
        )
        running.until((folder / "out").exists)
        family = [process for process in running.family() if process.is_running()]
        assert {process.environ().get("PYTHONHASHSEED", seed) for process in family} == {seed}
        assert running.wait() == 0, running.err
        trees.append(tree(folder / "out", "programs", "weights"))
    assert trees[0] == trees[1] and len(trees[0]) > 4
