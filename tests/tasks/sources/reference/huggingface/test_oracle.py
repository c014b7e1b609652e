from __future__ import annotations

import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.tasks.base.model import Query
from hloflow.tasks.sources.reference.huggingface import deferred
from hloflow.tasks.sources.reference.references import reference_for
from tests import hub_server
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import oracle_of
from tests.tasks.sources.read.huggingface.running import (
    ask,
    assert_computes,
    edit_weights,
    example_inputs,
    plain_model,
    read_model,
    worst_token,
)

FIRST, SECOND = "model.layers.0:out", "model.layers.1:out"


def test_probes_are_transformers_hidden_states_bit_for_bit(clean_llama, export_cache):
    model = read_model(clean_llama, export_cache)
    inputs = example_inputs(model)
    with torch.no_grad():
        given = {name: torch.tensor(array) for name, array in inputs.items()}
        plain = plain_model(clean_llama)(**given, output_hidden_states=True)
    answer = ask(model, inputs, wide=False)
    np.testing.assert_array_equal(answer["model.layers.0:in"], plain.hidden_states[0])
    np.testing.assert_array_equal(answer[FIRST], plain.hidden_states[1])
    np.testing.assert_array_equal(answer["logits"], plain.logits)


def test_queries_that_share_a_pass_get_their_own_answers(clean_llama, export_cache):
    model = read_model(clean_llama, export_cache)
    cases, probes = [example_inputs(model, seed) for seed in (0, 1)], frozenset({FIRST, SECOND})
    together = oracle_of(model).answer([Query("forward", case, True, probes) for case in cases])
    for case, answer in zip(cases, together, strict=True):
        alone = ask(model, case, wide=True)
        assert answer.keys() == {FIRST, SECOND, "logits"}
        assert all(worst_token(value, alone[name]) < 1e-5 for name, value in answer.items())


def test_weights_worked_through_in_blocks_give_the_same(tmp_path, export_cache, monkeypatch):
    monkeypatch.setattr(deferred, "BLOCK_ELEMENTS", 1100)
    folder = tiny_checkpoint(tmp_path, "mixtral", layers=2)
    assert_computes(read_model(folder, export_cache), plain_model(folder))


def test_a_missing_weight_is_never_filled_at_random(llama, export_cache):
    model = read_model(llama, export_cache)
    edit_weights(llama, lambda t: {k: v for k, v in t.items() if k != "lm_head.weight"})
    with pytest.raises(InputError, match=r"no lm_head\.weight"):
        ask(model, example_inputs(model), wide=True)


def anonymous_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_memory_stays_under_the_bound_when_loading_casts_and_stacks(tmp_path, architecture):
    sizes = {"hidden_size": 512, "intermediate_size": 2048}
    layers = 24 if architecture == "llama" else 12
    folder = tiny_checkpoint(tmp_path / "model", architecture, layers=layers, **sizes)
    model = read_model(folder, tmp_path / "cache", dtype="bf16")
    bound, inputs = reference_for(model).peak_bytes, example_inputs(model)
    # So holding the cast weights, as plain transformers does, would break the bound.
    assert bound < sum(weight.nbytes for weight in model.weights.values()) / 2
    oracle_of(model).answer([])  # Its imports aren't part of the bound.
    samples = [anonymous_bytes()]
    worker = threading.Thread(target=ask, args=(model, inputs), kwargs={"wide": True})
    worker.start()
    while worker.is_alive():
        samples.append(anonymous_bytes())
        time.sleep(0.002)
    assert max(samples) - samples[0] < bound


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_remote_source_is_never_staged(tmp_path, llama, export_cache, monkeypatch, name):
    plain = plain_model(llama)
    if name.endswith(".bin"):
        torch.save(plain.state_dict(), llama / name)
        (llama / "model.safetensors").unlink()
    scratch, most = tmp_path / "scratch", 0
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(deferred, "BLOCK_ELEMENTS", 2000)
    read_chunks = files.read_chunks

    def watched(*args):
        nonlocal most
        yield from read_chunks(*args)
        most = max(most, sum(f.stat().st_blocks * 512 for f in scratch.glob("*/mirror-*")))

    monkeypatch.setattr(files, "read_chunks", watched)
    with hub_server.serving(llama, tmp_path / "hub"):
        assert_computes(read_model(hub_server.URL, export_cache), plain)
    assert most < (llama / name).stat().st_size / 3
    assert not list(scratch.iterdir())
    assert not (tmp_path / "hub").exists()
