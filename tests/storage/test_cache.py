import gzip
import stat

import pytest

from hloflow.storage.cache import Cache
from tests.pipeline import plan_for


def others_may_enter(folder):
    return bool(folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


def test_new_cache_is_private_whatever_writes_first(empty_cache, example, tmp_path):
    (source := tmp_path / "m.mlir.gz").write_bytes(gzip.compress(example.read_bytes()))
    plan_for(source)
    assert list(empty_cache.glob("unpacked/*")) and not others_may_enter(empty_cache)


@pytest.mark.parametrize(("mode", "shared"), [(0o755, False), (0o1777, False), (0o2770, True)])
def test_folder_that_the_user_made_is_shared_only_if_a_group_may_write(mode, shared, tmp_path):
    tmp_path.chmod(mode)
    Cache(str(tmp_path)).put("exports", "0" * 64, b"weights")
    assert others_may_enter(tmp_path / "exports") == shared
    assert stat.S_IMODE(tmp_path.stat().st_mode) == mode
