"""Sources that are whole only some time after their weights are."""

import os
import shutil
import time
from dataclasses import replace

import pytest

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.tasks.operations.batch import admission
from hloflow.tasks.operations.batch.agenda import queues, settle
from hloflow.tasks.operations.batch.jobs import BatchJob
from hloflow.tasks.operations.series import promotion
from tests.pipeline import convert_directly
from tests.tasks.operations.batch.job_files import checkpoint, entries
from tests.tokenizer import save_tokenizer


def age(folder, seconds):
    for file in folder.iterdir():
        os.utime(file, (0, time.time() - seconds))


def test_new_checkpoint_waits_a_while_for_the_tokenizer_that_the_last_one_has(tmp_path):
    (checkpoint(tmp_path / "run/checkpoint-900") / "tokenizer.json").write_text("{}")
    late = checkpoint(tmp_path / "run/checkpoint-1000")
    first, second = entries(tmp_path, "run/checkpoint-*", "out/{name}")
    assert settle(first) is None and "no tokenizer.json yet" in settle(second).detail
    age(late, 601)
    assert settle(second) is None


def test_settle_waits_for_the_newest_file(tmp_path, monkeypatch):
    source, options = checkpoint(tmp_path / "m"), Options(settle=60)
    job = BatchJob("job 1", str(source), str(tmp_path / "b"), options)
    age(source, 50)
    assert settle(job).status == "waiting"
    slept = []
    monkeypatch.setattr(admission.time, "sleep", lambda s: slept.append(s) or age(source, 61))
    admission.admit(job.source, job.dest, options)
    assert slept == [pytest.approx(10, abs=5)] and settle(job) is None
    age(source, -86400)
    assert settle(job) is None


@pytest.mark.slow
def test_late_tokenizer_brings_the_bundle_up_to_date_under_its_reader(llama, tmp_path, keys):
    source, dest = shutil.copytree(llama, tmp_path / "m"), tmp_path / "run/checkpoint-1"
    options = {"seq_len": 16, "sign": keys["ours"].private}
    convert_directly(source, dest, **options)
    promotion.promote(str(dest), "prod")
    reader = load(dest.with_name("prod"))
    save_tokenizer(source)
    with pytest.raises(InputError, match="before it changed"):  # It would lose its signature.
        convert_directly(source, dest, seq_len=16)
    assert not convert_directly(source, dest, **options).up_to_date
    assert reader(input_ids=[[1, 2]])["logits"].shape[1] == 2
    assert list(load(dest.with_name("prod"), key=keys["ours"].public).generate(["a", "b"], 2))
    assert convert_directly(source, dest, **options).up_to_date

    save_tokenizer(source, "{{ messages[0].content }}")
    (source / "special_tokens_map.json").write_text("{}")
    with pytest.raises(InputError, match="before it changed"):
        convert_directly(source, dest, **options)


def test_sources_with_no_step_are_converted_in_the_order_of_saving(tmp_path):
    for seconds, name in enumerate(("v10", "v9", "step-2", "step-1")):
        age(checkpoint(tmp_path / "run" / name), seconds * 10)
    jobs = [
        replace(each, options=Options(promote="p")) for each in entries(tmp_path, "run/*", "{name}")
    ]
    found = [[each.source.rpartition("/")[2] for each in queue] for queue in queues(jobs)]
    assert found == [["v9", "v10"], ["step-1"], ["step-2"]]
