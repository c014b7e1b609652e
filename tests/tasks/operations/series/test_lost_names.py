"""A folder whose ledger is gone, wholly or in part, isn't a folder that has no names."""

import subprocess
from pathlib import Path

import pytest

from hloflow.spec.errors import IntegrityError
from hloflow.spec.options import Options
from hloflow.storage.bundle import ledger
from hloflow.storage.fs import files, globs
from hloflow.tasks.operations.series import promotion
from tests.series import everywhere

ALL = ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


@pytest.fixture
def named(shelf):
    first, *_ = map(shelf.add, ALL)
    promotion.promote(first, "prod")
    return shelf


def delete_last_change(shelf):
    *_, last = files.list_files(shelf / ledger.SERIES).values()
    files.backend(last.url).remove(last.url)


@everywhere
def test_nothing_is_pruned_until_the_lost_name_is_made_again(named, hloflow):
    delete_last_change(named)
    refused = hloflow("prune", named.root, "--keep", 1)
    assert refused.code == 3 and "prod pointed to checkpoint-1" in refused.err
    assert hloflow("promote", named / "checkpoint-3", "latest").code == 0
    assert hloflow("prune", named.root, "--keep", 1).code == 3 and named.names() == ALL
    assert hloflow("promote", named / "checkpoint-1", "prod").code == 0
    assert hloflow("prune", named.root, "--keep", 1).code == 0
    assert named.names() == ["checkpoint-1", "checkpoint-3"]


def test_copy_without_hidden_files_is_pruned_only_once_the_name_is_given_up(
    named, hloflow, tmp_path
):
    subprocess.run("mkdir new && cp -r run/* new/", shell=True, cwd=tmp_path, check=True)
    assert hloflow("prune", new := tmp_path / "new", "--keep", 1).code == 3
    assert "has lost the record" in hloflow("verify", new / "prod").err
    assert [Path(each).name for each in globs.matches("*", str(new))] == ALL
    assert hloflow("promote", "--remove", new / "prod").code == 0
    assert hloflow("prune", new, "--keep", 1).code == 0
    assert [each.name for each in new.glob("[!.]*")] == ["checkpoint-3"]


def test_emptied_ledger_is_enough_to_show_the_loss(named, hloflow):
    Path(named / "hloflow-names.txt").unlink(missing_ok=True)
    delete_last_change(named)
    assert hloflow("prune", named.root, "--keep", 1).code == 3 and named.names() == ALL


def test_bundle_of_a_move_that_was_lost_stays(named, hloflow):
    promotion.promote(named / "checkpoint-2", "prod")
    delete_last_change(named)
    named.add(4)
    for _ in range(2):
        assert hloflow("prune", named.root, "--keep", 1).code == 0
        assert named.names() == ["checkpoint-1", "checkpoint-2", "checkpoint-4"]


def test_lost_baseline_does_not_open_the_gate(named):
    delete_last_change(named)
    gated = Options(promote="prod", baseline="prod", eval_text="t")
    with pytest.raises(IntegrityError, match="has lost the record"):
        promotion.promote_job(named.add(4, loss=9), gated, None)
