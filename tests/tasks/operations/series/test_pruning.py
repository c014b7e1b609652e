import itertools
import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hloflow.runtime import load
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.spec.options import Options
from hloflow.spec.series import NAMES_FILE, Ledger, Name
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files, lease
from hloflow.tasks.operations.batch.admission import admit
from hloflow.tasks.operations.batch.agenda import settle
from hloflow.tasks.operations.batch.jobs import BatchJob
from hloflow.tasks.operations.series import promotion
from hloflow.tasks.operations.series.listing import Entry, entries_in
from hloflow.tasks.operations.series.pruning import prune, reasons_to_keep
from hloflow.tasks.operations.series.release import Release
from hloflow.tasks.steps.dest.attempts import record_failure
from tests.pipeline import convert_directly, tree
from tests.series import dying_at, everywhere

OVERLAPPING = {"seconds": 3600}


@everywhere
def test_last_ones_and_named_ones_stay_and_a_dry_run_deletes_nothing(shelf, hloflow):
    for step in (1000, 90, 100, 900, 80):
        shelf.add(step)
    promotion.promote(shelf / "checkpoint-80", "prod")
    before = files.list_files(shelf.root)
    dry = hloflow("prune", shelf.root, "--keep", 2, "--dry-run", "--json").json
    assert files.list_files(shelf.root) == before
    done = hloflow("prune", shelf.root, "--keep", 2, "--json").json
    assert done["removed"] == dry["removed"] and [each["step"] for each in done["removed"]] == [
        90,
        100,
    ]
    kept = {"checkpoint-80", "checkpoint-900", "checkpoint-1000"}
    assert files.top_level(shelf.root) == {*kept, ledger.SERIES, NAMES_FILE}
    assert "was pruned" in hloflow("verify", shelf / "checkpoint-90").err


STEPS = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 30)), min_size=1, unique=True)


@given(STEPS, st.integers(1, 4), st.data())
def test_each_series_keeps_its_own_last_and_what_a_name_can_return_to(made, keep, data):
    known = {"verdict": "passed", "digest": "d", "finished": datetime.now(UTC)}
    entries = [Entry(dest=f"/r/{run}-step-{n}", step=n, **known) for run, n in made]
    moves = data.draw(st.lists(st.sampled_from(entries), min_size=1, max_size=4))
    names = Ledger(names={"prod": Name(moves=tuple(each.pointer for each in moves))})
    reasons = reasons_to_keep(entries, names, keep)
    for (run, step), entry, reason in zip(made, entries, reasons, strict=True):
        later = sum(other == run and n > step for other, n in made)
        assert bool(reason) == (later < keep or entry in moves[-2:])


def test_only_our_files_are_deleted(shelf, tmp_path):
    for step in range(1, 6):
        shelf.add(step)
    root = Path(shelf.root)
    (root / "checkpoint-1/weights/best.ckpt").write_text("theirs")
    (root / "checkpoint-1/model.sig").write_text("theirs")
    (root / "checkpoint-2/manifest.json").write_text("")
    (root / "live").symlink_to("checkpoint-3")
    (root / "checkpoint-0").mkdir()
    (root / "checkpoint-0/manifest.json").write_text('{"another": "tool"}')
    before = tree(root, "checkpoint-0", "checkpoint-2", "checkpoint-3")
    assert [fate.step for fate in prune(entries_in(shelf.root), 1).removed] == [1, 4]
    assert tree(root, "checkpoint-0", "checkpoint-2", "checkpoint-3") == before
    assert set(tree(root / "checkpoint-1")) == {"weights/best.ckpt", "model.sig"}


def test_next_pruning_ends_one_that_was_killed_at_any_point(shelf):
    for count in itertools.count():
        old, _ = shelf.add(f"checkpoint-{count}"), shelf.add(1000)
        try:
            with dying_at(count, old):
                prune(entries_in(shelf.root), 1)
            break
        except KeyboardInterrupt:
            if count > 1:
                with pytest.raises((InputError, IntegrityError)):
                    promotion.promote(old, "prod")
            prune(entries_in(shelf.root), 1)
            assert shelf.names() == ["checkpoint-1000"]
            assert not sum(file.size for file in files.list_files(old).values())
    assert count > 10


def test_bundle_that_got_a_name_or_a_writer_after_it_was_listed_stays(shelf):
    named, busy, _ = map(shelf.add, (1, 2, 3))
    listed = entries_in(shelf.root)
    promotion.promote(named, "prod")
    with lease.exclusive(f"{busy}/.hloflow/lock", busy):
        done = prune(listed, 1)
    assert not done.removed and not done.failed and len(shelf.names()) == 3


