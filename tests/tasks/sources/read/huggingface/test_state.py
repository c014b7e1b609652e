"""Models that keep more between tokens than keys and values, or less."""

import numpy as np
import pytest
import torch

from hloflow.ir import mlir
from hloflow.runtime import load
from hloflow.runtime.generate.context import Context
from scripts.architectures.table import CONVERTS, GENERATES
from scripts.architectures.trial import (
    our_tokens,
    save_tiny,
    their_tokens,
    try_class,
    uneven_prompts,
)
from tests.pipeline import convert_directly, plan_for

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("in_this_process")

HYBRID = "Qwen3_5ForCausalLM"


@pytest.mark.parametrize(
    ("name", "seq_len", "holds"),
    [
        (HYBRID, 300, {"recurrent", "keys", "values"}),
        ("DeepseekV32ForCausalLM", 32, {"compressed", "keys", "values"}),
    ],
)
def test_each_kind_of_state_gives_transformers_tokens(name, seq_len, holds, tmp_path):
    first = {"num_hidden_layers": 1, "layer_types": None, "mlp_layer_types": None}
    model = save_tiny(name, tmp_path / "m", **{} if name == HYBRID else first)
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=seq_len, batch=2, no_validate=True)
    loaded, prompts = load(tmp_path / "b"), uneven_prompts(seq_len, 2)
    assert {each.holds for each in loaded.manifest.functions["decode"].state} == holds
    assert our_tokens(loaded, prompts) == [their_tokens(model, prompt) for prompt in prompts]


@slow
@pytest.mark.parametrize(
    ("name", "dtype", "state"),
    [
        (HYBRID, None, "keys, recurrent"),
        (HYBRID, "bf16", "keys, recurrent"),
        ("MambaForCausalLM", "bf16", "recurrent"),
        ("Zamba2ForCausalLM", None, "keys, recurrent"),  # It limits its time steps.
        ("BambaForCausalLM", None, "keys, recurrent"),  # Its positions ignore its cache.
        ("ZayaForCausalLM", None, "keys, recurrent"),
        ("Lfm2ForCausalLM", "f16", "keys, recurrent"),
        ("MiniMaxForCausalLM", None, "keys, recurrent"),
        ("RecurrentGemmaForCausalLM", None, "recurrent, ring"),
        ("Gemma3ForCausalLM", None, "keys, ring"),
        ("DeepseekV32ForCausalLM", "bf16", "compressed, keys"),
        ("DeepseekV4ForCausalLM", None, "compressed, recurrent, ring"),
        ("Qwen4ForCausalLM", None, "compressed, keys, recurrent"),
        ("Dots3NoteForCausalLM", None, "compressed, keys, ring"),  # Its heads vary by layer.
        ("Qwen4MoeForCausalLM", "bf16", "compressed, keys, recurrent"),  # It keeps token ids.
        ("Kolibri1_1ForCausalLM", None, "keys, ring"),  # Its indexer takes padding to be leading.
        *((f"{name}ForCausalLM", None, "keys") for name in ("Mpt", "XGLM", "Git", "Mvp")),
    ],
)
def test_uneven_prompts_in_chunks_pass_validation(name, dtype, state):
    found = try_class(name, causal=True, seq_len=600, batch=2, dtype=dtype)
    assert found[:2] == (GENERATES, state) and "chunks" not in found.reason


@slow
@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("DoryForCausalLM", GENERATES),  # It runs its layers twice.
        ("Gemma3nForCausalLM", GENERATES),  # Its hidden state's first axis isn't the batch.
        ("XmodModel", CONVERTS),  # It picks each language's rows with a mask.
        ("XLMModel", CONVERTS),  # Its attention and its MLPs are in two lists.
    ],
)
def test_models_of_unusual_structure_pass_validation(name, result):
    assert try_class(name, causal=result == GENERATES, seq_len=32, batch=2).result == result


