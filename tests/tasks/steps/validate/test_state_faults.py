"""Faults planted in a recurrent or an indexed state fail validation, at their layer."""

import shutil
from dataclasses import replace

import jax.numpy as jnp
import pytest
import torch

from hloflow.spec.errors import ValidationError
from hloflow.tasks.sources.read.huggingface.mixers import Mixers
from hloflow.tasks.sources.read.torch.lowering import recurrence
from hloflow.tasks.sources.transform.pipeline import read_model
from scripts.architectures.trial import save_tiny
from tests.pipeline import convert_directly, job_for
from tests.tasks.steps.validate.faults import altered

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_this_process", "empty_cache")]


def failure(source, dest, **options):
    """The layer that is blamed, and the functions that fail."""
    with pytest.raises(ValidationError) as caught:
        convert_directly(source, dest, seq_len=300, **options)
    details = caught.value.details
    shutil.rmtree(details["reproducer"])
    assert not dest.exists()
    failed = (c for c in details["comparisons"] if c["error"] > c["bound"] or c["problem"])
    return details["layer"], {each["function"] for each in failed}


def not_carried(monkeypatch):
    right = Mixers.looped

    def wrong(self, given, live):
        dropped = {n: t * 0 for n, t in given.items() if "recurrent" in n and live.shape[1] > 1}
        return right(self, {**given, **dropped}, live)

    monkeypatch.setattr(Mixers, "looped", wrong)


def padding_leaks(monkeypatch):
    right = Mixers.looped

    def wrong(self, given, live):
        return right(self, given, torch.ones_like(live) if given and live.shape[1] > 1 else live)

    monkeypatch.setattr(Mixers, "looped", wrong)


def history_off_by_one(monkeypatch):
    right = recurrence._histories

    def wrong(start, new, live):
        earlier = jnp.roll(live, -1, 1).at[:, -1].set(False) if len(new) == 256 else live
        return right(start, new, live)[0], right(start, new, earlier)[1]

    monkeypatch.setattr(recurrence, "_histories", wrong)


@pytest.mark.parametrize(
    ("plant", "dtype"),
    [
        (not_carried, "f32"),
        (not_carried, "bf16"),
        (padding_leaks, "f32"),
        (history_off_by_one, "f32"),
    ],
)
def test_fault_that_only_a_chunk_has_is_located(tmp_path, monkeypatch, plant, dtype):
    save_tiny(
        "Qwen3_5ForCausalLM", tmp_path / "m", layer_types=["full_attention", "linear_attention"]
    )
    plant(monkeypatch)
    layer, functions = failure(tmp_path / "m", tmp_path / "b", dtype=dtype)
    assert layer == "model.layers.1"
    assert "chunk.256.300" in functions and all(n.startswith("chunk.") for n in functions)


@pytest.mark.parametrize("budget", [16, 200])
def test_indexer_that_picks_one_too_few_is_located(tmp_path, budget):
    """The larger budget holds all of a short text, so only a late case can show the fault."""
    save_tiny("DeepseekV32ForCausalLM", tmp_path / "m", index_topk=budget)
    job = job_for(altered(tmp_path / "m", {"index_topk": budget - 1}, tmp_path / "w"), seq_len=300)

    def tamper(model):
        return replace(read_model(job), origin=model.origin)

    layer, functions = failure(tmp_path / "m", tmp_path / "b", tamper=tamper)
    assert layer == "model.layers.0" and "decode.300" in functions
    assert ("forward" in functions) == (budget < 128)
