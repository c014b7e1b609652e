"""A file that can't be what it is given as is refused before it is read or used."""

import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.spec.sizes import GIB


@pytest.mark.parametrize("given", ["a job file", "--messages", "--mapping", "a file of settings"])
def test_huge_file_is_not_read(given, example, mlp_bundle, hloflow, tmp_path):
    (huge := tmp_path / "config.json").touch()
    os.truncate(huge, GIB)
    save_file({"w": np.ones(2, "float32")}, weights := tmp_path / "model.safetensors")
    words = {
        "a job file": ["batch", huge],
        "--messages": ["generate", mlp_bundle, "--messages", huge],
        "--mapping": ["plan", example, "--checkpoint", weights, "--mapping", huge],
        "a file of settings": ["plan", tmp_path],
    }
    refused = hloflow(*words[given])
    assert refused.code == 2 and f"too large for {given}" in refused.err


def test_endless_file_is_read_only_up_to_the_limit(mlp_bundle, hloflow):
    assert "too large" in hloflow("generate", mlp_bundle, "--messages", "/dev/zero").err


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("--eval-text", None, "doesn't exist"),
        ("--eval-text", "", "has no text"),
        ("--eval-text", "Some words.", "language model"),
        ("--sign", "no key", "isn't a private key"),
    ],
)
def test_plan_refuses_what_convert_would(flag, content, cause, example, hloflow, tmp_path):
    if content is not None:
        (tmp_path / "file").write_text(content)
    refused = hloflow("plan", example, flag, tmp_path / "file")
    assert refused.code == 2 and cause in refused.err
