"""A compressed source that is refused leaves nothing in the cache."""

import gzip

import pytest

from hloflow.spec.errors import InputError
from tests.exports import read_model
from tests.pipeline import tree


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (bytes(8 << 20), "isn't a StableHLO module"),
        (b"module { nonsense }", "line 1"),
        ("module { nonsense }".encode("utf-16"), "line 1"),
        ("module { }".encode("utf-16")[:-1], "truncated or damaged UTF-16"),
    ],
    ids=["no module", "bad module", "bad module in UTF-16", "half a character"],
)
def test_refused_gzip_leaves_nothing_in_the_cache(tmp_path, content, cause):
    (tmp_path / "m.gz").write_bytes(gzip.compress(content, 1))
    with pytest.raises(InputError, match=cause):
        read_model(tmp_path / "m.gz")
    assert not tree(tmp_path, "cache")


def test_gzip_of_no_module_is_refused_before_the_rest_is_unpacked(tmp_path):
    (tmp_path / "m.gz").write_bytes(gzip.compress(bytes(32 << 20), 1)[:-100])
    with pytest.raises(InputError, match="isn't a StableHLO module"):
        read_model(tmp_path / "m.gz")
