"""A run that restarts counts its steps from a low number again."""

import os
import shutil
from datetime import UTC, datetime

import pytest

from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.batch.agenda import queues
from hloflow.tasks.operations.batch.jobs import expand, read_job_file
from hloflow.tasks.operations.batch.outcomes import Outcome
from hloflow.tasks.operations.series import promotion
from hloflow.tasks.operations.series.listing import entries_in
from hloflow.tasks.operations.series.pruning import prune
from hloflow.tasks.operations.series.release import Release, standing
from tests.pipeline import convert_directly

JOB = Options(promote="prod", keep=2)


def night(dest, status="converted"):
    """The exit code of a batch's job, which has then pruned."""
    decided = promotion.promote_job(dest, JOB, None)
    list(Release([dest], JOB).prunings())
    return Outcome(source="s", dest=dest, status=status).after_promoting(decided).exit_code


def test_new_work_stays_and_fails_the_job_until_the_name_can_move(shelf):
    assert [night(shelf.add(step)) for step in (800, 900, 100, 200, 300)] == [0, 0, 3, 3, 3]
    assert [each.step for each in entries_in(shelf.root)] == [200, 300, 800, 900]
    last = shelf / "checkpoint-300"
    assert promotion.is_due(last, JOB) and night(last, "skipped") == 3
    promotion.promote(last, "prod", allow_older=True)
    assert [night(each.dest, "skipped") for each in entries_in(shelf.root)] == [0] * 4
    assert night(shelf.add(400)) == 0 and shelf.at("prod") == "checkpoint-400"


def test_within_one_batch_the_time_of_saving_tells(shelf):
    for step, day in ((900, 3), (800, 2), (700, 1), (100, 4)):
        shelf.add(step, run={"seconds": 3600, "saved": datetime(2026, 1, day, tzinfo=UTC)})
    assert [fate.step for fate in prune(entries_in(shelf.root), 2).removed] == [700]


def test_conversion_that_cannot_promote_fails(shelf, example, tmp_path):
    night(shelf.add(900))
    os.utime(source := shutil.copy(example, tmp_path), (0, 86400))
    summary = convert_directly(source, shelf / "checkpoint-100")
    with pytest.raises(ValidationError, match="--allow-older"):
        standing(summary, JOB)
    assert Bundle.open(summary.dest).manifest.run.saved == datetime(1970, 1, 2, tzinfo=UTC)


def test_batch_starts_its_matches_in_order_of_step(tmp_path):
    for step in (1000, 900, 80):
        (tmp_path / f"step-{step}.mlir").touch()
    (jobs := tmp_path / "jobs.toml").write_text('[[job]]\nsource = "step-*"\ndest = "out/{stem}"')
    started = queues(expand(read_job_file(str(jobs)), str(tmp_path)))
    assert [job.dest.rpartition("-")[2] for [job] in started] == ["80", "900", "1000"]


@pytest.mark.parametrize(
    ("names", "left"),
    [
        (["epoch=3-step=200", "epoch=4-step=250", "epoch=10-step=550"], 1),
        (["epoch=1-step=12-val_loss=0.12", "epoch=2-step=24-val_loss=0.09"], 1),
        (["epoch=9-val_acc=0.91", "epoch=10-val_acc=0.90"], 1),
        (["lr=0.1-step=200", "lr=0.2-step=300"], 2),
    ],
)
def test_lightnings_names_are_one_series(shelf, names, left):
    for name in names:
        shelf.add(name)
    prune(entries_in(shelf.root), 1)
    assert shelf.names() == names[-left:]
