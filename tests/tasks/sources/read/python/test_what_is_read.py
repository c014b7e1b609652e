"""What a Python model is given and reads: ids, checkpoints, imports and `.pt2` files."""

import json
import os
import py_compile
import runpy
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from tests.pipeline import convert_directly, plan_for
from tests.tasks.sources.read.python.factories import SCALED, TIED, factory

TABLES = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = torch.nn.Embedding(5, 3), torch.nn.Embedding(9, 3)

    def forward(self, whole, columns, clamped, either_end):
        return {
            "whole": self.large(whole.T.long()),
            "columns": self.small(columns[:, 0]) + self.large(columns[:, 1]),
            "clamped": self.small(clamped.clamp(0, 4)),
            "either_end": self.small.weight[either_end],
        }

def build():
    ids = torch.tensor([[0, 1], [2, 3]])
    return Net(), (ids.int(), ids, ids, ids)
"""


def test_id_out_of_range_never_gives_plausible_numbers(tmp_path):
    convert_directly(factory(tmp_path, TABLES), tmp_path / "b")
    loaded = load(tmp_path / "b")
    torch.manual_seed(0)
    exec(TABLES, names := {})
    model = names["Net"]()
    edges = {"whole": [0, 8], "columns": [4, 8], "clamped": [-7, 99], "either_end": [-5, 4]}
    edges = {name: np.array([row, row]) for name, row in edges.items()}
    for name, theirs in model(**{n: torch.tensor(a) for n, a in edges.items()}).items():
        np.testing.assert_allclose(loaded(**edges)[name], theirs.detach(), atol=1e-6)
    for bad in (9, -1):
        with pytest.raises(InputError, match=f"whole holds {bad}, and must lie between 0 and 8"):
            loaded(**edges | {"whole": np.full((2, 2), bad)})
    for name, bad in [("columns", 5), ("columns", 2**32), ("either_end", 5), ("either_end", -6)]:
        given = edges | {name: np.full((2, 2), bad)}
        with pytest.raises(IndexError):
            model(**{n: torch.tensor(a) for n, a in given.items()})
        with pytest.raises(InputError, match=f"gets an index outside -?[05] to 4, for this {name}"):
            loaded(**given)


COMPUTED = """
import torch
import torch.nn.functional as F

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(12, 3)

    def forward(self, x, ids):
        return x + self.table(ids + 2)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("labels", torch.arange(10, 19))
        self.blocks = torch.nn.ModuleList([Block(), Block()])

    def forward(self, shifted, scores, target, divisor, layered, wrapped):
        x = torch.zeros(2, 3)
        for block in self.blocks:
            x = block(x, layered)
        return {
            "label": self.labels[shifted + 1],
            "best": self.labels[(scores + torch.arange(10, 0, -1) * 9).argmax(-1)],
            "loss": F.cross_entropy(scores, target),
            "share": 100 // (divisor + 1),
            "x": x,
            "wrapped": torch.take_along_dim(scores[0], wrapped, 0),
        }

def build():
    ids = torch.tensor([0, 3])
    return Net(), (ids, torch.ones(2, 10), ids, ids, ids, ids)
