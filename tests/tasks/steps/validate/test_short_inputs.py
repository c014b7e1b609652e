"""A short input gives the source's answer for it, or is refused."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from hloflow.runtime import load
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.spec.wiring import Length
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.audit.against import validate_against
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.sources.read.huggingface.running import plain_model

SHORT = [[5, 17, 80, 33, 9, 61, 44]]


@pytest.fixture(scope="module")
def xlnet(tmp_path_factory):
    """Its classifier reads the last position, padding or not."""
    folder = tmp_path_factory.mktemp("xlnet")
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "d_model": 32, "n_layer": 1, "n_head": 4, "d_inner": 48}
    config = transformers.XLNetConfig(**sizes, initializer_range=0.3)
    transformers.XLNetForSequenceClassification(config).save_pretrained(folder)
    return folder


def believing_in_padding(model):
    """As a reader would that knows of nothing against it."""
    lengths = (Length(inputs={"input_ids": 5, "attention_mask": 0}, outputs={}),)
    return replace(
        model, functions={"forward": replace(model.functions["forward"], lengths=lengths)}
    )


@pytest.mark.parametrize("tamper", [lambda model: model, believing_in_padding])
def test_classifier_of_the_last_position_takes_only_the_full_length(xlnet, tmp_path, tamper):
    convert_directly(xlnet, tmp_path / "b", seq_len=16, tamper=tamper)
    loaded = load(tmp_path / "b")
    with pytest.raises(InputError, match="has 7 tokens and must have 16"):
        loaded(input_ids=SHORT)
    ours = loaded(input_ids=[[5] * 9 + SHORT[0]], attention_mask=[[0] * 9 + [1] * 7])["logits"]
    theirs = plain_model(xlnet)(torch.tensor(SHORT)).logits.detach()
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_padding_that_does_not_hold_fails_short_inputs_and_a_later_validation(xlnet, tmp_path):
    options = {"seq_len": 16, "tamper": believing_in_padding}
    np.savez(tmp_path / "in.npz", input_ids=SHORT)
    with pytest.raises(InputError, match="padding on the right changes logits"):
        convert_directly(xlnet, tmp_path / "b", inputs=tmp_path / "in.npz", **options)
    convert_directly(xlnet, tmp_path / "b", no_validate=True, **options)
    with pytest.raises(ValidationError, match="pads short inputs"):
        validate_against(Bundle.open(tmp_path / "b"), str(xlnet), Options())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_convolution_that_reads_the_padding_is_found_by_its_numbers(tmp_path, dtype):
    settings = {"pad_token_id": 0, "embedding_size": 32}
    source = tiny_checkpoint(tmp_path / "m", "MobileBertModel", layers=1, **settings)
    summary = convert_directly(source, tmp_path / "b", seq_len=16, dtype=dtype)
    assert "padding on the right changes" in summary.notes[-1]
    with pytest.raises(InputError, match="must have 16"):
        load(tmp_path / "b")(input_ids=SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "t5", "LlamaForSequenceClassification"])
def test_padding_that_holds_is_kept(tmp_path, name):
    source = tiny_checkpoint(tmp_path / "m", name, layers=1, dtype="bfloat16", pad_token_id=0)
    convert_directly(source, tmp_path / "b", seq_len=16)
    assert Bundle.open(tmp_path / "b").manifest.functions["forward"].lengths