def test_bundle_that_was_replaced_after_it_was_listed_stays(shelf):
    shelf.add(1), shelf.add(2)
    listed = entries_in(shelf.root)
    shelf.add(1)
    prune(listed, 1)
    assert [each.verdict for each in entries_in(shelf.root)] == ["passed", "passed"]


def test_reader_of_a_pruned_bundle_is_told_so(shelf):
    loaded, _ = load(shelf.add(1)), shelf.add(2)
    prune(entries_in(shelf.root), 1)
    with pytest.raises(IntegrityError, match="was deleted after it was opened"):
        loaded(arg0=np.ones((2, 16), "float32"))


def test_failed_attempts_are_bounded_too_and_push_out_no_bundle(shelf, example):
    shelf.add(1)
    for step in (2, 3, 4):
        record_failure(str(example), Options(), shelf / f"checkpoint-{step}", "it broke")
    prune(entries_in(shelf.root), 1)
    assert [(e.step, e.verdict) for e in entries_in(shelf.root)] == [(1, "passed"), (4, "failed")]


def test_job_prunes_neither_another_series_nor_another_job(shelf):
    for name in ("a-step-1", "a-step-2", "a-step-3", "b-step-1", "b-step-2", "mlp", "other"):
        shelf.add(name)
    list(Release([shelf / "a-step-3"], Options(keep=1), others=[shelf / "a-step-1"]).prunings())
    list(Release([shelf / "other"], Options(keep=1), others=[shelf / "mlp"]).prunings())
    assert set(shelf.names()) == {"a-step-1", "a-step-3", "b-step-1", "b-step-2", "mlp", "other"}


def test_pruned_bundle_is_not_converted_again_unless_its_source_changes(shelf, example, tmp_path):
    (source := tmp_path / "m.mlir").write_text(example.read_text())
    convert_directly(source, dest := shelf / "checkpoint-1")
    shelf.add(2)
    prune(entries_in(shelf.root), 1)
    job = BatchJob("job 1", str(source), dest, Options())
    assert (settle(job).status, settle(job).detail) == ("skipped", "it was pruned")
    os.utime(source, (0, datetime.now(UTC).timestamp() + 1))
    assert settle(job) is None
    convert_directly(source, dest)
    assert promotion.promote(dest, "prod").status == "promoted"


@pytest.mark.parametrize(
    "names", [("2026-12-31", "2027-01-01", "2026-12-30"), ("epoch-9", "epoch-10", "epoch-8")]
)
def test_number_in_a_name_counts_before_the_time_of_publishing(shelf, names):
    for name in names:
        promotion.promote_job(shelf.add(name, run=OVERLAPPING), Options(promote="latest"), None)
    prune(entries_in(shelf.root), 1)
    assert shelf.names() == list(names[:2]) and shelf.at("latest") == names[1]


def test_job_does_not_prune_its_baseline(shelf):
    for step in (1, 2, 3):
        shelf.add(step)
    list(Release([shelf / "checkpoint-3"], Options(keep=1, baseline="checkpoint-1")).prunings())
    assert shelf.names() == ["checkpoint-1", "checkpoint-3"]


def test_unrelated_models_are_never_one_series(shelf, mlp_bundle):
    weights = Bundle.open(mlp_bundle).manifest.weights
    wider = {name: weight.replace(shape=(*weight.shape, 2)) for name, weight in weights.items()}
    for name in ("llama-sft", "mistral-dpo", "llama-2-7b", "llama-2-13b", "llama-2"):
        shelf.add(name)
    shelf.add("llama-3", weights=wider)
    assert not prune(entries_in(shelf.root), 1).removed


def test_bundle_that_was_served_before_a_batch_of_many_stays(shelf, monkeypatch):
    promotion.promote(shelf.add(1), "prod")
    tonight = {shelf.add(step, run=OVERLAPPING): Options(promote="prod") for step in (5, 2, 4, 3)}
    promotion.promote_jobs(tonight, None)
    assert len(files.list_files(shelf / ledger.SERIES)) == 2
    prune(entries_in(shelf.root), 1)
    assert shelf.names() == ["checkpoint-1", "checkpoint-4", "checkpoint-5"]


def test_conversion_ends_a_killed_pruning_of_its_dest_and_starts_afresh(shelf, example):
    old, _ = shelf.add(1), shelf.add(2)
    with pytest.raises(KeyboardInterrupt), dying_at(4, old):
        prune(entries_in(shelf.root), 1)
    assert admit(str(example), old, Options())[2] is None and not os.path.exists(old)