"""


def test_bundle_raises_just_where_pytorch_does(tmp_path):
    convert_directly(factory(tmp_path, COMPUTED), tmp_path / "b")
    loaded = load(tmp_path / "b")
    torch.manual_seed(0)
    exec(COMPUTED, names := {})
    model = names["Net"]()
    good = {
        "shifted": [7, -10],
        "scores": np.eye(2, 10, 7, "float32") * 100,
        "target": [9, -100],
        "divisor": [-3, 6],
        "layered": [9, -2],
        "wrapped": [-13, 25],
    }
    theirs, ours = model(**{n: torch.tensor(a) for n, a in good.items()}), loaded(**good)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name].detach(), atol=1e-5)
    bad = {
        "shifted": [8, 0],
        "scores": np.eye(2, 10, 8, "float32") * 100,
        "target": [10, 0],
        "divisor": [-1, 1],
        "layered": [10, 0],
    }
    for name, value in bad.items():
        given = good | {name: value}
        with pytest.raises((IndexError, RuntimeError)):
            model(**{n: torch.tensor(a) for n, a in given.items()})
        with pytest.raises(InputError, match=f"for this {name}"):
            loaded(**given)


LINEAR = {
    "torch": "import torch\ndef build(): return torch.nn.Linear(4, 4, False), torch.ones(2, 4)",
    "jax": "import numpy as n\ndef build(): return lambda p, x: x @ p['weight'], n.ones(4, 'f')",
    "jax tree": "import jax, numpy\ndef build(): return (lambda p, x: x @ p['weight'],"
    " numpy.ones((2, 4), 'f4'), {'weight': jax.ShapeDtypeStruct((4, 4), 'f4')})",
}


@pytest.mark.parametrize("kind", LINEAR)
def test_trained_tensor_that_the_model_ignores_is_refused_until_it_is_named(tmp_path, kind):
    source, path = factory(tmp_path, LINEAR[kind]), tmp_path / "w.safetensors"
    save_file({n: np.eye(4, dtype="f4") for n in ("weight", "score.weight", "opt_state.mu")}, path)
    with pytest.raises(InputError, match=r"doesn't use: score\.weight\n"):
        plan_for(source, checkpoint=path)
    notes = " ".join(plan_for(source, checkpoint=path, leave_out=["score"]).notes)
    assert "score.weight" in notes and "opt_state.mu" in notes


@pytest.mark.slow
def test_tied_weights_that_the_checkpoint_trained_apart_are_refused(tmp_path):
    source, path = factory(tmp_path, TIED), tmp_path / "w.safetensors"
    state = runpy.run_path(str(tmp_path / "model.py"))["Net"]().state_dict()
    safetensors.torch.save_file(state | {"b.weight": -state["a.weight"]}, path)
    with pytest.raises(InputError, match=r"doesn't use: b\.weight\n"):
        convert_directly(source, tmp_path / "b", checkpoint=path)


@pytest.mark.slow
def test_parameter_is_not_bound_by_its_shape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, path = factory(tmp_path, LINEAR["jax tree"]), tmp_path / "w.safetensors"
    save_file({"other": 2 * np.eye(4, dtype="f4")}, path)
    with pytest.raises(InputError, match="--mapping"):
        plan_for(source, checkpoint=path)
    (tmp_path / "map").write_text('{"weight": "other"}')
    convert_directly(source, tmp_path / "b", checkpoint=path, mapping=tmp_path / "map")
    assert (load(tmp_path / "b")(x=np.ones((2, 4), "f4"))["out0"] == 2).all()


SIBLING = """
    import pathlib, sys
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
    from common import factor"""


@pytest.mark.parametrize("stale_bytecode", [False, True])
def test_module_from_a_sibling_folder_is_read_afresh(tmp_path, stale_bytecode):
    for name in ("models", "common"):
        (tmp_path / name).mkdir()
    shared = tmp_path / "common" / "factor.py"
    shared.write_text("FACTOR = 2")
    source = factory(tmp_path / "models", SIBLING + SCALED.format(factor="factor.FACTOR"))
    convert_directly(source, tmp_path / "b")
    before = shared.stat()
    if stale_bytecode:
        py_compile.compile(str(shared))
    shared.write_text("FACTOR = 3")
    os.utime(shared, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not convert_directly(source, tmp_path / "b", overwrite=True).up_to_date
    assert (load(tmp_path / "b")(x=np.ones((2, 16), "f4"))["out0"] == 3).all()


class Halves(torch.nn.Module):
    def forward(self, x):
        return torch.cat([x, x[: x.shape[0] // 2] * x.shape[0] ** 0.5]).flatten()


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    path, open_batch = tmp_path_factory.mktemp("pt2") / "m.pt2", {0: torch.export.Dim.AUTO}
    program = torch.export.export(Halves(), (torch.ones(6, 3),), dynamic_shapes=(open_batch,))
    torch.export.save(program, path)
    return path


def test_arithmetic_on_shapes_needs_no_trust(dynamic, tmp_path):
    convert_directly(dynamic, tmp_path / "b", input_shape=["x=8x3"])
    x = torch.arange(24.0).reshape(8, 3)
    np.testing.assert_allclose(load(tmp_path / "b")(x=x.numpy())["out0"], Halves()(x), rtol=1e-6)


def replaced(value, key, text):
    if isinstance(value, dict):
        return {k: text if k == key else replaced(v, key, text) for k, v in value.items()}
    return [replaced(each, key, text) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("expr_str", "open('{}', 'w').close() or 6"),
        ("expr_str", "Max(\"open('{}', 'w').close() or 6\", 2)"),
        ("expr_str", "Symbol('s0').name.__len__()"),
        ("forward_arg_names", ["x=open('{}', 'w')"]),
        ("target", "torch.os.getcwd"),
    ],
)
def test_python_in_a_pt2_file_is_refused_and_never_runs(dynamic, tmp_path, key, text):
    sign = tmp_path / "ran"
    text = json.loads(json.dumps(text).replace("{}", str(sign)))
    with zipfile.ZipFile(dynamic) as old, zipfile.ZipFile(tmp_path / "m.pt2", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if "/models/" in name:
                content = json.dumps(replaced(json.loads(content), key, text))
            new.writestr(name, content)
    with pytest.raises(InputError, match="--trust-remote-code"):
        plan_for(tmp_path / "m.pt2")
    assert not sign.exists()
