import pytest

from hloflow.spec.options import Options
from hloflow.tasks.base.process.memory import sized_for


@pytest.mark.parametrize(
    ("source", "options", "workers"),
    [
        ("m.mlir", {}, 1),
        ("m.mlir", {"checkpoint": "w.npz", "mapping": "names.json"}, 1),
        ("m.mlir", {"workers": 3}, 3),
        ("m.mlir", {"scheduler": "tls://head:8786"}, None),
        ("m.mlir", {"target": ["cpu", "tpu:v5e"]}, None),
        ("m.mlir", {"checkpoint": "large"}, None),
        ("m.mlir", {"checkpoint": "w.safetensors.index.json"}, None),
        ("m.mlir", {"checkpoint": "s3://bucket/w.npz"}, None),
        ("large", {}, None),
        ("model.py", {}, None),
        (".", {}, None),
    ],
)
def test_only_a_plainly_small_job_is_given_one_worker(
    source, options, workers, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("m.mlir", "w.npz", "names.json", "w.safetensors.index.json", "model.py"):
        (tmp_path / name).touch()
    (tmp_path / "large").write_bytes(bytes(1 << 20))
    assert sized_for(source, Options(**options)).workers == workers