@slow
def test_model_that_swaps_its_attention_for_a_short_text_is_put_back():
    assert try_class("BigBirdForMaskedLM", causal=False, seq_len=300, batch=2).result == CONVERTS


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Its folder, and the model as transformers loads it."""
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_tiny(HYBRID, folder)


@slow
@pytest.mark.parametrize("name", [HYBRID, "DeepseekV32ForCausalLM"])
def test_prompts_may_end_anywhere_and_an_idle_row_keeps_its_state(name, tmp_path):
    model = save_tiny(name, tmp_path / "m")
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=900, batch=2, no_validate=True)
    loaded, ids = load(tmp_path / "b"), np.random.default_rng(0).integers(3, 100, (2, 900))
    with torch.no_grad():
        truth = model(torch.tensor(ids)).logits.numpy()
    for lengths in ((1, 2), (15, 17), (128, 3), (256, 257), (510, 1), (513, 255), (897, 770)):
        context, ends = Context(loaded), np.array(lengths)
        logits = context.start([ids[0, : ends[0]], ids[1, : ends[1]]])
        for at in (ends, ends + 1, ends + 2):
            np.testing.assert_allclose(logits, truth[[0, 1], at - 1], atol=2e-4, err_msg=str(at))
            logits = context.step(ids[[0, 1], at], at)

    before = loaded.run({"input_ids": ids[:, :9]}, "prefill")
    del before["logits"]
    mask = np.repeat([[1], [0]], 900, 1)
    given = {"input_ids": ids[:, 9:10], "position_ids": [[9], [9]], "attention_mask": mask}
    after = loaded.run(given | before, "decode")
    for each in loaded.manifest.functions["decode"].state:
        changed = [not np.array_equal(before[each.name][n], after[each.name][n]) for n in (0, 1)]
        assert changed == [True, each.by_token], each.name


@slow
@pytest.mark.parametrize("forward_only", [False, True])
def test_indexer_that_expects_left_padding_answers_a_short_text(tmp_path, forward_only):
    model = save_tiny("Kolibri1_1ForCausalLM", tmp_path / "m", num_hidden_layers=5)
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=96, forward_only=forward_only)
    ids, mask = torch.arange(3, 99)[None], (torch.arange(96) < 70).long()[None]
    with torch.no_grad():
        truth, padded = model(ids[:, :70]).logits, model(ids, attention_mask=mask).logits
    assert (padded[:, :70] - truth).abs().max() > 0.01
    ours = load(tmp_path / "b")(input_ids=ids[:, :70].numpy())["logits"]
    np.testing.assert_allclose(ours, truth, atol=2e-4)


@slow
def test_program_is_no_larger_for_a_longer_chunk(hybrid):
    made = plan_for(hybrid[0], seq_len=512).programs

    def ops(function):
        [stage] = (s for s in made.functions[function].stages if s.name == "model.layers.0")
        with mlir.parsed(made.portable[stage.program]) as module:
            return [op.name for op in mlir.walk(module.operation)]

    assert ops("chunk.16.512") == ops("chunk.256.512") and "stablehlo.while" in ops("chunk.16.512")


@slow
def test_fit_counts_the_recurrent_state(hybrid):
    made = plan_for(hybrid[0], seq_len=8, batch=4)
    decode = made.programs.functions["decode"]
    recurrent = {each.name for each in decode.state if each.holds == "recurrent"}
    held = sum(spec.nbytes for spec in decode.inputs if spec.name in decode.carried)
    logits = made.main.outputs[0].nbytes
    assert recurrent and made.fits[0].fullest.state_bytes >= held + logits


def test_sliding_window_keeps_only_its_window_and_a_chunk(long_bundle):
    functions = load(long_bundle).manifest.functions
    slots = {
        name: {spec.shape[2] for spec in functions[name].inputs if spec.name.startswith("cache.")}
        for name in ("decode.512", "decode.2048")
    }
    assert slots == {"decode.512": {512}, "decode.2048": {1100 + 256}}


@slow
@pytest.mark.parametrize("options", [{"tensor_parallel": 2}, {"devices": 2}], ids=str)
def test_hybrid_is_split_over_devices(hybrid, tmp_path, options):
    convert_directly(hybrid[0], tmp_path / "b", seq_len=300, **options)
    loaded, prompts = load(tmp_path / "b"), uneven_prompts(300, 1)
    assert our_tokens(loaded, prompts) == [their_tokens(hybrid[1], prompts[0])]
    split = loaded.manifest.weights["model.layers.0.linear_attn.in_proj_qkv.weight"].split
    assert bool(split) == ("tensor_parallel" in options)


@slow
def test_hybrid_is_quantised_in_its_recurrent_layers_too(tmp_path):
    sizes = {"hidden_size": 256, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    save_tiny(HYBRID, tmp_path / "m", **sizes)
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=300, quantize="int8")
    weights = load(tmp_path / "b").manifest.weights
    assert {w.dtype for n, w in weights.items() if "in_proj_qkv" in n} & {"int8", "uint8"}


@slow
def test_adapter_of_a_recurrent_layer_is_merged(hybrid, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["in_proj_qkv", "out_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(type(hybrid[1]).from_pretrained(hybrid[0]), config)
    tuned.save_pretrained(tmp_path / "a")
    convert_directly(tmp_path / "a", tmp_path / "b", seq_len=32)
    [prompt] = uneven_prompts(32, 1)
    [ours] = our_tokens(load(tmp_path / "b"), [prompt])
    assert ours == their_tokens(tuned.merge_and_unload(), prompt) != their_tokens(hybrid[1], prompt)
