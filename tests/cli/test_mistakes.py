"""What new users get wrong first. Each gets exit 2 and what to do, and changes nothing."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import typer

from hloflow.cli.commands import app
from tests.paths import BUNDLES
from tests.pipeline import tree

MISTAKES = {
    "convert mlp.mlr out": "Pass a StableHLO file, a checkpoint's folder",
    "convert mlp.mlir": "See `hloflow convert --help`",
    "convert mlp.mlir out --target h100": "Did you mean cuda:h100?",
    "convert mlp.mlir out --dtype float8": "it should be 'bf16', 'f16' or 'f32'",
    "convert mlp.mlir out --seqlen 12": "--seq-len",
    "convert mlp.mlir out --memory-limit lots": "write it like 4GiB",
    "convert mlp.mlir out --batch 1 --batch=8": "gives --batch twice",
    "convert mlp.mlir out --input-shape a=1x2 --input-shape a=2x2": "gives a twice",
    "convert mlp.mlir out --label a=1 --label a=2": "gives a twice",
    "run llama --inputs long.npz --out a.npz --out b.npz": "gives --out twice",
    "convert mlp.mlir .": "Choose a new or empty folder",
    "covert mlp.mlir out": "Did you mean 'convert'?",
    "run mlp.mlir --inputs long.npz --out out.npz": "Pass the DEST of a finished",
    "run llama --inputs long.npz --out out.npz": "with --seq-len 30 or more",
    "run llama --inputs misnamed.npz --out out.npz": "The inputs are: input_ids",
    "generate llama --prompt hi": "tokenizer.save_pretrained",
    "validate llama --target cuda:b200": "leave the target out to use the CPU",
    "export llama out --to onnx": "it should be 'huggingface', 'savedmodel'",
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistake_is_answered_with_what_to_do(words, example, hloflow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(example, tmp_path)
    shutil.copytree(BUNDLES / "v1-safetensors", "llama")
    np.savez("long.npz", input_ids=np.ones((1, 30), int))
    np.savez("misnamed.npz", tokens=np.ones((1, 8), int))
    before, outcome = tree(tmp_path), hloflow(*words.split())
    assert outcome.code == 2 and MISTAKES[words] in outcome.err and "Traceback" not in outcome.err
    assert tree(tmp_path) == before


def test_a_flag_may_be_given_the_same_value_twice(example, hloflow):
    assert hloflow("inspect", example, "--batch", 1, "--batch", 1, "--json", "--json").code == 0


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_has_help_and_is_described_whole(name, hloflow):
    assert f"Usage: hloflow {name}" in hloflow(name, "--help").out
    assert "...\n" not in hloflow("--help").out.partition("Commands:")[2]


def test_name_that_the_locale_cannot_spell_is_explained(command, tmp_path):
    (tmp_path / "j.toml").write_text('[[job]]\nsource = "zoë/*"\ndest = "{name}"', "utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = [*command, "batch", tmp_path / "j.toml"]
    done = subprocess.run(words, env=ascii_only, capture_output=True, text=True)
    assert done.returncode == 2 and "PYTHONUTF8=1" in done.stderr
