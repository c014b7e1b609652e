import os
import shutil
import subprocess
import sys

import httpx
import pytest

from hloflow.flows import artifacts, batching, validate
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.storage.bundle.reader import Bundle
from tests.hub_server import NAME, serving
from tests.pipeline import convert_directly

pytestmark = pytest.mark.xdist_group("flows")


def test_failure_does_not_stop_the_rest_and_the_next_run_skips_what_is_done(
    cluster, hloflow, example, tmp_path
):
    (tmp_path / "in" / "c-unfinished").mkdir(parents=True)
    (tmp_path / "in" / "a-junk.mlir").write_text("junk")
    shutil.copy(example, tmp_path / "in" / "b.mlir")
    jobs = tmp_path / "jobs.toml"
    jobs.write_text('[[job]]\nsource = "in/*"\ndest = "out/{stem}"\n')
    first = hloflow("batch", jobs, "--scheduler", cluster, "--json")
    assert first.code == 5 and "a-junk.mlir" in first.err and "Traceback" not in first.out
    outcomes = [(job["status"], job["exit_code"]) for job in first.json["jobs"]]
    assert outcomes == [("failed", 2), ("converted", 0), ("waiting", 0)]
    Bundle.open(tmp_path / "out" / "b").verify()

    (tmp_path / "in" / "a-junk.mlir").unlink()
    second = hloflow("batch", jobs)
    assert (second.code, second.out.splitlines()[-1]) == (0, "1 skipped, 1 waiting")

    jobs.write_text(jobs.read_text() + "stages = 1")
    taken = hloflow("batch", jobs)
    assert taken.code == 2 and "--overwrite" in taken.err and "1 failed" in taken.out


def test_mistake_in_the_last_job_stops_the_batch_before_the_first_runs(hloflow, example, tmp_path):
    job = f"[[job]]\nsource = '{example}'\n"
    (tmp_path / "jobs.toml").write_text(f"{job}dest = 'a'\n{job}dest = 'b'\ntarget = 'tpu:v5'")
    refused = hloflow("batch", tmp_path / "jobs.toml")
    assert refused.code == 2 and "job 2" in refused.err and "Did you mean tpu:" in refused.err
    assert not (tmp_path / "a").exists()


def test_job_exports_its_bundle_and_makes_again_only_an_export_that_is_gone(
    cluster, hloflow, example, tmp_path
):
    jobs, module = tmp_path / "jobs.toml", tmp_path / "out" / "mlp.mlirbc"
    export = "[[job.export]]\nto = 'stablehlo'\ndest = 'out/{stem}.mlirbc'\noptimize = true"
    jobs.write_text(f"[[job]]\nsource = '{example}'\ndest = 'bundle'\n{export}")
    (first,) = hloflow("batch", jobs, "--scheduler", cluster, "--json").json["jobs"]
    assert [(e["dest"], e["validation"]) for e in first["exports"]] == [(str(module), "passed")]
    assert hloflow("batch", jobs).out.splitlines()[-1] == "1 skipped"
    module.unlink()
    assert hloflow("batch", jobs, "--scheduler", cluster).code == 0 and module.exists()


@pytest.mark.slow
def test_workers_stream_a_jobs_hugging_face_folder(cluster, hloflow, llama, tmp_path):
    export = "[[job.export]]\nto = 'huggingface'\ndest = 'serving'"
    jobs = tmp_path / "jobs.toml"
    jobs.write_text(f"[[job]]\nsource = '{llama}'\ndest = 'bundle'\nseq_len = 16\n{export}")
    (job,) = hloflow("batch", jobs, "--scheduler", cluster, "--json").json["jobs"]
    assert [each["validation"] for each in job["exports"]] == ["passed"]
    assert (tmp_path / "serving" / "model.safetensors.index.json").exists()
    assert hloflow("batch", jobs).out.splitlines()[-1] == "1 skipped"


def test_job_is_started_again_while_the_server_is_busy(monkeypatch):
    monkeypatch.setattr(batching.artifacts, "watched", lambda: True)

    def answering(*statuses):
        request = httpx.Request("POST", "http://127.0.0.1/api/task_runs/")
        answers = (httpx.Response(status, request=request) for status in statuses)
        return batching._child_run(lambda: next(answers).raise_for_status().status_code)

    assert answering(503, 503, 201) == 201
    with pytest.raises(InputError, match="keeps answering HTTP 503"):
        answering(503, 503, 503, 201)
    with pytest.raises(httpx.HTTPStatusError):
        answering(404, 201)


@pytest.mark.parametrize("against", [False, True], ids=["stored values", "source"])
@pytest.mark.slow
def test_validate_flow_runs_no_stored_machine_code_when_told_not_to(
    against, cluster, example, tmp_path
):
    convert_directly(example, tmp_path / "b")
    asked = {"bundle": str(tmp_path / "b"), "against": str(example) * against, "scheduler": cluster}
    (usual,), (careful,) = validate(**asked), validate(**asked, no_executables=True)
    assert usual.executables_run and not careful.executables_run and careful.status == "passed"


def test_one_bad_bundle_does_not_keep_the_next_from_being_validated(
    cluster, example, tmp_path, monkeypatch
):
    for name in "ab":
        convert_directly(example, tmp_path / name)
    next((tmp_path / "a" / "programs").iterdir()).write_bytes(b"damaged")
    shown = []
    monkeypatch.setattr(artifacts, "artifact", lambda key, url, *_: shown.append(url))
    with pytest.raises(IntegrityError):
        validate(str(tmp_path / "*"), scheduler=cluster)
    assert shown == [str(tmp_path / "b")]


@pytest.mark.slow
def test_validate_flow_runs_only_the_machine_code_that_a_key_vouches_for(
    cluster, example, keys, tmp_path
):
    jobs, ours = tmp_path / "jobs.toml", keys["ours"]
    job = f"[[job]]\nsource = '{example}'\n"
    jobs.write_text(f"{job}dest = 'out/signed'\nsign = '{ours.private}'\n{job}dest = 'out/plain'")
    convert_directly(example, tmp_path / "out/signed", sign=ours.private)
    shutil.copytree(tmp_path / "out/signed", tmp_path / "out/plain")
    (tmp_path / "out/plain/model.sig").unlink()
    asked = {"bundle": str(tmp_path / "out/*"), "scheduler": cluster}
    plain, signed = validate(**asked, signed_by_jobs=str(jobs))
    assert signed.executables_run and not plain.executables_run
    with pytest.raises(IntegrityError, match="plain isn't signed"):
        validate(**asked, key=str(ours.public))
    shutil.copytree(tmp_path / "out/plain", tmp_path / "out/other")
    with pytest.raises(IntegrityError, match="other isn't signed"):
        validate(**asked, signed_by_jobs=str(jobs))


@pytest.mark.slow
def test_validate_flow_takes_a_hub_name_as_the_command_does(server, llama, llama_bundle, tmp_path):
    # In a process of its own, whose workers start after the environment has named our hub.
    call = f"validate({str(llama_bundle)!r}, against={NAME!r})[0].weights_compared"
    words = [sys.executable, "-c", f"from hloflow.flows import validate; print({call})"]
    with serving(llama, tmp_path / "cache"):
        said = subprocess.check_output(words, env=os.environ | server, cwd=tmp_path, timeout=600)
    assert int(said.split()[-1]) == len(Bundle.open(llama_bundle).manifest.weights)
