import hashlib
import json
import shutil

import pytest

from hloflow.spec.credentials import redact
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.job import Job
from hloflow.tasks.operations.audit.difference import job_to_rebuild
from hloflow.tasks.steps.publish import provenance
from tests.pipeline import convert_directly, job_for


def test_statement_has_the_sources_digests_the_options_and_the_versions(llama, llama_bundle):
    statement = json.loads((llama_bundle / "reports/provenance.json").read_text())
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    build = statement["predicate"]["buildDefinition"]
    digests = {each["name"]: each["digest"].get("sha256") for each in build["resolvedDependencies"]}
    for path in llama.iterdir():
        assert digests[f"source/{path.name}"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert build["externalParameters"]["options"]["seq_len"] == 16
    assert {"hloflow", "jaxlib"} <= statement["predicate"]["runDetails"]["builder"][
        "version"
    ].keys()
    assert any(each["name"].endswith(".safetensors") for each in statement["subject"])


def test_large_files_are_hashed_on_request_each_in_a_task_of_its_own(llama, monkeypatch):
    monkeypatch.setattr(provenance, "HASHED_BYTES", 10_000)
    (group,) = provenance.source_groups(job_for(llama), "/none")
    assert [file.name for file in group if not file.hashed] == ["source/model.safetensors"]
    _, (large,) = provenance.source_groups(job_for(llama, hash_sources=True), "/none")
    assert large.hashed and large.name == "source/model.safetensors"


def test_hub_source_is_recorded_by_its_commit():
    hub_file = provenance.FileInfo(f"hf://org/name@{'a' * 40}", 0, "a" * 40)
    (described,) = provenance.describe_sources([provenance.SourceFile("source", hub_file, True)])
    assert described["digest"] == {"gitCommit": "a" * 40}


def test_diff_names_the_weight_the_programs_and_the_options(hloflow, example, tmp_path):
    changed = tmp_path / "changed.mlir"
    changed.write_text(example.read_text().replace("-0.667687297", "-0.5"))
    plain = {"target": "none", "no_validate": True}
    convert_directly(example, tmp_path / "a", **plain)
    convert_directly(changed, tmp_path / "b", store="zarr", **plain)
    convert_directly(example, tmp_path / "c", stages=1, **plain)
    assert hloflow("diff", tmp_path / "a", tmp_path / "a", "--json").json["identical"]
    found = hloflow("diff", tmp_path / "a", tmp_path / "b", "--json").json
    ours, theirs = (Bundle.open(tmp_path / name).weights for name in "ab")
    really = [name for name in ours if (ours[name].read() != theirs[name].read()).any()]
    assert [each["name"] for each in found["weights"]] == really and len(really) == 1
    assert not found["programs"] and [each["name"] for each in found["sources"]] == ["source"]
    assert '"safetensors" -> "zarr"' in hloflow("diff", tmp_path / "a", tmp_path / "b").out
    found = hloflow("diff", tmp_path / "a", tmp_path / "c", "--json").json
    assert found["programs"] and not found["weights"] and found["options"][0]["name"] == "stages"


def test_a_record_cannot_grant_trust_or_choose_a_cluster(llama_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(llama_bundle, tmp_path / "b"))
    bundle.manifest.job.options.update(scheduler="tcp://127.0.0.1:1", trust_remote_code=True)
    with pytest.raises(InputError, match="--trust-remote-code"):
        job_to_rebuild(bundle, None, Options())
    _, options = job_to_rebuild(bundle, None, Options(trust_remote_code=True))
    assert (options.scheduler, options.seq_len) == (None, 16)


@pytest.mark.parametrize(
    "url",
    [
        "s3://AKIA:hunter2/x+y@bucket/model",
        "az://container/model?sv=1&sig=hunter2",
        "s3://bucket/model?X-Amz-Signature=hunter2",
        "https://hunter2@127.0.0.1/model",
    ],
)
def test_location_with_credentials_is_refused_without_repeating_them(url, example, hloflow):
    for words in ((url, "out"), (example, url), (example, "out", "--checkpoint", url)):
        refused = hloflow("convert", *words, "--json")
        assert refused.code == 2 and "holds credentials" in refused.err
        assert "hunter2" not in refused.out + refused.err
    with pytest.raises(InputError, match="holds credentials"):
        Job.prepare(url, Options())


def test_secret_variables_are_struck_out_and_ordinary_locations_are_not(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    assert str(InputError("bad header: Bearer hf_abcdefgh")) == "bad header: Bearer ***"
    for plain in ("hf://org/name@main", "az://box@account/x", "tcp://127.0.0.1:8786", "s3://b/a?"):
        assert redact(plain) == plain
