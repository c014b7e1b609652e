"""`prefill`, `decode`, padding and `generate`, against transformers."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from benchmarks.checkpoint_files import write_checkpoint
from hloflow.ir import mlir
from hloflow.runtime import load, xla
from hloflow.runtime.check.chain import validate_stored
from hloflow.runtime.generate import session
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.errors import InputError, ValidationError
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.sources.read.readers import read
from tests.architectures import OTHERS, ROPES
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, job_for, plan_for
from tests.runtime.generate.theirs import CAUSAL, their_tokens
from tests.tasks.sources.read.huggingface.running import edit_json, plain_model
from tests.tokenizer import save_tokenizer

LENGTH = 24
PROMPT = [5, 17, 80, 33, 9, 61, 44]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its window of 5 tokens is shorter than every prompt here."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("source"), "mistral", layers=2)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def bundle(source, tmp_path_factory):
    dest = tmp_path_factory.mktemp("bundle") / "b"
    convert_directly(source, dest, seq_len=LENGTH)
    return dest


def assert_generates_like_transformers(source, bundle):
    loaded = load(bundle)
    ours = list(session.greedy(loaded, PROMPT, None))
    assert len(PROMPT) + len(ours) == loaded.manifest.functions["prefill"].inputs[0].shape[1] + 1
    assert ours == their_tokens(source, PROMPT, len(ours), eos_token_id=None)


def test_tokens_are_transformers_own_to_the_end_of_the_cache(source, bundle):
    assert_generates_like_transformers(source, bundle)


def test_functions_share_weights_and_layers_share_programs(bundle):
    manifest = Bundle.open(bundle).manifest
    forward, prefill, decode = manifest.functions.values()
    assert forward.stages == prefill.stages and len(manifest.programs) == 6
    assert [stage.name for stage in decode.stages] == [stage.name for stage in forward.stages]
    taken = {a.name for stage in decode.stages for a in stage.arguments if a.kind == "weight"}
    assert taken == set(manifest.weights)
    assert manifest.validation.targets == {"cpu": "run and passed"}


def test_cache_stays_where_it_is(bundle):
    loaded = load(bundle)
    names, ones = loaded.manifest.functions["decode"].carried, np.ones((1, LENGTH), "int64")
    [made] = loaded.call("prefill", [{"input_ids": ones, "attention_mask": ones}], {})
    cache = {name: made.pop(name) for name in names}
    places = {name: tensor.unsafe_buffer_pointer() for name, tensor in cache.items()}
    for slot in (3, 4):
        step = {"input_ids": ones[:, :1], "position_ids": slot * ones[:, :1]}
        loaded.call("decode", [step | {"attention_mask": ones}], cache)
    assert {name: tensor.unsafe_buffer_pointer() for name, tensor in cache.items()} == places


def test_run_chains_prefill_into_decode_and_leaves_its_inputs_alone(source, bundle):
    loaded = load(bundle)
    cache = loaded.run({"input_ids": [PROMPT[:-1]]}, "prefill")
    assert cache.pop("logits").shape[1] == len(PROMPT) - 1
    before = {name: array.copy() for name, array in cache.items()}
    step = {"input_ids": [PROMPT[-1:]], "position_ids": [[len(PROMPT) - 1]]}
    ours = loaded.run(step | cache, "decode")["logits"]
    theirs = plain_model(source)(torch.tensor([PROMPT])).logits.detach()
    np.testing.assert_allclose(ours, theirs[:, -1:], atol=1e-4)
    assert all((cache[name] == before[name]).all() for name in cache)
    with pytest.raises(InputError, match=f"between 0 and {LENGTH - 1}"):
        loaded.run(step | cache | {"position_ids": [[LENGTH]]}, "decode")


def test_short_input_is_padded_and_a_long_one_names_seq_len(source, bundle):
    loaded = load(bundle)
    theirs = plain_model(source)(torch.tensor([PROMPT])).logits.detach()
    np.testing.assert_allclose(loaded(input_ids=[PROMPT])["logits"], theirs, atol=1e-4)
    with pytest.raises(InputError, match=f"--seq-len {LENGTH + 1} or more"):
        loaded(input_ids=[[1] * (LENGTH + 1)])
    with pytest.raises(InputError, match="same length"):
        loaded(input_ids=[PROMPT], attention_mask=[[1, 1]])


@pytest.mark.parametrize("chat", [False, True])
def test_command_gives_transformers_text(source, bundle, hloflow, chat):
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(source), "{{1}} café"
    message = [{"role": "user", "content": prompt}]
    ids = (tokenizer.apply_chat_template(message) if chat else tokenizer(prompt))["input_ids"]
    tokens = their_tokens(source, ids, 6)
    words = ["generate", bundle, "--prompt", prompt, "--max-new-tokens", 6, *["--chat"] * chat]
    result = hloflow(*words, "--json").json
    assert (result["tokens"], result["prompt_tokens"]) == (tokens, len(ids))
    assert result["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
    assert hloflow(*words).out == result["text"] + "\n"


def test_a_character_is_shown_only_when_it_is_whole(bundle):
    text = Text(Bundle.open(bundle))
    assert list(map(text.stream((), Sampling()).add, text.encode("aé b"))) == [
        "a",
        "",
        "é",
        " ",
        "b",
    ]


def test_generation_ends_at_a_stop_token_of_the_source(source, bundle, tmp_path, hloflow):
    free = hloflow("generate", bundle, "--prompt", "abcdef", "--max-new-tokens", 4, "--json").json
    shutil.copytree(source, tmp_path / "m")
    edit_json(tmp_path / "m" / "generation_config.json", eos_token_id=[2, free["tokens"][2]])
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=LENGTH, no_validate=True)
    result = hloflow("generate", tmp_path / "b", "--prompt", "abcdef", "--json").json
    assert result["ended_by"] == "stop"
    assert result["tokens"] == free["tokens"][: free["tokens"].index(free["tokens"][2]) + 1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompt", "a" * 30], "--seq-len 30"),
        (["--prompt", "abc", "--max-new-tokens", 50], "--seq-len 52 or more, or lower"),
        (["--prompt", ""], "no tokens"),
        (["--prompt", "\udcff"], "UTF-8"),
    ],
)
def test_bad_prompt_gets_one_error(bundle, hloflow, words, message):
    outcome = hloflow("generate", bundle, *words)
    assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


def test_template_gets_no_way_out_of_its_sandbox(bundle, monkeypatch):
    text = Text(Bundle.open(bundle))
    monkeypatch.setattr(
        type(text.bundle), "asset", lambda *_: b"{{ raise_exception.__globals__.keys() }}"
    )
    with pytest.raises(InputError, match="SecurityError"):
        text.encode("hi", chat=True)


def test_generate_imports_no_framework(bundle):
    code = (
        "import sys; from hloflow.cli.main import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'torch', 'transformers', 'prefect', 'dask'} & {*sys.modules}"
    )
    words = ["generate", bundle, "--chat", "--prompt", "a", "--max-new-tokens", "2"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def edited_decode(edit):
    def tamper(model):
        decode = model.functions["decode"]
        with mlir.context():
            module = mlir.parse(decode.module)
            names = [operand.name for operand in decode.arguments]
            main = mlir.functions(module)["main"]
            edit(main, dict(zip(names, mlir.body(main).arguments, strict=True)))
            decode = replace(decode, module=mlir.to_bytecode(module))
        return replace(model, functions={**model.functions, "decode": decode})

    return tamper


def wrong_value_written(main, arguments):
    [use] = arguments["cache.1.value"].uses
    update = use.owner.operation
    with mlir.ir.InsertionPoint(update):
        update.operands[1] = mlir.stablehlo.tanh(update.operands[1])


def written_to_the_first_slot(main, arguments):
    [use] = arguments["cache.1.key"].uses
    use.owner.operation.operands[4] = use.owner.operation.operands[5]


@pytest.mark.parametrize("fault", [wrong_value_written, written_to_the_first_slot])
def test_fault_in_decode_alone_is_caught_afresh_and_from_stored_values(
    source, bundle, tmp_path, fault
):
    with pytest.raises(ValidationError, match="--forward-only") as caught:
        convert_directly(source, tmp_path / "b", tamper=edited_decode(fault), seq_len=LENGTH)
    failed = [c for c in caught.value.details["comparisons"] if c["error"] > c["bound"]]
    assert {(c["function"], c["check"]) for c in failed} == {
        ("decode", "logic"),
        ("decode", "chain"),
    }
    assert caught.value.details["first_failure"] == "model.layers.1"
    assert caught.value.details["reproducer"]
    report = validate_stored(Bundle.open(bundle), None, None, None, True)
    assert {c.function for c in report.comparisons} == {"forward", "prefill", "decode"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_decode_that_ignores_the_window_is_caught(source, tmp_path, dtype):
    shutil.copytree(source, tmp_path / "m")
    edit_json(tmp_path / "m" / "config.json", sliding_window=6)
    wider = read(job_for(tmp_path / "m", seq_len=LENGTH, dtype=dtype)).functions["decode"]

    def tamper(model):
        return replace(model, functions={**model.functions, "decode": wider})

    with pytest.raises(ValidationError, match="That is in decode") as caught:
        convert_directly(source, tmp_path / "b", tamper=tamper, seq_len=LENGTH, dtype=dtype)
    assert caught.value.details["first_failure"] == "model.layers.0"


def test_bundle_from_a_bundle_generates_split_over_devices(source, bundle, tmp_path):
    convert_directly(bundle, tmp_path / "b", tensor_parallel=2, devices=4)
    assert_generates_like_transformers(source, tmp_path / "b")
    manifest = Bundle.open(tmp_path / "b").manifest
    assert len(set(manifest.layout.placement.values())) == 1
    assert "assets/tokenizer.json" in manifest.files
    layer = manifest.functions["decode"].stages[1].program
    [memory] = (e.memory for e in manifest.executables if e.program == layer)
    assert memory.alias_bytes == 2 * LENGTH * 8 * 4  # A key and a value, of one of the two heads.
    hlo = load(tmp_path / "b").executable(layer).executable.hlo_modules()[0].to_string()
    assert (hlo.count(" all-reduce("), hlo.count(" all-gather(")) == (2, 0)


def test_cache_counts_once_in_the_fit(source):
    def state(**options):
        return plan_for(source, seq_len=LENGTH, **options).fits[0].fullest.state_bytes

    cache, position = 2 * 2 * (2 * LENGTH * 8 * 4), 8
    assert state() - state(forward_only=True) == cache + position


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tpu:v5e", "cuda:h100"])
def test_accelerators_update_the_cache_in_place_too(bundle, target):
    from hloflow.runtime.targets.target import find_target

    if not find_target(target).installed:
        pytest.skip(f"no compiler for {target}")
    opened = Bundle.open(bundle)
    program = opened.program(opened.manifest.functions["decode"].stages[1].program)
    assert (
        xla.build_ahead(program, find_target(target)).memory.alias_bytes >= 2 * 2 * LENGTH * 8 * 4
    )


@pytest.mark.slow
def test_a_gpu_makes_no_f32_copy_of_a_weight_for_one_token(tmp_path):
    from hloflow.runtime.targets.target import find_target

    if not (target := find_target("cuda:h100")).installed:
        pytest.skip("no compiler for cuda:h100")
    write_checkpoint(tmp_path / "m", "llama-3.1-8b", layers=1, config_only=True)
    programs = plan_for(tmp_path / "m", seq_len=16).programs
    for stage in programs.functions["decode"].stages[1:]:
        built = xla.build_ahead(programs.portable[stage.program], target)
        assert built.memory.temporary_bytes < 4096 * 1024 * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", CAUSAL)
def test_every_causal_architecture_generates(tmp_path, name):
    source = tiny_checkpoint(tmp_path / "m", name, layers=2, **OTHERS.get(name, {}))
    convert_directly(source, tmp_path / "b", seq_len=16, batch=2)
    assert_generates_like_transformers(source, tmp_path / "b")


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 9])
def test_any_number_of_stages_generates(source, tmp_path, stages):
    convert_directly(source, tmp_path / "b", seq_len=LENGTH, stages=stages, batch=2)
    assert_generates_like_transformers(source, tmp_path / "b")


@pytest.mark.slow
def test_model_that_cannot_decode_is_published_with_the_reason(tmp_path, hloflow):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **ROPES["longrope"]}
    source = tiny_checkpoint(tmp_path / "m", layers=1, rope_parameters=rope)
    summary = convert_directly(source, tmp_path / "b", seq_len=16)
    manifest = json.loads((tmp_path / "b" / "manifest.json").read_text())
    assert list(manifest["functions"]) == ["forward"] and manifest["notes"] == list(summary.notes)
    outcome = hloflow("generate", tmp_path / "b", "--prompt", "a")
    assert outcome.code == 2 and "--seq-len 8 or less" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config", "inputs"),
    [
        ("t5", {}, {"decoder_input_ids": [PROMPT[:3]]}),
        # The pooled output is as wide as the sequence is long, and must not be trimmed.
        ("BertModel", {"pad_token_id": 0}, {}),
        ("LlamaForSequenceClassification", {"pad_token_id": 3}, {}),
    ],
)
def test_other_text_models_are_padded_and_trimmed(tmp_path, name, config, inputs):
    source = tiny_checkpoint(tmp_path / "m", name, layers=1, **config)
    summary = convert_directly(source, tmp_path / "b", seq_len=32, no_validate=True)
    assert any("encoder-decoder" in note for note in summary.notes) == (name == "t5")
    inputs = {"input_ids": [PROMPT], **inputs}
    theirs = plain_model(source)(**{key: torch.tensor(ids) for key, ids in inputs.items()})
    for key, ours in load(tmp_path / "b")(**inputs).items():
        np.testing.assert_allclose(ours, theirs[key].detach(), atol=1e-4, strict=True)
