import functools

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.operations.export.huggingface.stock import QUICK, WIDE
from tests.tokenizer import save_tokenizer


@pytest.fixture(scope="session")
def wide_source(tmp_path_factory):
    """Its rows are whole groups, and its embeddings are tied. Tests must not change it."""
    folder = tmp_path_factory.mktemp("wide")
    save_tokenizer(tiny_checkpoint(folder, dtype="bfloat16", tie_word_embeddings=True, **WIDE))
    return folder


@pytest.fixture(scope="session")
def quantised(wide_source, tmp_path_factory):
    """Its bundle in a scheme. Tests must not change it."""

    @functools.cache
    def bundle(scheme):
        dest = tmp_path_factory.mktemp(scheme) / "bundle"
        convert_directly(wide_source, dest, quantize=scheme, max_kl=9, **QUICK)
        return dest

    return bundle
