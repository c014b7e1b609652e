"""A job file that runs night after night, with a server loading `prod` all the while."""

import copy
import importlib.util
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hloflow.flows import artifacts
from hloflow.flows.cluster.start import scheduler
from hloflow.spec.options import Options
from hloflow.storage.fs import files
from hloflow.tasks.operations.series.listing import entries_in
from tests.series import everywhere

pytestmark = pytest.mark.xdist_group("flows")

EXAMPLE = Path(__file__).parents[2] / "examples/nightly"
HALF_WRITTEN, FIRST_TOKENIZER_LATE, TOKENIZER_LATE, DIVERGED = 5, 1, 9, (13, 14, 15, 16)
KILLED = {
    7: ("write_if_absent", "before", 1),  # It has published, and not promoted.
    11: ("write_if_absent", "after", 1),  # It has promoted, and not pruned.
    19: ("write_if_absent", "after", 2),  # It has marked a bundle as pruned.
    22: ("remove", "after", 5),  # It has deleted some of that bundle.
}

KILLER = """
import os, signal, sys
from hloflow.cli.main import main
from hloflow.storage.fs import files
root, doomed, name, when, count, *words = sys.argv[1:]
kind, seen = type(files.backend(root)), []
real = getattr(kind, name)
def mortal(self, url, *rest):
    of_doomed = url.startswith(doomed + "/") and ".hloflow" not in url
    ours = of_doomed if name == "remove" else "/ledger/" in url
    seen.extend([url] * ours)
    due = ours and len(seen) == int(count)
    if not (due and when == "before"):
        real(self, url, *rest)
    if due:
        os.kill(os.getpid(), signal.SIGKILL)
setattr(kind, name, mortal)
main(words)
"""

