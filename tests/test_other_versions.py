"""Bundles pass between this environment and that of OTHER_PYTHON, which has other versions."""

import json
import os
import subprocess
import sys

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.paths import ROOT

OTHER = os.environ.get("OTHER_PYTHON")
pytestmark = pytest.mark.skipif(not OTHER, reason="OTHER_PYTHON names no other environment")

CONVERT = """
import sys
from tests.pipeline import convert_directly

source, example, folder = sys.argv[1:]
convert_directly(source, f"{folder}/decoder", seq_len=16)
convert_directly(f"{folder}/decoder", f"{folder}/split", tensor_parallel=2)
convert_directly(example, f"{folder}/export")
"""


@pytest.mark.parametrize("made_here", [True, False])
def test_a_bundle_of_one_set_validates_on_the_other(tmp_path, example, made_here):
    maker, user = (sys.executable, OTHER) if made_here else (OTHER, sys.executable)
    source = tiny_checkpoint(tmp_path / "m", layers=1, dtype="bfloat16")
    subprocess.run([maker, "-c", CONVERT, source, example, tmp_path], cwd=ROOT, check=True)
    for name in ("decoder", "split", "export"):
        words = [user, "-m", "hloflow.cli", "validate", tmp_path / name, "--json"]
        report = json.loads(subprocess.run(words, capture_output=True).stdout)
        assert report.get("status") == "passed", report
        assert report["executables_passed_over"] and not report["executables_run"]
