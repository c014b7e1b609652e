import json
import os
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hloflow.runtime import load
from hloflow.runtime.generate import session
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.tensors import repacking
from hloflow.tasks.operations.audit.against import validate_against
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.plan.planner import make_plan
from hloflow.tasks.steps.quantise import step
from hloflow.tasks.steps.quantise.calibration import calibrate
from tests.adapters import save_adapter
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, job_for, plan_for, tree
from tests.tasks.sources.read.huggingface.running import plain_model
from tests.tasks.steps.quantise.options import SMALL
from tests.tokenizer import save_tokenizer

slow = pytest.mark.slow
UP = "model.layers.0.mlp.up_proj.weight"


def edited(source, folder, change):
    shutil.copytree(source, folder)
    change(tensors := load_file(source / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def their_figures(source, bundle, text):
    """From transformers on the original, and the bundle's own logits."""
    ids = transformers.AutoTokenizer.from_pretrained(source)(text.read_text())["input_ids"]
    model, loaded, ours, theirs = plain_model(source).float(), load(str(bundle)), [], []
    for start in range(0, len(ids) - 1, 32):
        window = torch.tensor([ids[:-1][start : start + 32]])
        theirs.append(model(window).logits[0].detach())
        ours.append(torch.tensor(loaded(input_ids=window.numpy())["logits"][0].astype("f4")))
    q, p = (torch.cat(each).double().log_softmax(-1) for each in (ours, theirs))
    kl = torch.nn.functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)
    told = torch.tensor(ids[1:])
    return {
        "mean_kl": kl.mean().item(),
        "p99_kl": kl.quantile(0.99).item(),
        "top1": (q.argmax(-1) == p.argmax(-1)).double().mean().item(),
        "perplexity": torch.nn.functional.nll_loss(q, told).exp().item(),
        "source_perplexity": torch.nn.functional.nll_loss(p, told).exp().item(),
        "tokens": len(told),
    }


def test_the_figures_are_those_of_transformers_on_the_original(source, int4, texts):
    quality = json.loads((int4 / "manifest.json").read_text())["quality"]
    wanted = their_figures(source, int4, texts["eval_text"])
    assert {name: quality[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert quality["mean_kl"] > 1e-3
    assert all(0.01 < quality["layers"][f"model.layers.{n}"] < 0.2 for n in range(3))
    assert b"model.layers.2: " in (int4 / "reports/report.html").read_bytes()
    assert not any(b"of many" in data or b"has cost" in data for data in tree(int4).values())


def test_what_is_packed_and_what_is_left(source, int4):
    loaded, stored = load(str(int4)), load_file(source / "model.safetensors")
    codes = {name.split(".")[-2]: each.code for name, each in loaded.manifest.packed.items()}
    finer = dict.fromkeys(["embed_tokens", "lm_head", "v_proj", "down_proj"], "int8")
    assert codes == finer | {f"{n}_proj": "uint4" for n in ("q", "k", "o", "up", "gate")}
    for name, tensor in stored.items():
        error = (tensor.float() - torch.tensor(loaded.weights[name].read().astype("f4"))).norm()
        assert (error == 0) == (tensor.ndim == 1 or ".1.mlp." in name)
        assert error < 0.15 * tensor.float().norm()
    assert not (int4 / ".hloflow").exists()


@slow
@pytest.mark.parametrize(
    ("architecture", "config", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}, {"quantize": "int8"}),
        ("llama", {"dtype": "float16"}, {"quantize": "fp8", "group_size": 20, "store": "zarr"}),
        (
            "llama",
            {"intermediate_size": 51},
            {"quantize": "int4", "group_size": 7, "dtype": "bf16"},
        ),
        (
            "llama",
            {"dtype": "bfloat16"},
            {"quantize": "int4", "group_size": 8, "tensor_parallel": 2},
        ),
        ("llama", {}, {"quantize": "int8", "group_size": 20, "tensor_parallel": 2}),
        ("llama", {}, {"quantize": "int8", "stages": 2, "batch": 2}),
        ("llama", {"hidden_size": 256, "intermediate_size": 512}, {"quantize": "int8"}),
        ("gpt2", {}, {"quantize": "int4"}),
        ("phi3", {}, {"quantize": "fp8"}),
        ("mixtral", {"num_local_experts": 8, "dtype": "bfloat16"}, {"quantize": "int4"}),
        ("qwen3-moe", {}, {"quantize": "int8", "tensor_parallel": 2}),
        (
            "GptOssForCausalLM",
            {"num_local_experts": 8, "num_experts_per_tok": 2},
            {"quantize": "int4"},
        ),
    ],
)
def test_models_pass_and_decode_as_their_forward_does(
    tmp_path, texts, architecture, config, options
):
    save_tokenizer(source := tiny_checkpoint(tmp_path / "m", architecture, layers=2, **config))
    summary = convert_directly(source, tmp_path / "b", seq_len=32, **texts, **options)
    loaded = load(str(tmp_path / "b"))
    manifest, stored = loaded.manifest, load_file(source / "model.safetensors")
    assert 0 < summary.quality.mean_kl < summary.quality.max_kl
    large = {name for name, each in stored.items() if each.ndim > 1 and "bias" not in name}
    left = {name for name in large if name.split(".")[-2] in ("gate", "router", "wpe")}
    assert set(manifest.packed) == large - left
    if "tensor_parallel" in options:
        assert sum(bool(w.split) for n, w in manifest.weights.items() if ".values" in n) > 10
    if "dtype" not in config | options and "batch" not in options:
        ids = [5, 17, 40, *session.greedy(loaded, [5, 17, 40], 6)]
        assert ids[3:] == loaded(input_ids=[ids[:-1]])["logits"][0, 2:].argmax(-1).tolist()
    assert validate_against(Bundle.open(tmp_path / "b"), str(source), Options()).quality.top1 > 0.5


@slow
@pytest.mark.parametrize("architecture", ["bert", "t5", "vit"])
def test_models_that_predict_no_text_say_that_the_cost_is_unknown(tmp_path, architecture):
    source = tiny_checkpoint(tmp_path / "m", architecture, layers=2)
    summary = convert_directly(source, tmp_path / "b", quantize="int8", seq_len=8)
    assert summary.quality is None
    assert any("isn't measured" in each for each in summary.warnings)
    packed = Bundle.open(tmp_path / "b").manifest.packed
    assert len(packed) > 10
    assert not any("position" in name or "relative" in name for name in packed)
    with pytest.raises(InputError, match="--max-kl needs a causal"):
        convert_directly(source, tmp_path / "c", quantize="int8", seq_len=8, max_kl=1)


@slow
def test_a_tied_weight_that_is_stored_twice_ships_once(tmp_path, texts):
    def both(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    save_tokenizer(tied := tiny_checkpoint(tmp_path / "m", tie_word_embeddings=True))
    source = edited(tied, tmp_path / "twice", both)
    convert_directly(source, tmp_path / "b", quantize="int8", **texts, **SMALL)
    assert "lm_head.weight" not in load(str(tmp_path / "b")).weights


@slow
def test_an_adapter_is_merged_first_and_another_is_told_apart(source, texts, tmp_path):
    for name, targets in (("a", "all-linear"), ("other", ["q_proj"])):
        save_adapter(source, tmp_path / name, target_modules=targets)
    summary = convert_directly(tmp_path / "a", tmp_path / "b", quantize="int8", **texts, **SMALL)
    assert summary.quality.mean_kl < 2e-3
    bundle = Bundle.open(tmp_path / "b")
    assert validate_against(bundle, str(tmp_path / "a"), Options()).status == "passed"
    with pytest.raises(ValidationError, match="differs from the source's"):
        validate_against(bundle, str(tmp_path / "other"), Options())


@slow
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_zero_rows_and_an_outlier_at_the_limit_of_f16(tmp_path, texts, scheme):
    def change(tensors):
        tensors[UP][:5] = 0
        tensors["model.layers.0.self_attn.q_proj.weight"][:] = 0
        tensors["model.layers.0.mlp.down_proj.weight"][3, 2] = 65504  # It meets only a zero.

    save_tokenizer(plain := tiny_checkpoint(tmp_path / "m", dtype="float16"))
    source = edited(plain, tmp_path / "odd", change)
    convert_directly(source, tmp_path / "b", quantize=scheme, max_kl=1, **texts, **SMALL)
    weights = load(str(tmp_path / "b")).weights
    assert not weights[UP][:5].any()
    assert 64000 < weights["model.layers.0.mlp.down_proj.weight"][3, 2] <= 65504


def test_too_coarse_a_scheme_publishes_nothing_and_says_what_would_help(source, texts, tmp_path):
    spared = ["*.[02].*", "lm_head", "*embed*"]
    asked = {"quantize": "int4", "unquantized": spared, "max_kl": 1e-3}
    with pytest.raises(ValidationError, match=r"most error: model\.layers\.1 ") as refusal:
        convert_directly(source, tmp_path / "b", **asked, **texts, **SMALL)
    assert "Try --unquantized model.layers.1, or --quantize int8" in str(refusal.value)
    assert refusal.value.details["quality"]["mean_kl"] > 1e-3
    assert not (tmp_path / "b").exists()


def test_a_fault_in_packing_fails_validation_whatever_the_gate(
    source, texts, tmp_path, monkeypatch
):
    right = repacking.to_nibbles
    monkeypatch.setattr(repacking, "to_nibbles", lambda codes: right(np.roll(codes, 1, -1)))
    with pytest.raises(ValidationError, match=r"proj.weight.values differs") as refusal:
        convert_directly(source, tmp_path / "b", quantize="int4", max_kl=1e9, **texts, **SMALL)
    assert any(each["error"] > each["bound"] for each in refusal.value.details["comparisons"])
    assert not (tmp_path / "b/manifest.json").exists()


@slow
def test_a_plain_dtype_is_compared_with_the_weights_as_they_were_saved(tmp_path, texts):
    save_tokenizer(source := tiny_checkpoint(tmp_path / "m"))
    asked = {"dtype": "bf16", **SMALL}
    quality = convert_directly(
        source, tmp_path / "b", eval_text=texts["eval_text"], **asked
    ).quality
    wanted = their_figures(source, tmp_path / "b", texts["eval_text"])
    assert quality.mean_kl == pytest.approx(wanted["mean_kl"], rel=1e-2)
    with pytest.raises(ValidationError, match=r"(?s)on the built-in text.*--dtype f32"):
        convert_directly(source, tmp_path / "c", max_kl=1e-7, **asked)


@slow
def test_validate_against_judges_anew_and_tells_another_source(source, int4, texts, tmp_path):
    bundle, text = Bundle.open(int4), str(texts["eval_text"])
    report = validate_against(bundle, str(source), Options(eval_text=text))
    assert report.quality == bundle.manifest.quality
    with pytest.raises(ValidationError, match="too much worse"):
        validate_against(bundle, str(source), Options(max_kl=1e-4))
    other = edited(source, tmp_path / "m", lambda tensors: tensors[UP][0, 0].mul_(1.01))
    with pytest.raises(ValidationError, match=f"{UP}.values differs"):
        validate_against(bundle, str(other), Options())


@slow
def test_the_same_job_is_up_to_date_and_gives_the_same_bytes(source, int4, texts, tmp_path):
    asked = {"quantize": "int4", "unquantized": ["*.1.mlp.*"], **texts, **SMALL}
    copy, dest = shutil.copytree(source, tmp_path / "m"), shutil.copytree(int4, tmp_path / "b")
    assert convert_directly(copy, dest, **asked).up_to_date
    changed = edited(source, tmp_path / "changed", lambda tensors: tensors[UP][0, 0].mul_(1.01))
    with pytest.raises(InputError, match="another source"):
        convert_directly(changed, dest, **asked)
    (text := tmp_path / "other.txt").write_text("Something else entirely, and long enough.")
    for name, cause in (("eval_text", "wasn't judged"), ("calibration_text", "--calibration-text")):
        with pytest.raises(InputError, match=cause):
            convert_directly(copy, dest, **asked | {name: text})
    convert_directly(copy, tmp_path / "again", no_validate=True, **asked)
    assert tree(tmp_path / "again", "weights") == tree(int4, "weights")


@slow
def test_a_stopped_job_keeps_the_codes_that_it_had_chosen(llama, tmp_path, monkeypatch):
    written, write = [], step.write_codes

    def mortal(quantising, name, guide):
        if len(written) == 5 and not os.path.exists(tmp_path / "died"):
            (tmp_path / "died").touch()
            raise KeyboardInterrupt
        written.append(name)
        write(quantising, name, guide)

    monkeypatch.setattr(step, "write_codes", mortal)
    with pytest.raises(KeyboardInterrupt):
        convert_directly(llama, tmp_path / "b", quantize="int8", **SMALL)
    convert_directly(llama, tmp_path / "b", quantize="int8", **SMALL)
    assert sorted(written) == sorted(Bundle.open(tmp_path / "b").manifest.packed)


@slow
def test_a_bundle_of_a_bundle_keeps_its_codes_and_their_record(
    source, int4, llama_bundle, tmp_path
):
    convert_directly(int4, tmp_path / "b", store="zarr")
    old, new = (Bundle.open(each).manifest for each in (int4, tmp_path / "b"))
    assert (new.quality, new.quantised) == (old.quality, old.quantised)
    assert new.weights_digest == old.weights_digest
    for bundle, options, cause in (
        (llama_bundle, {"quantize": "int8"}, "--quantize can't change"),
        (int4, {"max_kl": 0.2}, "--max-kl needs the original"),
        (int4, {"checkpoint": source}, "isn't quantised"),
    ):
        with pytest.raises(InputError, match=cause):
            convert_directly(bundle, tmp_path / "c", **options)


@slow
def test_a_quantised_checkpoint_is_rounded_again_only_if_asked(tmp_path):
    source = os.path.join(os.path.dirname(__file__), "../../../fixtures/quantised/gptq-desc-act")
    with pytest.raises(InputError, match="quantised already"):
        convert_directly(source, tmp_path / "b", quantize="int8", **SMALL)
    summary = convert_directly(source, tmp_path / "b", quantize="int8", dequantize=True, **SMALL)
    assert summary.validation.status == "passed"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eval_text": "hi there"}, "--eval-text is too short"),
        ({"calibration_text": "hi there"}, "--calibration-text is too short"),
        ({"unquantized": "up_proj"}, r"matches no weight\s+.*'\*up_proj\*'"),
        pytest.param({"unquantized": "*"}, "no weight to quantise", marks=slow),
    ],
)
def test_refusals_come_before_anything_is_written(source, tmp_path, options, cause):
    for name in options.keys() & {"eval_text", "calibration_text"}:
        (tmp_path / "text").write_text(options[name])
        options = {name: tmp_path / "text"}
    with pytest.raises(InputError, match=cause):
        convert_directly(source, tmp_path / "b", quantize="int8", **options, **SMALL)
    assert not (tmp_path / "b").exists()


