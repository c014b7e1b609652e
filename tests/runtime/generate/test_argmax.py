"""A greedy decode step: its choice on the device, and the executables that it calls."""

import numpy as np
import pytest

from hloflow.runtime import load, xla
from hloflow.runtime.generate import argmax, session
from hloflow.runtime.generate.sampling import Sampling

PROMPT = [5, 17, 40]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_device_takes_the_first_of_equal_logits_and_refuses_what_is_not_finite(dtype):
    inf, nan = np.inf, np.nan
    rows = [[1, 3, 3, 2], [-inf, -2, -inf, -1], [9, 0, nan, 0], [0, inf, 0, 0], [-inf] * 4]
    logits = np.array(rows, dtype)[:, None]
    [ids] = xla.load_on_cpu(argmax.program(5, 4, dtype)).on_host([logits])
    assert ids.tolist() == argmax.on_host(logits).tolist() == [[1], [3], [-1], [-1], [-1]]


@pytest.mark.parametrize(
    ("settings", "widest"),
    [
        ({"top_k": 5, "stop": "x", "repetition_penalty": 1.0}, 1),
        ({"do_sample": True, "temperature": 0}, 1),
        ({"do_sample": True}, 96),
        ({"suppress_tokens": [3]}, 96),
    ],
)
def test_logits_reach_the_host_only_to_be_drawn_from_or_penalised(
    settings, widest, llama_bundle, monkeypatch
):
    loaded, sampling = load(llama_bundle), Sampling(max_new_tokens=4, **settings)
    tokens = session.extend(loaded, session.continuations(loaded.manifest, [PROMPT], sampling))
    next(tokens), next(tokens)
    sizes, to_host = [], xla.to_host
    monkeypatch.setattr(xla, "to_host", lambda buffer: sizes.append(buffer.size) or to_host(buffer))
    list(tokens)
    assert sizes == [widest] * 2


def test_host_chooses_where_the_device_chooses_wrongly(llama_bundle, monkeypatch):
    expected, right = list(session.greedy(load(llama_bundle), PROMPT, 6)), argmax.program
    monkeypatch.setattr(argmax, "program", lambda *a: right(*a).replace(b"EQ", b"NE"))
    assert list(session.greedy(load(llama_bundle), PROMPT, 6)) == expected


def test_each_layer_of_a_decode_step_can_have_its_own_executable(llama_bundle, monkeypatch):
    expected = list(session.greedy(load(llama_bundle), PROMPT, 6))
    loaded, called, call = load(llama_bundle), [], xla.Loaded.__call__
    loaded.loads_each_stage = True
    tokens = session.greedy(loaded, PROMPT, 6)
    first = next(tokens)
    monkeypatch.setattr(
        xla.Loaded, "__call__", lambda own, *a: called.append(own.executable) or call(own, *a)
    )
    assert [first, *tokens] == expected
    assert len(set(map(id, called))) == len(loaded.manifest.functions["decode"].stages) + 1
