"""Arguments find their weights by name, and never by a guess."""

from __future__ import annotations

import json
from pathlib import Path

import h5py
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.spec.errors import InputError
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.tasks.base.model import Query
from tests import exports
from tests.exports import IDS, read_model, run_model
from tests.pipeline import oracle_of


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def bound(arguments: dict[str, int], keys: dict[str, int], **options: str) -> list[str]:
    """What each argument takes, of a module and a checkpoint of vectors of these lengths."""
    declared = ", ".join(
        f"%a{n}: tensor<{size}xf32>" + (f' loc("{name}")' if name[0] != "%" else "")
        for n, (name, size) in enumerate(arguments.items())
    )
    Path("m.mlir").write_text(f"func.func @main({declared}) {{ return }}")
    save_file({key: np.ones(size, np.float32) for key, size in keys.items()}, "weights")
    model = read_model(Path("m.mlir").absolute(), checkpoint="weights", **options)
    return [a.name if a.kind == "weight" else "input" for a in model.functions["main"].arguments]


@pytest.mark.parametrize(
    "form", ["a.{}", "a/{}", "params.a.{}", "params['a']['{}']", "state/params/a/{}", "a.{}.value"]
)
def test_paths_match_however_they_are_spelled(form: str) -> None:
    keys = [form.format("b"), form.format("c")]
    arguments = {"params['a']['b']": 2, "params['a']['c']": 2, "x": 2}
    assert bound(arguments, dict.fromkeys(keys, 2)) == [*keys, "input"]


@pytest.mark.parametrize("form", ["states.{}", "states[{}]", "states/{}", "{}"])
def test_numbered_weights_are_not_taken_by_numbered_inputs(form: str) -> None:
    arguments = ["states[0]", "states[1]", "states[2]", "inputs[0][0]", "inputs[0][1]"]
    keys = [form.format(n) for n in range(3)]
    assert bound(dict.fromkeys(arguments, 2), dict.fromkeys(keys, 2)) == [*keys, "input", "input"]


def test_own_root_wins_over_a_second_copy_of_the_weights() -> None:
    assert bound({"params['w']": 2}, {"ema.w": 2, "params.w": 2}, leave_out="ema") == ["params.w"]
    with pytest.raises(InputError, match="--mapping"):
        bound({"p['w']": 2}, {"ema.w": 2, "params.w": 2})


def test_weight_of_another_layer_is_never_borrowed() -> None:
    with pytest.raises(InputError, match=r"no weight for p\['l1'\]\['w'\]"):
        bound(
            {"p['l0']['w']": 2, "p['l0']['b']": 2, "p['l1']['w']": 2},
            {"l0.w": 2, "l0.b": 2, "l2.w": 2},
        )


def test_shapes_never_decide() -> None:
    arguments, keys = {"%0": 32, "%1": 128, "%2": 16}, {"kernel": 128, "ema_stats": 32}
    with pytest.raises(InputError, match=r'(?s)"arg1": "\? .*kernel.*"arg2": null.*--mapping'):
        bound(arguments, keys)
    Path("map").write_text('{"arg1": "kernel"}')
    with pytest.raises(InputError, match=r"(?s)arg0 could be ema_stats.*--leave-out ema_stats"):
        bound(arguments, keys, mapping="map")
    found = bound(arguments, keys, mapping="map", leave_out="ema_stats")
    assert found == ["input", "kernel", "input"]
    with pytest.raises(InputError, match="the name or the shape"):
        bound({"%0": 2}, {"a": 3})


def test_trained_tensor_that_no_argument_takes_is_refused() -> None:
    harmless = {"w": 2, "opt_state.0.mu.w": 2, "step": 1, "dropout.rngs.key": 2}
    assert bound({"w": 2, "%1": 2}, harmless) == ["w", "input"]
    with pytest.raises(InputError, match=r"doesn't use: head\.w\n"):
        bound({"w": 2}, harmless | {"head.w": 3})