@slow
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(source, texts, tmp_path, value):
    broken = edited(source, tmp_path / "m", lambda tensors: tensors[UP][3, 3].fill_(value))
    with pytest.raises(InputError, match=f"the weight {UP} holds"):
        convert_directly(broken, tmp_path / "b", quantize="int4", **texts, **SMALL)
    assert not (tmp_path / "b").exists()


def test_a_plan_knows_the_size_from_the_config_alone(source, int4, tmp_path):
    shutil.copy(source / "config.json", tmp_path)
    plan = plan_for(tmp_path, quantize="int4", unquantized=["*.1.mlp.*"], **SMALL)
    assert plan.weight_bytes == Bundle.open(int4).manifest.weight_bytes


@slow
def test_calibration_keeps_no_logits(tmp_path):
    source = tiny_checkpoint(tmp_path / "m", layers=1, vocab_size=4096)
    save_tokenizer(source)
    job = job_for(source, quantize="int8", **SMALL)
    quantising = make_plan(read_model(job), job).quantising
    held, long = [], replace(quantising.calibration, tokens=(5,) * 3200)
    calibrate(
        replace(quantising, calibration=long),
        lambda _: held.append(sum(a.nbytes for a in jax.live_arrays())),
    )
    assert len(held) == 3 and held[-1] - held[0] < 3200 * 4096


@slow
def test_a_tied_head_is_spared_by_its_usual_name(tmp_path):
    source = tiny_checkpoint(tmp_path / "m", layers=1, tie_word_embeddings=True)
    packed = plan_for(source, quantize="int8", unquantized="lm_head", **SMALL).packed
    assert len(packed) == 7 and all("_proj" in name for name in packed)
