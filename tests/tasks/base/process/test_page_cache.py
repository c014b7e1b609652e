import pytest

from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import local
from hloflow.tasks.base.process import page_cache
from tests.pipeline import convert_directly, plan_for


@pytest.mark.parametrize(("times_the_weights", "evicts"), [(2, True), (3, False)])
def test_shards_are_evicted_only_if_both_do_not_fit(
    times_the_weights, evicts, example, tmp_path, monkeypatch
):
    memory, evicted, evict = times_the_weights * plan_for(example).weight_bytes, [], local.evict
    monkeypatch.setattr(page_cache, "total_bytes", lambda: memory)
    monkeypatch.setattr(page_cache, "_SURELY_FITS", 0)
    monkeypatch.setattr(local, "evict", lambda path: evicted.append(path) or evict(path))
    convert_directly(example, tmp_path / "b")
    assert evicted == [str(path) for path in tmp_path.glob("b/weights/*.safetensors") if evicts]
    Bundle.open(tmp_path / "b").verify()
