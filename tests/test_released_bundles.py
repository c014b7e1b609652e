"""A bundle of each format. Never make these again: a later format gets folders of its own."""

import json
import runpy
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from hloflow.runtime import load
from hloflow.runtime.generate import session
from hloflow.spec.errors import InputError
from hloflow.spec.export import ExportOptions
from hloflow.spec.manifest import Manifest
from hloflow.spec.migration import upgraded
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.job import Job
from hloflow.tasks.operations.export.exporter import is_exported
from tests import stacked
from tests.checkpoints import tiny_checkpoint, tiny_model
from tests.paths import BUNDLES
from tests.pipeline import convert_directly, reseal


@pytest.mark.parametrize(
    "name",
    [
        "v1-safetensors",
        "v1-zarr",
        "v2-chunks",
        "v3-packed",
        "v1-stacked",
        "v4-stacked",
        "v5-chunks",
        "v5-experts",
    ],
)
def test_it_verifies_and_matches_the_reference_values_that_it_carries(name, hloflow):
    assert hloflow("verify", BUNDLES / name).code == 0
    for trust in ([], ["--no-executables"]):
        assert hloflow("validate", BUNDLES / name, "--json", *trust).json["status"] == "passed"


def test_export_in_zarr_gives_what_its_function_gives(example):
    x = np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16)
    theirs = runpy.run_path(example.with_suffix(".py"))["mlp"](x)
    np.testing.assert_allclose(load(BUNDLES / "v1-zarr")(arg0=x)["out0"], theirs, atol=1e-6)


def test_checkpoint_in_safetensors_gives_transformers_logits_and_decodes():
    ids, loaded = [5, 17, 40, 8], load(BUNDLES / "v1-safetensors")
    model = tiny_model(layers=2)
    stored = {name: loaded.weights[name].read().astype("float32") for name in model.state_dict()}
    model.load_state_dict({name: torch.from_numpy(array) for name, array in stored.items()})
    theirs = model(torch.tensor([ids])).logits.detach().numpy()
    ours = loaded(input_ids=[ids])["logits"].astype("float32")
    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)
    tokens = list(session.greedy(loaded, ids, 3))
    assert len(tokens) == 3 and tokens[0] == ours[0, -1].argmax()


def test_bundle_with_chunks_gives_transformers_logits_at_its_whole_length():
    ids, loaded = np.arange(260)[None] % 90, load(BUNDLES / "v2-chunks")
    model = tiny_model(layers=1, max_position_embeddings=260)
    model.load_state_dict({n: torch.tensor(loaded.weights[n].read()) for n in model.state_dict()})
    theirs = model(torch.tensor(ids)).logits.detach().numpy()
    np.testing.assert_allclose(loaded(input_ids=ids)["logits"], theirs, atol=1e-4)


def test_packed_bundle_decodes_and_generates_what_its_checkpoints_maker_did():
    loaded = load(BUNDLES / "v3-packed")
    told = json.loads(
        BUNDLES.with_name("fixtures").joinpath("quantised/nf4-double/expected.json").read_text()
    )
    assert loaded.manifest.packed.keys() == told["weights"].keys()
    assert list(session.greedy(loaded, told["prompt"], 6)) == told["generated"]


@pytest.mark.parametrize("name", ["v1-safetensors", "v2-chunks"])
def test_it_is_still_up_to_date_for_its_job(name, tmp_path):
    """The source is put together again from what the bundle holds."""
    bundle, source = Bundle.open(shutil.copytree(BUNDLES / name, tmp_path / "b")), tmp_path / "m"
    if any(bundle.manifest.job.versions[each] != version(each) for each in ("jax", "transformers")):
        pytest.skip("other libraries may trace other programs from a source that was saved again")
    shutil.copytree(Path(bundle.root, "assets"), source, ignore=shutil.ignore_patterns("tokens.*"))
    saved = (n for n, weight in bundle.manifest.weights.items() if not weight.buffer)
    save_file({n: bundle.weights[n].read() for n in saved}, source / "model.safetensors")
    options = bundle.manifest.job.options
    again = options | {"target": options["target"] or "none"}
    assert convert_directly(source, bundle.root, **again).up_to_date


def test_older_manifest_gets_the_record_that_a_conversion_now_writes():
    old, new = (Bundle.open(BUNDLES / name).manifest for name in ("v2-chunks", "v5-chunks"))
    assert old.functions == new.functions
    chunk = old.functions["chunk.16.260"]
    assert (chunk.role, chunk.sizes) == ("chunk", {"batch": 1, "tokens": 16, "slots": 260})
    assert [(s.holds, s.batch_axis, s.slot_axis) for s in chunk.state] == [
        ("keys", 0, 2),
        ("values", 0, 2),
    ]
    assert chunk.head.input == "model.layers.0:out"


