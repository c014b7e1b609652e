"""A job's identity is what it reads: no less, and no more."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from hloflow.tasks.steps.publish import freshness
from tests.adapters import save_adapter
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, job_for
from tests.tokenizer import save_tokenizer

QUICK = {"seq_len": 16, "no_validate": True, "target": "none"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_converted_again_when_its_base_is_replaced(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    save_adapter(base, tmp_path / "adapter")
    options = {**QUICK, "forward_only": True, "overwrite": True}
    convert_directly(tmp_path / "adapter", tmp_path / "b", **options)
    assert convert_directly(tmp_path / "adapter", tmp_path / "b", **options).up_to_date
    before = load(tmp_path / "b").weights["model.norm.weight"].read().copy()
    tiny_checkpoint(base, dtype="bfloat16", seed=1)
    assert not convert_directly(tmp_path / "adapter", tmp_path / "b", **options).up_to_date
    assert (load(tmp_path / "b").weights["model.norm.weight"].read() != before).any()
    statement = json.loads((tmp_path / "b" / "reports" / "provenance.json").read_text())
    read = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    assert {"base/model.safetensors", "source/adapter_config.json"} <= {f["name"] for f in read}


def test_a_log_and_the_next_checkpoint_beside_a_model_are_no_change_to_it(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "m")

    def meanwhile(model):
        (source / "convert.log").write_text("read")
        shutil.copytree(llama, source / "checkpoint-900")
        return model

    assert not convert_directly(source, tmp_path / "b", tamper=meanwhile, **QUICK).up_to_date
    (source / "convert.log").write_text("again")
    assert freshness.done_by_fingerprint(job_for(source, **QUICK), str(tmp_path / "b"))


def test_a_config_that_changes_meanwhile_still_is(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "m")

    def meanwhile(model):
        (source / "generation_config.json").write_text('{"eos_token_id": 7}')
        return model

    with pytest.raises(InputError, match="changed while"):
        convert_directly(source, tmp_path / "b", tamper=meanwhile, **QUICK)


def noticed(folder, source, **options):
    """The files of `folder` whose change alters the job's fingerprint."""
    job, found = job_for(source, **options), set()
    for path in sorted(p for p in folder.rglob("*") if p.is_file()):
        before = job.fingerprint("/nowhere")
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))
        found |= {str(path.relative_to(folder))} if job.fingerprint("/nowhere") != before else set()
    return found


@pytest.mark.parametrize("named", ["", "model.safetensors.index.json"])
def test_every_file_of_a_fine_tune_counts_and_no_other(llama, tmp_path, named):
    tuned = tiny_checkpoint(tmp_path, dtype="bfloat16", max_shard_size="30KB")
    save_tokenizer(tuned)
    read = {path.name for path in tuned.iterdir()}
    for name in ("README.md", "optimizer.pt", "trainer_state.json", "consolidated.safetensors"):
        (tuned / name).write_text("{}")
    assert noticed(tuned, llama, checkpoint=tuned / named) == read


@pytest.mark.parametrize("named", ["", "w.safetensors.index.json"])
def test_the_shards_of_an_exports_checkpoint_count_and_a_log_does_not(example, tmp_path, named):
    save_file({"w": np.ones(3)}, tmp_path / "w-1.safetensors")
    (tmp_path / "w.safetensors.index.json").write_text('{"weight_map": {"w": "w-1.safetensors"}}')
    (tmp_path / "train.log").write_text("step 1")
    assert noticed(tmp_path, example, checkpoint=tmp_path / named) == {
        "w-1.safetensors",
        "w.safetensors.index.json",
    }


def test_a_copy_of_the_source_is_compared_only_once(example, tmp_path):
    convert_directly(example, tmp_path / "b", **QUICK)
    job, dest = job_for(shutil.copy(example, tmp_path / "copy"), **QUICK), str(tmp_path / "b")
    assert not freshness.done_by_fingerprint(job, dest)
    assert convert_directly(job.source, dest, **QUICK).up_to_date
    assert freshness.done_by_fingerprint(job, dest)
    (tmp_path / "copy").write_text(example.read_text().replace("tanh", "sine"))
    assert not freshness.done_by_fingerprint(job, dest)
