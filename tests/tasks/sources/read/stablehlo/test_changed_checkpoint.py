"""A job notices a change to any file of an export's checkpoint."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from tests.pipeline import convert_directly

MODULE = """func.func @main(%w: tensor<3xf32> loc("w"), %x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = stablehlo.add %w, %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}"""


@pytest.mark.parametrize(
    ("index", "shard", "named"),
    [
        ("index.json", "w.safetensors", "index.json"),
        ("model.safetensors.index.json", "shards/w.safetensors", ""),
    ],
)
def test_a_bundle_is_made_again_when_a_shard_changes(index, shard, named, tmp_path):
    (source := tmp_path / "m.mlir").write_text(MODULE)
    (folder := tmp_path / "checkpoint").joinpath("shards").mkdir(parents=True)
    (folder / index).write_text(json.dumps({"weight_map": {"w": shard}}))
    for value in (1, 2):
        save_file({"w": np.full(3, value, np.float32)}, folder / shard)
        convert_directly(source, tmp_path / "b", checkpoint=folder / named, overwrite=True)
        assert load(tmp_path / "b").weights["w"].read().tolist() == [value] * 3


def test_a_saved_model_beside_the_weights_does_not_hide_them(tmp_path):
    (source := tmp_path / "m.mlir").write_text(MODULE)
    (folder := tmp_path / "checkpoint").mkdir()
    (folder / "saved_model.pb").touch()
    for value in (1, 2):
        save_file({"w": np.full(3, value, np.float32)}, folder / "model.safetensors")
        convert_directly(source, tmp_path / "b", checkpoint=folder, overwrite=True)
        assert load(tmp_path / "b").weights["w"].read().tolist() == [value] * 3


def test_a_source_is_not_taken_for_an_index(tmp_path):
    (source := tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match="isn't a StableHLO module"):
        convert_directly(source, tmp_path / "b")
