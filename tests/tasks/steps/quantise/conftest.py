import shutil

import pytest

from tests.pipeline import convert_directly
from tests.tasks.steps.quantise.options import SMALL
from tests.tokenizer import save_tokenizer


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    (folder / "eval.txt").write_text("We pack a model smaller, and then ask what that has cost it.")
    (folder / "calibration.txt").write_text(" ".join(f"line {n * n} of many" for n in range(40)))
    return {"eval_text": folder / "eval.txt", "calibration_text": folder / "calibration.txt"}


@pytest.fixture(scope="session")
def source(llama, tmp_path_factory):
    save_tokenizer(folder := shutil.copytree(llama, tmp_path_factory.mktemp("quantise") / "m"))
    return folder


@pytest.fixture(scope="session")
def int4(source, texts, tmp_path_factory):
    """Tests must not change it."""
    dest = tmp_path_factory.mktemp("int4") / "bundle"
    convert_directly(source, dest, quantize="int4", unquantized=["*.1.mlp.*"], **texts, **SMALL)
    return dest
