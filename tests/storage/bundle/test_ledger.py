from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

from hloflow.spec.errors import IntegrityError
from hloflow.spec.series import Pruned
from hloflow.storage.bundle import ledger
from hloflow.storage.fs import files
from tests.series import everywhere

MARK = Pruned(manifest="m", source="s", at=datetime.now(UTC))


def note(folder, name, before=lambda: None):
    def change(known):
        before()
        return known.replace(pruned=known.pruned | {name: MARK}), name

    return ledger.update(folder, change)


@everywhere
def test_writers_that_race_lose_no_change_and_leave_few_files(shelf):
    names = [f"b{number}" for number in range(20)]
    with ThreadPoolExecutor(2 if files.is_remote(shelf.root) else 8) as pool:
        assert list(pool.map(lambda name: note(shelf.root, name), names)) == names
    assert ledger.read(shelf.root).pruned.keys() == set(names)
    assert len(files.list_files(shelf.root)) <= 17


@pytest.mark.parametrize("others", [1, 16, 17, 40])
def test_writer_that_stalled_for_any_number_of_changes_is_not_lost(shelf, others):
    waiting = [f"b{number}" for number in range(others)]

    def let_the_others_pass():
        while waiting:
            note(shelf.root, waiting.pop())

    note(shelf.root, "slow", let_the_others_pass)
    assert len(ledger.read(shelf.root).pruned) == others + 1


@pytest.mark.parametrize("bundle", ["../elsewhere", "..", "/etc"])
def test_name_cannot_lead_out_of_its_folder(shelf, hloflow, bundle):
    assert hloflow("promote", shelf.add(1), "prod").code == 0
    [file] = Path(shelf / ledger.SERIES).rglob("*.json")
    file.write_text(file.read_text().replace("checkpoint-1", bundle))
    with pytest.raises(IntegrityError, match="is damaged"):
        shelf.at("prod")
