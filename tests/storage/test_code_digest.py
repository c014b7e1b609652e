import os
import shutil
import subprocess
import sys

import pytest

from tests.paths import ROOT

KEYS = """
import sys
from hloflow.runtime.compile_cache import CacheEntry
from hloflow.runtime.targets.target import CPU
from hloflow.spec.options import Options
from hloflow.tasks.sources.read.huggingface.export_cache import TraceInputs, cache_key
print(CacheEntry.of(None, b"program", CPU, "full").key)
print(cache_key(TraceInputs({}, None, None, None), Options()))
assert not {"jax", "torch"} & set(sys.modules)
"""


def keys(folder, edited=None):
    """The keys of an executable and an export, from a copy of the source with one file edited."""
    for layer in ("tasks", "runtime", "ir", "storage", "spec"):
        shutil.copytree(ROOT / layer, folder / "hloflow" / layer)
    if edited:
        path = folder / "hloflow" / edited
        path.write_text(path.read_text() + "EDITED = True\n")
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.check_output([sys.executable, "-c", KEYS], env=environment).split()


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    return keys(tmp_path_factory.mktemp("unedited"))


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("ir/rewrite/one_token.py", [True, True]),
        ("tasks/sources/read/torch/lowering/products.py", [False, True]),
        ("tasks/operations/markdown.py", [False, False]),
    ],
)
def test_cache_keys_follow_the_code_that_decides_the_result(edited, changed, unedited, tmp_path):
    assert [a != b for a, b in zip(keys(tmp_path, edited), unedited, strict=True)] == changed
