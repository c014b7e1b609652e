from __future__ import annotations

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints.table import INDEX, open_checkpoint

TENSORS = {"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.arange(4, dtype="i8")}


def write_index(folder, **placed):
    (folder / INDEX).write_text(json.dumps({"weight_map": placed}))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    for name, array in TENSORS.items():
        save_file({name: array}, folder / f"{name}.safetensors")
    write_index(folder, a="a.safetensors", b="b.safetensors")
    return folder


def read(path):
    return {name: each.read() for name, each in open_checkpoint(str(path)).items()}


def test_only_indexed_shards_are_read(folder):
    save_file({"a": np.zeros(1), "c": np.zeros(1)}, folder / "stray.safetensors")
    np.testing.assert_equal(read(folder), TENSORS)


def test_without_an_index_every_file_is_read_unless_names_clash(folder):
    (folder / INDEX).unlink()
    np.testing.assert_equal(read(folder), TENSORS)
    save_file({"a": np.zeros(1)}, folder / "stray.safetensors")
    with pytest.raises(InputError, match="a is in both"):
        read(folder)
    np.testing.assert_equal(read(folder / "a.safetensors"), {"a": TENSORS["a"]})


def test_a_hub_cache_of_symlinks_is_read(folder, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(tmp_path / f"blob{number}"))
    np.testing.assert_equal(read(tmp_path / "snapshot"), TENSORS)


def shard(folder):
    return folder / "b.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shard(f).unlink(), r"(?s)b is missing.*b\.safetensors, which isn't there"),
        (lambda f: write_index(f, a="b.safetensors", b="a.safetensors"), "is stale"),
        (lambda f: shard(f).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-1]), "truncated"),
        (lambda f: write_index(f, a="../checkpoint/a.safetensors"), "outside its folder"),
        (lambda f: write_index(f, b=str(shard(f))), "outside its folder"),
        (lambda f: (f / INDEX).write_text("[]"), "isn't a checkpoint index"),
    ],
)
def test_damage_is_refused_by_name(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        read(folder)
