"""The commands around `--quantize`, on a real cluster."""

import os
import shutil

import pytest

from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from tests.pipeline import reseal
from tests.tokenizer import save_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]

FIGURES = {"mean_kl", "p99_kl", "top1", "perplexity", "source_perplexity", "tokens"}
JOBS = """
[defaults]
quantize = "int4"
group_size = 16
unquantized = ["lm_head"]
calibration_text = "calibration.txt"
seq_len = 32
max_kl = 0.25

[[job]]
source = "./m"
dest = "out/b"
"""


@pytest.fixture
def source(llama, tmp_path):
    save_tokenizer(folder := shutil.copytree(llama, tmp_path / "m"))
    return folder


def test_a_job_file_and_every_command_that_follows(
    cluster, source, llama_bundle, hloflow, tmp_path
):
    (tmp_path / "jobs.toml").write_text(JOBS)
    (text := tmp_path / "calibration.txt").write_text(
        "Words to calibrate with, and some more. " * 9
    )
    assert hloflow("batch", tmp_path / "jobs.toml").code == 0
    dest = tmp_path / "out/b"
    shown = hloflow("inspect", dest, "--json").json
    assert shown["quality"].keys() >= FIGURES and shown["quality"]["max_kl"] == 0.25
    assert "tokens of the built-in text" in hloflow("inspect", dest).out
    again = hloflow("validate", dest, "--against", source, "--json").json
    assert again["quality"] == shown["quality"]
    assert hloflow("export", dest, tmp_path / "e.mlir", "--to", "stablehlo").code == 0

    differs = hloflow("diff", llama_bundle, dest, "--json").json
    assert {"quantize", "group_size", "max_kl"} < {each["name"] for each in differs["options"]}
    up = next(each for each in differs["weights"] if each["name"].endswith("0.mlp.up_proj.weight"))
    assert 0.02 < up["distance"] < 0.2

    assert hloflow("reproduce", dest, "--workers", "1").code == 0
    made = Bundle.open(dest).manifest.quantised
    reseal(Bundle.open(dest), quantised=made.replace(cpu="another kind"))
    text.write_text("Other words altogether, which move a few codes. " * 9)
    refused = hloflow("reproduce", dest)
    assert refused.code == 3 and "calibration_text" in refused.err and "kind of CPU" in refused.err


def test_into_a_bucket_only_if_the_gate_lets_it(client, source, hloflow, s3):
    from hloflow.flows import validate

    # The commands join the cluster that these tests share, which is older than the credentials.
    client.run(lambda variables: os.environ.update(variables), s3.environment)
    dest, asked = f"{s3.url}/small", ("--quantize", "int8", "--seq-len", "32", "--json")
    refused = hloflow("convert", source, dest, "--max-kl", "1e-8", *asked)
    assert refused.code == 3 and refused.json["quality"].keys() >= FIGURES
    assert not files.list_files(dest)
    quality = hloflow("convert", source, dest, *asked).json["quality"]
    assert quality["mean_kl"] == refused.json["quality"]["mean_kl"]
    assert not any(path.startswith(".hloflow") for path in files.list_files(dest))
    assert validate(dest, str(source))[0].quality.mean_kl == quality["mean_kl"]