READER = """
import os, sys, time
from hloflow.runtime import load
os.nice(10)  # It never rests, and would halve the speed of the jobs.
while not os.path.exists(sys.argv[3]):
    model = load(sys.argv[1], key=sys.argv[2])
    assert model(input_ids=[[1, 2, 3]])["logits"].shape == (1, 3, 256)
    print(model.manifest.run.step, flush=True)
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def trainer():
    spec = importlib.util.spec_from_file_location("train", EXAMPLE / "train.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.slow
@everywhere
def test_thirty_nights(shelf, trainer, keys, server, hloflow, tmp_path, monkeypatch):
    for name, value in server.items():
        monkeypatch.setenv(name, value)
    run, jobs = f"{shelf.root}-source", tmp_path / "jobs.toml"
    job = {"source": f"{run}/checkpoint-*", "dest": shelf / "{name}", "keep": 2}
    job |= {"sign": str(keys["ours"].private), "promote": "prod"}
    gate = {"baseline": "prod", "eval_text": str(EXAMPLE / "eval.txt")}

    def describe(table):
        jobs.write_text(
            "\n".join(["[[job]]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())])
        )

    def upload(folder, night):
        for file in folder.iterdir():
            files.write_bytes(f"{run}/checkpoint-{night}/{file.name}", file.read_bytes())

    def batch():
        done = hloflow(*words, "--json")
        return done.code, [each["status"] for each in done.json["jobs"]]

    model, reader, sizes = trainer.new_model(), None, []
    trainer.byte_tokenizer().save_pretrained(tokenizer := tmp_path / "tokenizer")
    with scheduler(Options(workers=1)) as address:  # Its workers must know of the bucket.
        words = ["batch", jobs, "--scheduler", address]
        try:
            for night in range(1, 31):
                tonight = copy.deepcopy(model) if night in DIVERGED else model
                trainer.train(tonight, 3 if night in DIVERGED else 2e-4)
                tonight.save_pretrained(saved := tmp_path / "saved")
                describe(job if night == FIRST_TOKENIZER_LATE else job | gate)
                upload(saved, night)
                if night == FIRST_TOKENIZER_LATE:
                    assert batch() == (0, ["converted"])
                    given = shelf / "prod", keys["ours"].public, tmp_path / "stop"
                    with (tmp_path / "served").open("w") as log:
                        reader = subprocess.Popen(
                            [sys.executable, "-c", READER, *given], stdout=log
                        )
                    while not (tmp_path / "served").read_text() and reader.poll() is None:
                        time.sleep(0.1)
                elif night == TOKENIZER_LATE:
                    assert batch() == (0, ["skipped"] * (night - 1) + ["waiting"])
                upload(tokenizer, night)
                if night == HALF_WRITTEN:
                    half = (saved / "model.safetensors").read_bytes()[:100_000]
                    files.write_bytes(f"{run}/checkpoint-{night}/model.safetensors", half)
                    assert batch() == (0, ["skipped"] * (night - 1) + ["waiting"])
                    upload(saved, night)
                if night in KILLED:
                    how = shelf.root, entries_in(shelf.root)[0].dest, *KILLED[night], "batch", jobs
                    killed = subprocess.run([sys.executable, "-c", KILLER, *map(str, how)])
                    assert killed.returncode == -signal.SIGKILL
                bad, last = night in DIVERGED, "skipped" if night in KILLED else "converted"
                assert batch() == (
                    5 * bad,
                    ["skipped"] * (night - 1) + ["refused" if bad else last],
                )
                assert shelf.at("prod") == f"checkpoint-{DIVERGED[0] - 1 if bad else night}"
                assert hloflow(
                    "generate", shelf / "prod", "--prompt", "a", "--max-new-tokens", 1
                ).out
                assert len(listed := entries_in(shelf.root)) <= 4
                assert {each.verdict for each in listed} == {"passed"} and reader.poll() is None
                sizes.append(sum(file.size for file in files.list_files(shelf.root).values()))
                shutil.rmtree(saved)
            assert batch() == (0, ["skipped"] * 30)
        finally:
            (tmp_path / "stop").touch()
            assert reader is None or reader.wait(60) == 0
    served = list(map(int, (tmp_path / "served").read_text().split()))
    assert served == sorted(served) and len(set(served)) > 20 and not set(served) & set(DIVERGED)
    assert max(sizes) < 4.5 * sizes[0] and sizes[-1] < 2.5 * sizes[0]
    assert shelf.names() == ["checkpoint-29", "checkpoint-30"]


def test_job_promotes_prunes_and_tells_of_it_once(shelf, example, cluster, hloflow, monkeypatch):
    events = []
    monkeypatch.setattr(artifacts, "_emit", lambda *event: events.append(event[:2]))
    shelf.add(1), shelf.add(2)
    words = ["convert", example, dest := shelf / "checkpoint-3", "--scheduler", cluster, "--json"]
    done = hloflow(*words, "--promote", "prod", "--keep", 2).json
    assert [each["status"] for each in done["promotions"]] == ["promoted"]
    assert (done["pruned"], events) == ([shelf / "checkpoint-1"], [(artifacts.PROMOTED, dest)])
    again = hloflow(*words, "--promote", "prod", "--promote", "latest").json
    assert [each["status"] for each in again["promotions"]] == ["unchanged", "promoted"]
    assert again["up_to_date"] and len(events) == 2
    assert hloflow("promote", shelf / "checkpoint-2", "prod", "--allow-older").code == 0
    held = hloflow(*words, "--promote", "prod")
    assert (held.code, held.json["promotions"][0]["status"], held.json["dest"]) == (3, "held", dest)


@pytest.mark.slow
def test_bundles_with_no_figures_are_measured_when_they_are_needed(
    trainer, cluster, hloflow, tmp_path
):
    def convert(step, *flags):
        places = tmp_path / f"m{step}", tmp_path / f"out/step-{step}"
        return hloflow("convert", *places, "--scheduler", cluster, "--json", *flags)

    model, text = trainer.new_model(), ("--eval-text", EXAMPLE / "eval.txt")
    for step, rate in ((1, 0.003), (2, 3)):
        trainer.train(model, rate)
        for part in (model, trainer.byte_tokenizer()):
            part.save_pretrained(tmp_path / f"m{step}")
    assert convert(1, "--promote", "prod").json["quality"] is None
    refused = convert(2, *text, "--promote", "prod", "--baseline", "prod", "--seq-len", 32)
    assert (refused.code, refused.json["promotions"][0]["status"]) == (3, "refused")
    measured = convert(1, *text)
    assert measured.json["up_to_date"] and "isn't stored" in measured.err
    assert convert(1, *text, "--overwrite").json["quality"] == measured.json["quality"]
    assert entries_in(f"{tmp_path}/out/step-1")[0].quality
