import contextlib
import runpy
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from hloflow.spec.options import Options
from tests.pipeline import convert_directly


def test_help_imports_nothing_heavy_and_shows_every_option():
    script = (
        "import sys; from hloflow.cli.main import main; main(['convert', '--help'])\n"
        "assert not {'numpy', 'jax', 'torch', 'prefect', 'dask'} & set(sys.modules)"
    )
    text = subprocess.check_output([sys.executable, "-c", script], text=True)
    flagged = Options.model_fields.keys() - {"second_checkpoint"}  # It is --checkpoint again.
    assert all("--" + name.replace("_", "-") in text for name in flagged)


def test_finished_job_is_answered_without_slow_imports(example, tmp_path):
    convert_directly(example, tmp_path / "b")
    script = (
        "import sys; from hloflow.cli.main import main; assert main(sys.argv[1:]) == 0\n"
        "assert not {'ml_dtypes', 'jax', 'torch', 'prefect', 'dask'} & set(sys.modules)"
    )
    words = [sys.executable, "-c", script, "convert", example, tmp_path / "b"]
    assert "is up to date" in subprocess.check_output(words, text=True)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_example_runs_to_its_own_functions_results(suffix, example, tmp_path, hloflow):
    convert_directly(example, tmp_path / "b")
    x = np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16)
    np.savez(tmp_path / "in.npz", arg0=x)
    out = tmp_path / f"out{suffix}"
    assert hloflow("run", tmp_path / "b", "--inputs", tmp_path / "in.npz", "--out", out).code == 0
    ours = (np.load if suffix == ".npz" else load_file)(out)["out0"]
    np.testing.assert_allclose(
        ours, runpy.run_path(example.with_suffix(".py"))["mlp"](x), atol=1e-6
    )


def test_npz_output_is_widened(llama_bundle, tmp_path, hloflow):
    np.savez(tmp_path / "in.npz", input_ids=np.zeros((1, 16), "int32"))
    hloflow("run", llama_bundle, "--inputs", tmp_path / "in.npz", "--out", tmp_path / "o.npz")
    assert np.load(tmp_path / "o.npz")["logits"].dtype == np.float32


def test_inspect_has_the_documented_fields_for_a_bundle_and_its_source(
    llama, llama_bundle, hloflow
):
    bundle = hloflow("inspect", llama_bundle, "--json").json
    source = hloflow("inspect", llama, "--seq-len", 16, "--json").json
    assert bundle["functions"] == source["functions"]
    logits = bundle["functions"]["forward"]["outputs"][0]
    assert (logits["name"], logits["dtype"], logits["shape"]) == ("logits", "bfloat16", [1, 16, 96])
    assert bundle["weights"]["model.norm.weight"]["shape"] == [32]
    assert all((llama_bundle / e["path"]).is_file() for e in bundle["executables"])
    assert bundle["validation"]["status"] == "passed"
    assert "model.layers.0 to model.layers.2" in hloflow("inspect", llama_bundle).out


@pytest.mark.parametrize(("pattern", "count"), [([], 31), (["*.1.mlp.*"], 3), (["q_proj"], 3)])
def test_inspect_lists_weights_by_pattern(pattern, count, llama_bundle, hloflow):
    assert len(hloflow("inspect", llama_bundle, "--weights", *pattern).out.splitlines()) == count


def test_plan_needs_only_a_config(llama, tmp_path, hloflow):
    shutil.copy(llama / "config.json", tmp_path)
    plan = hloflow("plan", tmp_path, "--target", "cpu", "--target", "tpu:v5e", "--json").json
    assert len(plan["compile_jobs"]) == 12 and plan["memory"]["total_bytes"] > 0
    assert (
        "12 executables for cpu, tpu:v5e"
        in hloflow("plan", tmp_path, "--target", "cpu", "--target", "tpu:v5e").out
    )
    assert hloflow("plan", tmp_path, "--memory-limit", "100MB").code == 4


def test_validate_names_a_damaged_weight(llama_bundle, tmp_path, hloflow):
    assert hloflow("validate", llama_bundle, "--json").json["status"] == "passed"
    shard = next(shutil.copytree(llama_bundle, tmp_path / "b").rglob("*.safetensors"))
    at = hloflow("inspect", llama_bundle, "--json").json["weights"]["lm_head.weight"]["offset"]
    shard.write_bytes(shard.read_bytes()[:at] + b"\0\0" + shard.read_bytes()[at + 2 :])
    outcome = hloflow("validate", tmp_path / "b", "--json")
    assert (outcome.code, outcome.json["status"], outcome.json["first_failure"]) == (
        3,
        "failed",
        "lm_head.weight",
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("convert nowhere/model.mlir out", "doesn't exist"),
        ("convert {example} out --target tpu:v5", "Did you mean tpu:v5"),
        ("convert {example} out --stages 0", "--stages can't be 0"),
        ("convert {example} out --memory-limit lots", "like 4GiB"),
        ("convert {example} out --store hdf5", "'safetensors' or 'zarr'"),
        ("convert {example} {example}", "is a file"),
        ("convert {example} ftp://host/x", "aren't supported"),
        ("convert {example}", "DEST"),
        ("plan {example} --sages 2", "--stages"),
        ("verify .", "isn't a bundle"),
        ("run {bundle} --out o.txt", ".safetensors or .npz"),
        ("run {bundle} --inputs {example} --out o.npz", "can't read arrays"),
        ("run {bundle} --out o.npz --function decod", "no function decod"),
        ("validate {bundle} --target cuda:h100", "has no cuda:h100 device"),
    ],
)
def test_mistake_is_exit_2_with_one_message(
    words, message, example, llama_bundle, tmp_path, monkeypatch, hloflow
):
    monkeypatch.chdir(tmp_path)
    outcome = hloflow(
        *(w.format(example=example, bundle=llama_bundle) for w in words.split()), "--json"
    )
    assert outcome.code == 2 and message in outcome.json["error"]
    assert outcome.err.count("error:") == 1 and "Traceback" not in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n" + bytes(99), b"hello", "half"])
def test_empty_foreign_or_truncated_source_is_exit_2(content, example, tmp_path, hloflow):
    (tmp_path / "m.mlir").write_bytes(example.read_bytes()[:3000] if content == "half" else content)
    outcome = hloflow("plan", tmp_path / "m.mlir")
    assert outcome.code == 2 and "m.mlir" in outcome.err and "Traceback" not in outcome.err


def test_cache_is_shown_and_pruned_but_foreign_files_stay(example, tmp_path, empty_cache, hloflow):
    convert_directly(example, tmp_path / "b")
    (empty_cache / "mine.txt").write_text("")
    size = hloflow("cache", "--json").json["bytes"]
    assert hloflow("cache", "prune", "--older-than", 1, "--json").json["bytes"] == size > 0
    assert hloflow("cache", "prune", "--json").json["removed_bytes"] == size
    assert [path.name for path in empty_cache.rglob("*") if path.is_file()] == ["mine.txt"]


def test_ctrl_c_that_a_library_hides_is_still_an_interruption(hloflow, llama_bundle, monkeypatch):
    def hiding(*_):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        raise RuntimeError("as pydantic's serialiser does")

    monkeypatch.setattr("hloflow.storage.bundle.reader.Bundle.verify", hiding)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    outcome = hloflow("verify", llama_bundle)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert outcome.code == 130 and "Traceback" not in outcome.err