def test_doubt_leaves_a_mapping_file_that_settles_it(tmp_path: Path) -> None:
    arguments, keys = {"%0": 2, "%1": 2, "%2": 3, "%3": 4}, {"a": 2, "b": 2, "c": 3}
    (tmp_path / "m.mapping.json").write_text("mine")
    with pytest.raises(InputError, match=r"--mapping .*m\.mapping\.2\.json") as raised:
        bound(arguments, keys)
    path = Path(raised.value.details["mapping"])
    assert (tmp_path / "m.mapping.json").read_text() == "mine"
    with pytest.raises(InputError, match="isn't filled in for arg0, arg1, arg2"):
        bound(arguments, keys, mapping=str(path))
    chosen = {"arg0": "b", "arg1": "a", "arg2": "c"}
    path.write_text(json.dumps(json.loads(path.read_text()) | chosen))
    assert bound(arguments, keys, mapping=str(path)) == ["b", "a", "c", "input"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "isn't JSON"),
        ("[]", "isn't a mapping"),
        ('{"x": "a"}', "names x"),
        ('{"w": "z"}', "lacks"),
        ('{"w": "a", "w": null}', "gives w twice"),
    ],
)
def test_bad_mapping_is_refused(text: str, cause: str) -> None:
    Path("map").write_text(text)
    with pytest.raises(InputError, match=cause):
        bound({"w": 2}, {"a": 2}, mapping="map")


def test_wrong_shape_or_lossy_type_is_refused(tmp_path: Path) -> None:
    with pytest.raises(InputError, match=r"float32\[3\], but the argument w is float32\[2\]"):
        bound({"w": 2}, {"w": 3})
    np.savez("exact", w=np.array([0.5, 3]))
    np.savez("lossy", w=np.array([0.1, 3]))
    model = read_model(tmp_path / "m.mlir", checkpoint="exact.npz")
    assert model.weights["w"].read().tobytes() == np.array([0.5, 3], np.float32).tobytes()
    with pytest.raises(InputError, match=r"can't hold its value 0\.1"):
        read_model(tmp_path / "m.mlir", checkpoint="lossy.npz")


@pytest.mark.parametrize(
    "form", ["safetensors", "npz", pytest.param("orbax", marks=pytest.mark.slow)]
)
def test_scanned_model_runs_on_its_checkpoint(form: str, tmp_path: Path) -> None:
    params = exports.parameters()
    path = exports.write_module(
        tmp_path / "m", exports.scanned_transformer, params, IDS, kind="text"
    )
    assert len(read_model(path).functions["main"].inputs) == 8
    flat = {f"blocks.{name}": weight for name, weight in params["blocks"].items()}
    flat |= {"embed": params["embed"], "head": params["head"]}
    if form == "safetensors":
        save_file(flat, tmp_path / "saved")
    elif form == "npz":
        with open(tmp_path / "saved", "wb") as file:
            np.savez_compressed(file, **flat)
    else:
        import orbax.checkpoint

        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", params)
    model = read_model(path, checkpoint=tmp_path / "saved")
    assert model.weights.keys() == flat.keys()
    assert oracle_of(model).checksums() == {n: w.checksum() for n, w in model.weights.items()}
    (answer,) = oracle_of(model).answer([Query("main", {"ids": IDS}, wide=False)])
    for found in (run_model(model, ids=IDS), answer):
        np.testing.assert_allclose(
            found["logits"], exports.transformer(params, IDS)["logits"], atol=1e-5
        )


WEIGHTS = [np.random.default_rng(n).standard_normal((4, 4), np.float32) for n in range(3)]
LAYERS = ("query", "key", "value")


def listed(scoped: bool) -> Path:
    """Keras passes the weights as a list, and runs each layer in a scope of its name."""

    def model(variables, x):
        for name, weight in zip(LAYERS, variables, strict=True):
            with jax.named_scope(f"model/{name}" if scoped else "model"):
                x = jax.numpy.tanh(x @ weight)
        return x

    return exports.write_module(Path("m").absolute(), model, WEIGHTS, WEIGHTS[0], kind="jax.export")


