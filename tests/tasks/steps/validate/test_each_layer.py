"""Only the first layer of a kind is checked in depth, and a fault in any other is still found."""

import json
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hloflow.runtime.check.alike import find_alike
from hloflow.runtime.check.chain import validate_stored
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.audit.against import validate_against
from hloflow.tasks.sources.read.readers import read
from hloflow.tasks.sources.reference.huggingface.layer_kinds import LayerKinds
from tests import exports
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, job_for, reseal
from tests.tasks.steps.validate.faults import L1, L2, altered, failing
from tests.tasks.steps.validate.findings import read as read_report

LAYERS = [f"model.layers.{n}" for n in range(3)]


def checked(bundle, check, case):
    found = read_report(bundle, "validation")["comparisons"]
    return {c["stage"] for c in found if (c["check"], c["case"]) == (check, case)} & {*LAYERS}


def swapped(arguments, one, other):
    def name(own):
        return own.replace(one, other) if one in own else own.replace(other, one)

    return tuple(a.replace(name=name(a.name)) if a.kind == "weight" else a for a in arguments)


def test_every_layer_gets_the_short_text_and_the_first_gets_everything(long_bundle):
    assert (
        checked(long_bundle, "logic", "short")
        == checked(long_bundle, "chain", "short")
        == {*LAYERS}
    )
    for case in ("padded", "unpadded", "border of 2048", "end of 512"):
        assert checked(long_bundle, "logic", case) == {LAYERS[0]}
    report = read_report(long_bundle, "validation")
    assert [each["case"] for each in report["agreement"]] == ["short"]


def test_thorough_gives_every_layer_everything(llama, llama_bundle):
    report = validate_against(Bundle.open(llama_bundle), str(llama), Options(thorough=True))
    for wanted in (("forward", "logic"), ("forward", "shipped"), ("decode", "logic")):
        own = (c for c in report.comparisons if (c.function, c.check) == wanted)
        assert {c.stage for c in own if c.case == "unpadded"} >= {*LAYERS}


@pytest.mark.parametrize(
    "name", ["chunk.256.2048", pytest.param("chunk.16.512", marks=pytest.mark.slow)]
)
def test_two_layers_weights_swapped_in_one_function(name, long_source, long_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(long_bundle, tmp_path / "b"))
    function = bundle.manifest.functions[name]
    stages = (s.replace(arguments=swapped(s.arguments, L1, L2)) for s in function.stages)
    reseal(
        bundle, functions=bundle.manifest.functions | {name: function.replace(stages=tuple(stages))}
    )
    bundle = Bundle.open(bundle.root)
    with pytest.raises(ValidationError, match=r"failed at model\.layers\.1"):
        validate_stored(bundle, None, None, None, True)
    with pytest.raises(ValidationError) as caught:
        validate_against(bundle, str(long_source), Options())
    assert caught.value.details["layer"] == LAYERS[1] and name in str(caught.value)
    shutil.rmtree(caught.value.details["reproducer"])


def test_two_experts_swapped_are_found_although_no_token_visits_them(tmp_path):
    source = tiny_checkpoint(tmp_path / "m", "mixtral", layers=2, num_local_experts=4)

    def tied_router(weights):
        weights[L1 + "block_sparse_moe.gate.weight"].zero_()

    source = altered(source, tied_router, tmp_path / "tied")
    chosen = torch.zeros(1, 4).topk(2).indices[0].tolist()
    one, other = (f"{L1}block_sparse_moe.experts.{n}." for n in range(4) if n not in chosen)

    def crossed(model):
        pair = f"{one}w1.weight", f"{other}w1.weight"
        exchanged = {a: model.weights[b] for a, b in (pair, pair[::-1])}
        return replace(model, weights={**model.weights, **exchanged})

    details = failing(source, tmp_path / "b", crossed, forward_only=True).details
    assert (details["layer"], details["weight"]) == (LAYERS[1], f"{one}w1.weight")


