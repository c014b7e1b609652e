"""A reader that gives a tensor the wrong name is caught, since the reference renames for itself."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hloflow.spec.errors import ValidationError
from hloflow.storage.checkpoints import wrappers
from hloflow.tasks.sources.read.huggingface import parameters
from hloflow.tasks.sources.reference.unwrapping import without_wrappers
from tests.pipeline import convert_directly

SMALL = {"seq_len": 8, "forward_only": True, "target": ["none"]}
PAIR = """
from collections import OrderedDict
import torch

def build():
    layers = OrderedDict((n, torch.nn.Linear(4, 4, bias=False)) for n in ("gate_proj", "up_proj"))
    return torch.nn.Sequential(layers), torch.ones(2, 4)
"""


def exchanged(name):
    """The two weights have one shape, so only their values can tell."""
    return name.replace("gate_proj", "up_proj") if "gate_" in name else name.replace("up_", "gate_")


@pytest.fixture
def wrapped(llama, tmp_path, in_this_process, empty_cache):
    weights = shutil.copytree(llama, tmp_path / "m") / "model.safetensors"
    save_file({f"module._orig_mod.{k}": t.clone() for k, t in load_file(weights).items()}, weights)
    return weights.parent


def test_a_fault_in_removing_wrappers_prefixes_fails_validation(wrapped, tmp_path, monkeypatch):
    assert convert_directly(wrapped, tmp_path / "right", **SMALL).validation.status == "passed"
    right = wrappers.plain_names
    monkeypatch.setattr(
        wrappers, "plain_names", lambda keys: {k: exchanged(n) for k, n in right(keys).items()}
    )
    with pytest.raises(ValidationError, match=r"(gate|up)_proj"):
        convert_directly(wrapped, tmp_path / "wrong", **SMALL)
    assert not (tmp_path / "wrong").exists()


@pytest.mark.slow
def test_a_fault_in_matching_keys_with_parameters_fails_validation(wrapped, tmp_path, monkeypatch):
    right = parameters.destinations
    monkeypatch.setattr(
        parameters,
        "destinations",
        lambda *given: ((key, exchanged(slot), rule) for key, slot, rule in right(*given)),
    )
    with pytest.raises(ValidationError, match=r"layers\.0"):
        convert_directly(wrapped, tmp_path / "wrong", **SMALL)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (["module.module.a", "module.a"], ["module.a", "a"]),
        (["module.a", "b"], ["module.a", "b"]),
        (["_orig_mod.module._fsdp_wrapped_module.a._checkpoint_wrapped_module.b"], ["a.b"]),
        (["my_orig_mod.a"], ["my_orig_mod.a"]),
    ],
)
def test_the_reference_removes_only_what_wrappers_added(keys, names):
    assert without_wrappers({key: key for key in keys}) == dict(zip(names, keys, strict=True))


@pytest.mark.slow
def test_a_factorys_reference_also_renames_for_itself(tmp_path, monkeypatch, in_this_process):
    (tmp_path / "pair.py").write_text(PAIR)
    weights = {f"_orig_mod.{name}_proj.weight": torch.randn(4, 4) for name in ("gate", "up")}
    save_file(weights, checkpoint := tmp_path / "w.safetensors")
    source, right = f"{tmp_path}/pair.py:build", wrappers.plain_names
    summary = convert_directly(source, tmp_path / "right", checkpoint=checkpoint)
    assert summary.validation.status == "passed"
    monkeypatch.setattr(
        wrappers, "plain_names", lambda keys: {k: exchanged(n) for k, n in right(keys).items()}
    )
    with pytest.raises(ValidationError, match=r"(gate|up)_proj"):
        convert_directly(source, tmp_path / "wrong", checkpoint=checkpoint)
