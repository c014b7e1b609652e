"""Every wrong conversion fails, with the right layer named."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from hloflow.ir import mlir
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.audit.against import validate_against
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, tree
from tests.tasks.steps.validate.faults import (
    CONFIG_FAULTS,
    L1,
    L2,
    altered,
    as_read_from,
    failing,
    scaled,
)


def transposed(w):
    w[L1 + "self_attn.o_proj.weight"] = w[L1 + "self_attn.o_proj.weight"].T.contiguous()


def swap(w, a, b):
    w[a], w[b] = w[b], w[a]


def weights_swapped(w):
    swap(w, L1 + "mlp.gate_proj.weight", L1 + "mlp.up_proj.weight")


def layers_swapped(w):
    for name in [name for name in w if name.startswith(L1)]:
        swap(w, name, name.replace(L1, L2))


def norm_of_ones(w):
    w[L2 + "input_layernorm.weight"].fill_(1)


def block_zeroed(w):
    w[L1 + "mlp.down_proj.weight"][4:8, 8:16] = 0


def other_rope_layout(w):
    for name in (L1 + "self_attn.q_proj.weight", L1 + "self_attn.k_proj.weight"):
        w[name] = w[name].reshape(-1, 2, 4, 32).transpose(1, 2).reshape(-1, 32).contiguous()


def unvisited_embedding_zeroed(w):
    w["model.embed_tokens.weight"][1, :2] = 0


WEIGHT_FAULTS = {
    transposed: L1 + "self_attn.o_proj.weight",
    weights_swapped: L1 + "mlp.",
    layers_swapped: L1,
    norm_of_ones: L2 + "input_layernorm.weight",
    scaled: L2 + "self_attn.k_proj.weight",
    block_zeroed: L1 + "mlp.down_proj.weight",
    other_rope_layout: L1 + "self_attn.",
    unvisited_embedding_zeroed: "model.embed_tokens.weight",
}
FAULTS = [
    *(pytest.param(f, where, id=f.__name__) for f, where in WEIGHT_FAULTS.items()),
    *(pytest.param(change, "model.layers.0", id=name) for name, change in CONFIG_FAULTS.items()),
]


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def source(request, tmp_path_factory):
    folder = tiny_checkpoint(
        tmp_path_factory.mktemp("source"), dtype=request.param, rms_norm_eps=1e-5
    )
    # Embeddings as small as a trained model's, which is where a norm's epsilon has any effect.
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"] *= 0.05 / weights["model.embed_tokens.weight"].std()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def good(source, tmp_path_factory):
    dest = tmp_path_factory.mktemp("good") / "bundle"
    convert_directly(source, dest, seq_len=16)
    return Bundle.open(dest)


@pytest.mark.parametrize(("fault", "where"), FAULTS)
def test_fault_in_the_conversion_is_caught_at_its_layer(fault, where, source, tmp_path):
    error = failing(
        source, tmp_path / "b", as_read_from(altered(source, fault, tmp_path / "wrong"))
    )
    assert error.details["first_failure"].startswith(where)
    if fault is not unvisited_embedding_zeroed:  # The numbers alone name the layer too.
        first = next(c for c in error.details["comparisons"] if c["error"] > c["bound"])
        assert (where + ".").startswith(first["stage"] + ".")


@pytest.mark.parametrize(("fault", "where"), FAULTS)
def test_good_bundle_fails_against_an_altered_source(fault, where, source, good, tmp_path):
    before = tree(good.root)
    with pytest.raises(ValidationError) as caught:
        validate_against(good, str(altered(source, fault, tmp_path / "wrong")), Options())
    assert caught.value.details["first_failure"].startswith(where)
    assert tree(good.root) == before
    shutil.rmtree(caught.value.details["reproducer"])


def without_mask(model):
    function = model.functions["forward"]
    position = [operand.name for operand in function.arguments].index("attention_mask")
    with mlir.context():
        module = mlir.parse(function.module)
        block = mlir.body(mlir.functions(module)["main"])
        mask = block.arguments[position]
        ones = mlir.ir.Attribute.parse(f"dense<1> : {mask.type}")
        with mlir.ir.InsertionPoint.at_block_begin(block):
            mask.replace_all_uses_with(mlir.stablehlo.constant(ones))
        return replace(
            model, functions={"forward": replace(function, module=mlir.to_bytecode(module))}
        )


def test_dropped_attention_mask_is_caught_at_the_first_layer(source, tmp_path):
    error = failing(source, tmp_path / "b", without_mask)
    assert error.details["first_failure"] == "model.layers.0"
    assert "padded inputs" in str(error)


def test_bundle_that_ignores_the_mask_fails_against_its_source(source, tmp_path):
    convert_directly(source, tmp_path / "b", tamper=without_mask, seq_len=16, no_validate=True)
    with pytest.raises(ValidationError) as caught:
        validate_against(Bundle.open(tmp_path / "b"), str(source), Options())
    assert caught.value.details["first_failure"] == "model.layers.0"
    shutil.rmtree(caught.value.details["reproducer"])


def test_right_weights_wired_to_the_wrong_arguments_are_caught(source, tmp_path):
    def crossed(model):
        function, other = model.functions["forward"], {"gate": "up", "up": "gate"}
        names = {f"{L2}mlp.{a}_proj.weight": f"{L2}mlp.{b}_proj.weight" for a, b in other.items()}
        arguments = [
            a.model_copy(update={"name": names.get(a.name, a.name)}) for a in function.arguments
        ]
        return replace(model, functions={"forward": replace(function, arguments=tuple(arguments))})

    assert failing(source, tmp_path / "b", crossed).details["first_failure"] == "model.layers.2"


@pytest.mark.slow
def test_diagnosis_gives_a_tolerance_that_passes_and_a_reproducer_that_fails(source, tmp_path):
    tamper = as_read_from(altered(source, CONFIG_FAULTS["activation"], tmp_path / "wrong"))
    error = failing(source, tmp_path / "b", tamper)
    folder, atol = Path(error.details["reproducer"]), error.details["passing_atol"]
    assert str(folder) in str(error) and f"--atol {atol:g}" in str(error)
    assert "model.layers.0" in (folder / "report.html").read_text()
    given = {name: folder / f"{name}.safetensors" for name in ("inputs", "expected")}
    with pytest.raises(ValidationError, match="--expected"):
        convert_directly(folder / "module.mlir", tmp_path / "again", **given)

    failing(source, tmp_path / "b", tamper, atol=atol * 0.8)
    summary = convert_directly(source, tmp_path / "b", tamper=tamper, seq_len=16, atol=atol)
    assert summary.validation.atol == atol


def test_good_bundle_passes_against_its_own_source(source, good):
    report = validate_against(good, str(source), Options(seed=5))
    assert report.status == "passed" and len(report.executables_run) == len(good.manifest.programs)
    assert {c.check for c in report.comparisons} >= {"logic", "chain"}
    assert report.weights_compared == len(good.weights)
    assert all(a.kl < 0.01 and a.top1 > 0.7 for a in report.agreement) and report.agreement
