"""Faults that show only far into a context."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hloflow.ir import mlir
from hloflow.runtime.check.chain import validate_stored
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.audit.against import validate_against
from hloflow.tasks.sources.read.readers import read
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, job_for, plan_for, reseal
from tests.runtime.generate.theirs import text, their_logits
from tests.tasks.sources.read.huggingface.running import edit_json

slow = pytest.mark.slow


def with_config(source, folder, **config):
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", **config)
    return folder


def failed(caught):
    found = caught.value.details["comparisons"]
    return {(c["function"], c["check"]) for c in found if c["error"] > c["bound"] or c["problem"]}


def test_stored_values_check_every_executable(long_bundle):
    bundle = Bundle.open(long_bundle)
    report = validate_stored(bundle, None, None, None, True)
    assert {c.function for c in report.comparisons} == set(bundle.manifest.functions)
    assert len(report.executables_run) == len(bundle.manifest.executables)


def test_stored_values_catch_a_layer_that_takes_anothers_cache(long_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(long_bundle, tmp_path / "b"))
    functions = dict(bundle.manifest.functions)
    stages = list(functions["decode.2048"].stages)
    swap = {"cache.2.key": "cache.2.value", "cache.2.value": "cache.2.key"}
    taken = (a.replace(name=swap.get(a.name, a.name)) for a in stages[3].arguments)
    stages[3] = stages[3].replace(arguments=tuple(taken))
    functions["decode.2048"] = functions["decode.2048"].replace(stages=tuple(stages))
    reseal(bundle, functions=functions)
    with pytest.raises(ValidationError, match=r"decode\.2048, far into the context"):
        validate_stored(Bundle.open(bundle.root), None, None, None, True)


@pytest.mark.parametrize("window", [1101, pytest.param(1099, marks=slow)])
def test_window_one_off_fails_against_the_source(long_source, long_bundle, tmp_path, window):
    other = with_config(long_source, tmp_path / "m", sliding_window=window)
    with pytest.raises(ValidationError) as caught:
        validate_against(Bundle.open(long_bundle), str(other), Options())
    assert {("chunk.256.2048", "logic"), ("decode.2048", "logic")} <= failed(caught)
    assert {name for name, _ in failed(caught)} == {"chunk.256.2048", "decode.2048"}
    assert caught.value.details["layer"] == "model.layers.0"
    shutil.rmtree(caught.value.details["reproducer"])


def edited(name, old, new):
    """In one function's text, the last `old` becomes `new`."""

    def tamper(model):
        with mlir.context():
            before, found, after = str(mlir.parse(model.functions[name].module)).rpartition(old)
            assert found
            module = mlir.to_bytecode(mlir.parse((before + new + after).encode()))
        function = replace(model.functions[name], module=module)
        return replace(model, functions={**model.functions, name: function})

    return tamper


def taken_from(source, **options):
    """The longest steps are those of another source."""
    theirs = read(job_for(source, **options)).functions
    late = {name: function for name, function in theirs.items() if name.endswith(".2048")}
    return lambda model: replace(model, functions={**model.functions, **late})


@slow
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("fault", ["window", "blind to itself", "rope"])
def test_fault_past_position_1000_is_never_published(long_source, tmp_path, fault, dtype):
    if fault == "window":
        wider = with_config(long_source, tmp_path / "m", sliding_window=1101)
        tamper = taken_from(wider, dtype=dtype)
    elif fault == "rope":
        rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 1.0, "attention_factor": 1.001}
        scaled = with_config(long_source, tmp_path / "m", rope_parameters=rope)
        tamper = taken_from(scaled, dtype=dtype)
    else:
        tamper = edited("chunk.256.2048", "compare LE", "compare LT")
    with pytest.raises(ValidationError, match="far into the context") as caught:
        convert_directly(long_source, tmp_path / "b", tamper=tamper, dtype=dtype)
    assert ("chunk.256.2048", "logic") in failed(caught)
    assert not (tmp_path / "b").exists()
    convert_directly(long_source, tmp_path / "b", tamper=tamper, dtype=dtype, no_validate=True)
    with pytest.raises(ValidationError, match="far into the context") as caught:
        validate_against(Bundle.open(tmp_path / "b"), str(long_source), Options())
    shutil.rmtree(caught.value.details["reproducer"])


@slow
def test_rope_factor_that_a_short_text_cannot_show_is_caught(tmp_path):
    """It scales only the slowest frequency, which has hardly turned by position 128."""
    rope = {
        "rope_type": "llama3",
        "rope_theta": 1e7,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    rope |= {"original_max_position_embeddings": 500_000, "factor": 1.0}
    config = {"max_position_embeddings": 1 << 20, "rope_parameters": rope}
    source = tiny_checkpoint(tmp_path / "m", layers=1, **config)
    other = with_config(source, tmp_path / "o", rope_parameters=rope | {"factor": 1.1})
    convert_directly(source, tmp_path / "b")
    with pytest.raises(ValidationError) as caught:
        validate_against(Bundle.open(tmp_path / "b"), str(other), Options())
    assert ("chunk.256.2048", "logic") in failed(caught) and ("forward", "logic") not in failed(
        caught
    )
    shutil.rmtree(caught.value.details["reproducer"])


@slow
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_many_tasks_find_what_few_do(long_source, tmp_path, spans_of, dtype):
    def comparisons(dest, size):
        spans_of(size)
        convert_directly(long_source, dest, seq_len=300, dtype=dtype)
        found = json.loads((dest / "reports" / "validation.json").read_text())["comparisons"]
        return sorted(json.dumps(each) for each in found)

    assert comparisons(tmp_path / "divided", 1) == comparisons(tmp_path / "whole", 1 << 40)


def test_whole_length_and_long_inputs_go_through_the_runtimes_loop(
    long_source, long_bundle, tmp_path
):
    ids = [text(700)]
    np.savez(inputs := tmp_path / "in.npz", input_ids=ids)
    np.savez(expected := tmp_path / "out.npz", logits=their_logits(long_source, ids) * 1.01)
    given = Options(whole_length=True, inputs=str(inputs), expected=str(expected))
    with pytest.raises(ValidationError, match="--expected") as caught:
        validate_against(Bundle.open(long_bundle), str(long_source), given)
    assert failed(caught) == {("forward", "expected")}
    assert {"whole length", "user's"} <= {c["case"] for c in caught.value.details["comparisons"]}
    np.savez(inputs, input_ids=[text(2049)])
    with pytest.raises(InputError, match="compiled for 2048"):
        validate_against(Bundle.open(long_bundle), str(long_source), Options(inputs=str(inputs)))


@slow
def test_projected_memory_follows_the_length_of_the_inputs(long_source, tmp_path):
    def projected(tokens=0, **options):
        if tokens:
            options["inputs"] = str(tmp_path / f"{tokens}.npz")
            np.savez(options["inputs"], input_ids=[text(tokens)])
        return plan_for(long_source, **options).projection.task_bytes["validate"]

    assert projected(128) < projected(200) < projected(2048)
    assert projected(128) < projected(whole_length=True) <= projected(2048)


@slow
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_honest_model_passes_at_the_last_of_131072_positions(tmp_path, dtype):
    source = tiny_checkpoint(tmp_path / "m", layers=1, max_position_embeddings=1 << 17)
    convert_directly(source, tmp_path / "b", seq_len=1 << 17, dtype=dtype)
    found = json.loads((tmp_path / "b/reports/validation.json").read_text())["comparisons"]
    assert {"chunk.256.131072", "decode.131072"} <= {each["function"] for each in found}