def save_as_keras(path: str) -> None:
    """It names groups after attributes, and writes them in the order of those names."""
    with h5py.File(path, "w") as root:
        for name, weight in sorted(zip(LAYERS, WEIGHTS, strict=True), key=lambda pair: pair[0]):
            root[f"layers/_{name}_dense/vars/0"] = weight
            root[f"layers/_{name}_dense/vars"].attrs["name"] = name
        root["optimizer/vars/0"] = np.int32(7)


@pytest.mark.parametrize("form", ["npz", "numbered", "scopes", "h5"])
def test_list_of_weights_gets_a_finished_mapping_to_confirm(form: str) -> None:
    source, named = listed(form in ("scopes", "h5")), dict(zip(LAYERS, WEIGHTS, strict=True))
    with open("saved", "wb") as file:
        np.savez(file, **named)
    if form == "h5":
        save_as_keras("saved")
    elif form == "scopes":
        save_file({f"{name}/kernel": weight for name, weight in named.items()}, "saved")
    elif form == "numbered":
        save_file({f"w{n}": weight for n, weight in enumerate(WEIGHTS, 9)}, "saved")
    with pytest.raises(InputError, match=r"Check .*m\.mapping\.json") as refusal:
        read_model(source, checkpoint="saved")
    model = read_model(source, checkpoint="saved", mapping=refusal.value.details["mapping"])
    x = expected = WEIGHTS[0]
    for weight in WEIGHTS:
        expected = np.tanh(expected @ weight)
    np.testing.assert_allclose(run_model(model, x=x)["out0"], expected, atol=1e-5)
    assert oracle_of(model).checksums() == {n: w.checksum() for n, w in model.weights.items()}


def test_order_of_a_format_that_sorts_its_names_is_never_offered() -> None:
    save_file(dict(zip(LAYERS, WEIGHTS, strict=True)), "saved")
    with pytest.raises(InputError, match="Fill in"):
        read_model(listed(scoped=False), checkpoint="saved")


def test_hdf5_holds_bfloat16_as_keras_writes_it_and_no_other_file(tmp_path: Path) -> None:
    half = WEIGHTS[0].astype(ml_dtypes.bfloat16)
    with h5py.File("w.h5", "w") as root:
        root.create_dataset("w", data=half.view("V2")).attrs["dtype"] = "bfloat16"
    assert open_checkpoint("w.h5")["w"].rows(1, 3).read().tobytes() == half[1:3].tobytes()
    Path("cut.h5").write_bytes(Path("w.h5").read_bytes()[:-10])
    with pytest.raises(InputError, match="truncated or damaged HDF5"):
        open_checkpoint("cut.h5")
    with h5py.File("w.h5", "w") as root:
        root.create_dataset("w", (4,), "u1", external=[("cut.h5", 0, 4)])
    with pytest.raises(InputError, match="kept in another file"):
        open_checkpoint("w.h5")


def test_second_checkpoint_adds_a_table_that_the_first_lacks(hloflow, llama) -> None:
    with pytest.raises(InputError, match="a second --checkpoint"):
        bound({"p['w']": 2, "p['inv_freq']": 3}, {"w": 2})
    np.savez("table", inv_freq=np.ones(3, "f4"))
    both = "--checkpoint", "weights", "--checkpoint", "table.npz"
    assert hloflow("inspect", "m.mlir", *both, "--json").json["weights"].keys() == {"w", "inv_freq"}
    assert "second --checkpoint" in hloflow("plan", llama, *both).err
    assert "may be given twice" in hloflow("plan", "m.mlir", *both, "--checkpoint", "m.mlir").err
    np.savez("table", w=np.ones(2, "f4"))
    assert "both " in hloflow("plan", "m.mlir", *both).err
