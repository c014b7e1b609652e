"""A score is one number, whose half-precision error says little about the framework's noise."""

import pytest

from hloflow.runtime import load, xla
from hloflow.runtime.check.chain import validate_stored
from hloflow.spec.errors import ValidationError
from hloflow.storage.bundle.reader import Bundle
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly

pytestmark = pytest.mark.slow

WIDE = {"layers": 8, "hidden_size": 512, "intermediate_size": 1408, "head_dim": 128}


def reward_bundle(folder, seed):
    """Wide enough that XLA and PyTorch round differently."""
    settings = {"num_labels": 1, "pad_token_id": 0, "dtype": "bfloat16", "seed": seed, **WIDE}
    source = tiny_checkpoint(folder / "m", "Qwen2ForSequenceClassification", **settings)
    return Bundle.open(convert_directly(source, folder / "b", seq_len=16).dest)


@pytest.mark.parametrize("seed", [3, 4, 8, 9, 10, 13])
def test_an_honest_reward_model_passes_now_and_later(tmp_path, seed):
    assert validate_stored(reward_bundle(tmp_path, seed), None, None, None, True).worst_share < 1


def test_machine_code_that_gives_another_score_still_fails(tmp_path, monkeypatch):
    bundle = reward_bundle(tmp_path, 0)
    assert load(bundle.root).manifest.functions["forward"].outputs[0].shape == (1, 1)
    to_host = xla.to_host

    def off_by_a_quarter(buffer):
        array = to_host(buffer)
        return (array * 1.25).astype(array.dtype) if array.shape == (1, 1) else array

    monkeypatch.setattr(xla, "to_host", off_by_a_quarter)
    with pytest.raises(ValidationError, match="logits"):
        validate_stored(bundle, None, None, None, True)
