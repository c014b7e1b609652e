"""MKL's race strikes about one process in a thousand, so these test what rules it out."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hloflow.tasks.base.locate import factory
from tests.tasks.base.process.first_sizes import FirstSizes

FIRST_SIZES = """
import importlib, json, sys, torch
from tests.tasks.base.process.first_sizes import FirstSizes
with FirstSizes() as first:
    importlib.import_module(sys.argv[1])
print(json.dumps(first.sizes))
"""


def assert_settled(sizes):
    header = Path(torch.__file__).parent / "include/ATen/cpu/vml.h"
    names = re.findall(r"(?m)^IMPLEMENT_VML_MKL\((\w+),", header.read_text())
    assert "cos" in names
    calls = [f"{name} torch.{dtype}" for name in names for dtype in ("float32", "float64")]
    assert {call: sizes.get(call) for call in calls} == dict.fromkeys(calls, 1)


def test_factory_computes_only_after_each_kernel_was_chosen_on_one_thread(tmp_path):
    path = tmp_path / "tables.py"
    path.write_text("import torch\ndef build(): return torch.ones(9000).cos()")
    with FirstSizes() as first, factory.called(str(path), "tables:build"):
        assert_settled(first.sizes)


@pytest.mark.parametrize(
    "module",
    [
        "reference.huggingface.loader",
        pytest.param("read.huggingface.export", marks=pytest.mark.slow),
        pytest.param("calling.torch_model", marks=pytest.mark.slow),
    ],
)
def test_so_does_whatever_runs_a_model(module):
    words = [sys.executable, "-c", FIRST_SIZES, f"hloflow.tasks.sources.{module}"]
    assert_settled(json.loads(subprocess.check_output(words, cwd=Path(__file__).parents[4])))