def test_functions_are_known_by_their_roles_and_not_by_their_names(tmp_path, hloflow):
    bundle = Bundle.open(shutil.copytree(BUNDLES / "v5-chunks", tmp_path / "b"))
    prompt, made = list(range(3, 60)), bundle.manifest
    wanted = list(session.greedy(load(bundle.root), prompt, 4))
    names = {name: f"f{number}" for number, name in enumerate(made.functions)}
    cases = tuple(case.replace(function=names[case.function]) for case in made.validation.cases)
    functions = {names[name]: function for name, function in made.functions.items()}
    reseal(bundle, functions=functions, validation=made.validation.replace(cases=cases))
    assert list(session.greedy(load(bundle.root), prompt, 4)) == wanted
    assert hloflow("validate", bundle.root).code == 0


def test_export_of_an_earlier_release_is_still_up_to_date():
    options = ExportOptions(to="stablehlo", function="decode", weights="arguments")
    dest = BUNDLES.with_name("fixtures") / "exports" / "0.2.0" / "decode.mlirbc"
    assert is_exported(str(BUNDLES / "v1-safetensors"), str(dest), options)


@pytest.mark.parametrize("name", ["v1-stacked", "v4-stacked"])
def test_stacked_export_runs_in_either_order_and_by_either_spelling(name):
    params = stacked.weights() | {"head": np.eye(stacked.WIDTH, dtype="f4")}
    loaded, x = load(BUNDLES / name), params["embed"][:2]
    for names in (("state['x']", "state['total']"), ("state.x", "state.total"), ("x", "total")):
        found = loaded.run(dict(zip(names, (x, 0.0), strict=True)))["x"]
        np.testing.assert_allclose(found, stacked.expected(params, np.arange(2)), atol=2e-5)
    np.testing.assert_array_equal(loaded.weights["up"][:, 3], params["stack"]["up"][3])


def test_export_that_is_now_cut_otherwise_is_still_its_old_bundles_source(tmp_path):
    """The stored source has the recorded digest. One that is exported again must be validated."""
    dest = shutil.copytree(BUNDLES / "v1-stacked", tmp_path / "bundle")
    stored = BUNDLES.with_name("fixtures") / "stacked"
    again, checkpoint = stacked.write_stateful(tmp_path / "again")
    for source in (stored / "model.jaxexport", again):
        assert convert_directly(source, dest, checkpoint=checkpoint, target="none").up_to_date
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacked.jnp, "tanh", stacked.jnp.sin)
        changed = stacked.write_stateful(tmp_path / "changed")[0]
    with pytest.raises(InputError, match="a bundle of another source"):
        convert_directly(changed, dest, checkpoint=checkpoint, target="none")


def test_bundle_of_only_the_main_function_is_still_up_to_date(mlp_bundle, example, tmp_path):
    """Earlier releases passed over a module's other public functions."""
    other = "func.func public @other(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    head, main, rest = example.read_text().partition("func.func")
    (source := tmp_path / "mlp.mlir").write_text(f"{head}{other}\n{main}{rest}")
    bundle = Bundle.open(shutil.copytree(mlp_bundle, tmp_path / "b"))
    with pytest.raises(InputError, match="a bundle of another source"):
        convert_directly(source, bundle.root)
    reseal(bundle, job=bundle.manifest.job.replace(reader=1))
    assert convert_directly(source, bundle.root).up_to_date


def test_checkpoint_that_is_now_traced_otherwise_is_still_its_old_bundles_source(
    llama, llama_bundle, tmp_path
):
    bundle, source = Bundle.open(shutil.copytree(llama_bundle, tmp_path / "b")), tmp_path / "m"
    shutil.copytree(llama, source, copy_function=shutil.copy)
    reseal(bundle, job=bundle.manifest.job.replace(reader=1, recipe="0" * 64))
    assert convert_directly(source, bundle.root, seq_len=16).up_to_date
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(InputError, match="a bundle of another source"):
        convert_directly(source, bundle.root, seq_len=16)


def test_older_bundle_whose_config_was_misread_is_no_longer_up_to_date(tmp_path, monkeypatch):
    """The fixed fingerprint stands for files that were the same when that release read them."""
    monkeypatch.setattr(Job, "fingerprint", lambda *_: "untouched")
    source = tiny_checkpoint(tmp_path / "m", "qwen3", layers=1)
    quick = {"seq_len": 8, "forward_only": True, "target": "none", "no_validate": True}
    made = Bundle.open(convert_directly(source, tmp_path / "b", **quick).dest)
    reseal(made, job=made.manifest.job.replace(reader=1))
    assert convert_directly(source, made.root, **quick).up_to_date
    config = json.loads((source / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 1e6
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="rope_theta"):
        convert_directly(source, made.root, **quick)


def test_an_older_manifests_prose_is_read_as_data():
    stored = json.loads((BUNDLES / "v2-chunks" / "manifest.json").read_text())
    stored["notes"] = ["A note.", "warning: it doesn't fit."]
    manifest = Manifest.model_validate(upgraded(stored))
    assert (manifest.notes, manifest.warnings) == (("A note.",), ("it doesn't fit.",))
    assert manifest.job.frontend == "pytorch"
    assert Bundle.open(BUNDLES / "v1-stacked").manifest.job.frontend == "stablehlo"
