import json
import os
import shutil
import zipfile

import pytest

from hloflow.spec.errors import InputError
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.batch.agenda import settle
from hloflow.tasks.operations.batch.readiness import unfinished
from tests.pipeline import convert_directly
from tests.tasks.operations.batch.job_files import INDEX, SHARDS, checkpoint, entries


def test_glob_is_relative_to_the_file_whose_folder_is_no_pattern(tmp_path):
    folder = tmp_path / "odd [1]"
    for path in ("a/checkpoint-1", "b/checkpoint-2", "b/logs", ".hidden/checkpoint-3"):
        (folder / "runs" / path).mkdir(parents=True)
    found = entries(folder, "runs/*/checkpoint-*", "out/{parent}-{name}")
    assert [(entry.source, entry.dest) for entry in found] == [
        (f"{folder}/runs/a/checkpoint-1", f"{folder}/out/a-checkpoint-1"),
        (f"{folder}/runs/b/checkpoint-2", f"{folder}/out/b-checkpoint-2"),
    ]


def test_remote_glob_matches_folders_and_judges_them(s3, tmp_path):
    for path in ("a/checkpoint-1", "b/checkpoint-2", "b/deep/checkpoint-3"):
        checkpoint(tmp_path / "runs" / path)
    os.truncate(tmp_path / "runs/b/checkpoint-2" / SHARDS[1], 200)
    s3.upload(tmp_path / "runs", "runs")
    found = entries(tmp_path, f"{s3.url}/runs/*/checkpoint-*", s3.url + "/out/{name}")
    assert [entry.dest for entry in found] == [f"{s3.url}/out/checkpoint-{n}" for n in (1, 2)]
    assert settle(found[0]) is None and settle(found[1]).status == "waiting"


def test_two_matches_with_one_dest_are_refused(tmp_path):
    for run in "ab":
        (tmp_path / run / "checkpoint-1").mkdir(parents=True)
    with pytest.raises(InputError, match=r"(?s)both have the dest.*\{parent\}"):
        entries(tmp_path, "*/checkpoint-*", "out/{name}")


def test_glob_does_not_match_its_own_bundles_and_names_stay_names(tmp_path):
    for name in ("~", "~-bundle"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    assert len(entries(tmp_path, "runs/*", "runs/{name}-bundle")) == 1
    assert entries(tmp_path, "runs/?", "{name}")[0].dest == f"{tmp_path}/~"


def test_hub_name_is_not_taken_for_a_path_unless_its_folder_is_beside_the_file(tmp_path):
    assert entries(tmp_path, "org/model", "out")[0].source == "hf://org/model"
    (tmp_path / "org").mkdir()
    assert entries(tmp_path, "org/model", "out")[0].source == f"{tmp_path}/org/model"


def test_home_variable_leads_to_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    (tmp_path / "me/runs/a").mkdir(parents=True)
    (entry,) = entries(tmp_path, "$HOME/runs/*", "${HOME}/out/{name}")
    assert (entry.source, entry.dest) == (f"{tmp_path}/me/runs/a", f"{tmp_path}/me/out/a")


def test_glob_names_its_absent_folder_and_does_not_wait_for_one_it_cannot_list(tmp_path):
    absent = settle(*entries(tmp_path, "runs/*", "out/{name}"))
    assert absent.status == "waiting" and f"no folder {tmp_path}/runs" in absent.detail
    (tmp_path / "runs").write_text("a file")
    refused = settle(*entries(tmp_path, "runs/*", "out/{name}"))
    assert refused.status == "failed" and "Not a directory" in refused.detail


UNFINISHED = {
    "shard absent": lambda folder: (folder / SHARDS[1]).unlink(),
    "shard empty": lambda folder: os.truncate(folder / SHARDS[1], 0),
    "header cut": lambda folder: os.truncate(folder / SHARDS[1], 20),
    "data cut": lambda folder: os.truncate(folder / SHARDS[1], 400),
    "index absent": lambda folder: (folder / INDEX).unlink(),
    "index cut": lambda folder: os.truncate(folder / INDEX, 30),
    "config absent": lambda folder: (folder / "config.json").unlink(),
    "config empty": lambda folder: os.truncate(folder / "config.json", 0),
    "config only": lambda folder: [(folder / name).unlink() for name in (*SHARDS, INDEX)],
}


@pytest.mark.parametrize("how", UNFINISHED)
def test_old_but_unfinished_checkpoint_waits_and_a_new_whole_one_does_not(how, tmp_path):
    folder = checkpoint(tmp_path / "checkpoint")
    assert unfinished(str(folder)) is None
    UNFINISHED[how](folder)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert unfinished(str(folder))


def test_byte_order_marks_neither_hold_a_checkpoint_back_nor_hide_its_index(tmp_path):
    folder = checkpoint(tmp_path / "checkpoint")
    for path in (folder / "config.json", folder / INDEX):
        path.write_text(path.read_text(), "utf-8-sig")
    assert unfinished(str(folder)) is None
    (folder / SHARDS[1]).unlink()
    assert SHARDS[1] in unfinished(str(folder))


@pytest.mark.parametrize("inner", ["", "0_Transformer"])
def test_sentence_transformers_folder_waits_for_each_of_its_modules(inner, tmp_path):
    folder = tmp_path / "model"
    checkpoint(folder / inner)
    paths = {"Transformer": inner, "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    (folder / "modules.json").write_text(json.dumps(listed), "utf-8-sig")
    assert "1_Pooling" in unfinished(str(folder))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    assert unfinished(str(folder)) is None
    (folder / inner / SHARDS[1]).unlink()
    assert SHARDS[1] in unfinished(str(folder))


def test_weights_in_a_format_that_is_never_read_are_not_waited_for(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "flax_model.msgpack").write_text("weights")
    assert unfinished(str(tmp_path)) is None


def test_pytorch_file_waits_for_its_directory_and_junk_does_not_wait(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", bytes(1000))
    assert unfinished(str(tmp_path)) is None
    os.truncate(tmp_path / "pytorch_model.bin", 900)
    assert "cut short" in unfinished(str(tmp_path))
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    assert unfinished(str(tmp_path)) is None


def test_up_to_date_bundle_is_skipped_unread_unless_a_file_was_touched(
    example, tmp_path, monkeypatch
):
    shutil.copy(example, tmp_path)
    convert_directly(tmp_path / example.name, tmp_path / "out")
    (entry,) = entries(tmp_path, example.name, "out")
    with monkeypatch.context() as patch:
        patch.delattr(Bundle, "verify")
        assert settle(entry).status == "skipped"
    weights = next(tmp_path.glob("out/weights/*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    assert (settle(entry).status, settle(entry).occupied) == ("failed", True)
