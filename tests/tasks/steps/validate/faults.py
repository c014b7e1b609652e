"""Faults to plant in a checkpoint, and what validation then finds."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from hloflow.spec.errors import ValidationError
from hloflow.tasks.sources.transform.pipeline import read_model
from tests.pipeline import convert_directly, job_for

L1, L2 = "model.layers.1.", "model.layers.2."


def scaled(w):
    w[L2 + "self_attn.k_proj.weight"] *= 1.01


CONFIG_FAULTS = {
    "theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 20000.0}},
    "epsilon": {"rms_norm_eps": 1e-6},
    "activation": {"hidden_act": "gelu"},
}


def altered(source, fault, folder):
    shutil.copytree(source, folder)
    if isinstance(fault, dict):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | fault))
    else:
        weights = {k: torch.clone(v) for k, v in load_file(source / "model.safetensors").items()}
        fault(weights)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def failing(source, dest, tamper, **options):
    with pytest.raises(ValidationError) as caught:
        convert_directly(source, dest, tamper=tamper, seq_len=16, **options)
    assert not dest.exists()
    return caught.value


def as_read_from(wrong):
    """A conversion that makes `wrong`'s programs and weights, and asks the true source."""
    job = job_for(wrong, seq_len=16)
    return lambda model: replace(read_model(job), origin=model.origin)
