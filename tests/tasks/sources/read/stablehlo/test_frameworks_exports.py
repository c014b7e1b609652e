"""What MaxText, KerasHub and torchax export, against what those frameworks computed."""

import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from hloflow.storage.formats.tensor_files import read_arrays
from tests import exports
from tests.pipeline import convert_directly

pytestmark = pytest.mark.slow

CHECKPOINTS = {
    **{f"maxtext_{name}": "ckpt" for name in ("llama", "mixtral", "gemma4", "prefill", "generate")},
    "kerashub_llama_list": "model.weights.h5",
    "torchax_extract": "ckpt",
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_has_a_stage_for_each_layer_and_splits_its_weights(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = exports.shared("exports") / name
    [inputs], [outputs] = folder.glob("inputs.*"), folder.glob("outputs.*")
    given = {"checkpoint": folder / CHECKPOINTS[name], "inputs": inputs, "expected": outputs}
    if name == "torchax_extract":
        table = 1 / 10_000 ** (np.arange(8, dtype="f4") / 8)
        np.savez("table", **{"model.rotary_emb.inv_freq": table})
        given["second_checkpoint"] = "table.npz"
    if name == "kerashub_llama_list":
        with pytest.raises(InputError, match="Check") as refusal:
            convert_directly(folder / "model.jaxexport", "b", **given)
        given["mapping"] = refusal.value.details["mapping"]
    made = convert_directly(folder / "model.jaxexport", "b", tensor_parallel=2, **given)
    assert (made.stages, made.programs) == ((14, 4) if name == "maxtext_gemma4" else (6, 3))
    loaded = load("b")
    split = sum(weight.nbytes for weight in loaded.manifest.weights.values() if weight.split)
    assert split >= 0.9 * made.weight_bytes
    if name == "maxtext_generate":
        first = loaded.run(read_arrays(str(inputs)))
        assert loaded.run(first)["next_pos"] == first["next_pos"] + 1