def test_late_layer_with_a_window_that_a_short_text_cannot_show(tmp_path):
    config = {"use_sliding_window": True, "sliding_window": 20}
    kinds = ["full_attention", "full_attention", "sliding_attention"]
    source = tiny_checkpoint(tmp_path / "m", "qwen2", layer_types=kinds, **config)
    plain = altered(source, {"layer_types": kinds[:1] * 3}, tmp_path / "plain")
    options = {"seq_len": 48, "forward_only": True}
    functions = read(job_for(plain, **options)).functions
    with pytest.raises(ValidationError) as caught:
        convert_directly(
            source, tmp_path / "b", tamper=lambda m: replace(m, functions=functions), **options
        )
    found = caught.value.details["comparisons"]
    assert caught.value.details["layer"] == LAYERS[2]
    assert all(c["error"] <= c["bound"] for c in found if c["case"] == "short")


def test_source_tells_layers_apart_by_what_they_do_with_their_number():
    class Layer(torch.nn.Module):
        def __init__(self, number):
            super().__init__()
            self.layer_idx = number

        def forward(self, hidden, positions):
            return hidden * (positions < (1000 if self.layer_idx == 2 else 4000))

    model, positions, hidden = (
        torch.nn.ModuleList(map(Layer, range(4))),
        torch.arange(3),
        torch.ones(3),
    )
    kinds = LayerKinds(model)
    with kinds.watching("0123", ()):
        for layer, own in zip(model, [positions] * 3 + [torch.arange(3)], strict=True):
            hidden = layer(hidden, own)
    first, second, third, fourth = kinds.digests().values()
    assert first == second and len({first, third, fourth}) == 3


@pytest.fixture(scope="module")
def functions(long_bundle):
    return Bundle.open(long_bundle).manifest.functions


@given(data=st.data())
def test_layer_with_any_argument_changed_in_any_function_is_not_left_out(
    functions, long_bundle, data
):
    assert find_alike(functions, LAYERS, {}) == dict.fromkeys(LAYERS[1:], LAYERS[0])
    name, layer = (
        data.draw(st.sampled_from(list(functions))),
        data.draw(st.sampled_from(LAYERS[1:])),
    )
    stages = list(functions[name].stages)
    number = [stage.name for stage in stages].index(layer)
    taken = list(stages[number].arguments)
    at = data.draw(st.integers(0, len(taken) - 1))
    others = [a for stage in stages for a in stage.arguments if a != taken[at]]
    taken[at] = data.draw(st.sampled_from(others))
    stages[number] = stages[number].replace(arguments=tuple(taken))
    changed = functions | {name: functions[name].replace(stages=tuple(stages))}
    assert layer not in find_alike(changed, LAYERS, {})


@pytest.mark.parametrize(
    ("step", "cases"), [(jnp.tanh, {"signed"}), (jnp.sqrt, {"signed", "positive"})]
)
def test_export_makes_fewer_passes_unless_they_would_prove_little(step, cases, tmp_path):
    weights = np.random.default_rng(0).uniform(0, 0.1, (3, 32, 32)).astype("float32")

    def layers(x):
        for weight in weights:
            x = step(x @ weight)
        return x

    source = exports.write_module(tmp_path / "m", layers, np.ones((4, 32), "float32"), kind="text")
    summary = convert_directly(source, tmp_path / "b")
    found = read_report(tmp_path / "b", "validation")["comparisons"]
    assert summary.programs < summary.stages
    assert {c["case"] for c in found if c["check"] == "chain"} == cases
    assert {c["case"] for c in found if c["check"] == "logic"} == {"signed", "positive"}


def test_next_checkpoint_is_not_traced_cut_or_compiled(
    llama, llama_bundle, tmp_path, monkeypatch, in_this_process
):
    def scaled(weights):
        weights[L1 + "mlp.up_proj.weight"] *= 2

    def refuse(*_, **__):
        raise AssertionError("it isn't in the cache")

    monkeypatch.setattr("hloflow.runtime.xla.compiler._compile", refuse)
    monkeypatch.setattr("hloflow.ir.partition.cut.cut", refuse)
    monkeypatch.setattr("torch.export.export", refuse)
    summary = convert_directly(altered(llama, scaled, tmp_path / "m"), tmp_path / "b", seq_len=16)
    tasks = json.loads((tmp_path / "b/reports/run.json").read_text())["validation_tasks"]
    assert summary.validation.status == "passed" and not any(t["resumed"] for t in tasks.values())
    assert checked(tmp_path / "b", "logic", "unpadded") == {LAYERS[0]}
