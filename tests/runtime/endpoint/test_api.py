"""The API as OpenAI's own client speaks it, against transformers."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from hloflow.runtime.endpoint.guard import MOST_BYTES
from hloflow.runtime.generate.engine import Engine
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.runtime.endpoint.running import CHAT, KEY, running, until
from tests.runtime.generate.theirs import text, their_logits, their_tokens
from tests.tokenizer import save_tokenizer

# The client calls its own method for /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def served(chat_bundle):
    with running(chat_bundle, most=32) as made:
        yield made


@pytest.fixture
def held(monkeypatch):
    """The engine takes a step only when this is released."""
    steps, step = threading.Semaphore(0), Engine.step
    monkeypatch.setattr(Engine, "step", lambda own: steps.acquire() and step(own))
    yield steps
    steps.release(10_000)


def test_chat_is_transformers_own_streamed_or_not(served, chat_source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_source)
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    tokens = their_tokens(chat_source, ids, 6)
    asked = {"messages": CHAT, "logprobs": True, "top_logprobs": 3, **GREEDY}
    whole = served.client.chat.completions.create(**asked)
    [choice] = whole.choices
    assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (choice.finish_reason, whole.model, choice.message.role) == (
        "length",
        "chat",
        "assistant",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 6)
    theirs = torch.tensor(their_logits(chat_source, [ids + tokens])[0, -7:-1]).log_softmax(-1)
    ours = [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content]
    np.testing.assert_allclose(ours, theirs.topk(3).values, atol=1e-4)

    more = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = served.client.chat.completions.create(**asked, **more)
    assert "".join(each.choices[0].delta.content for each in chunks) == choice.message.content
    assert [e for c in chunks for e in c.choices[0].logprobs.content] == choice.logprobs.content
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)
    assert [each.id for each in served.client.models.list()] == ["chat"]


@pytest.mark.parametrize("count", [0, 1])
def test_echo_scores_lists_of_token_ids(served, chat_source, count):
    prompts = [text(7), text(1), text(96, 1)]
    asked = GREEDY | {"prompt": prompts, "max_tokens": count, "echo": True, "logprobs": 1}
    for prompt, choice in zip(
        prompts, served.client.completions.create(**asked).choices, strict=True
    ):
        first, *ours = choice.logprobs.token_logprobs
        theirs = torch.tensor(their_logits(chat_source, [prompt])[0]).log_softmax(-1)
        wanted = [*theirs[range(len(prompt) - 1), prompt[1:]], *[theirs[-1].max()] * count]
        np.testing.assert_allclose(ours, wanted, atol=1e-4)
        assert first is None and len(choice.logprobs.text_offset) == len(prompt) + count


def test_echo_spells_each_byte_and_a_stop_ends_the_text(served):
    asked = GREEDY | {"prompt": "aé b", "echo": True, "logprobs": 0}
    [free] = served.client.completions.create(**asked).choices
    assert free.logprobs.tokens[:5] == ["a", r"bytes:\xc3", r"bytes:\xa9", " ", "b"]
    stop = free.text[-1]
    [cut] = served.client.completions.create(**asked, stop=[stop]).choices
    assert (cut.text, cut.finish_reason) == ("aé b" + free.text[4:].partition(stop)[0], "stop")


def test_seed_repeats_a_sample_and_a_bias_forces_a_token(served):
    def texts(**more):
        made = served.client.completions.create(model="m", prompt="ab", n=3, **more)
        return [choice.text for choice in made.choices]

    assert texts(seed=1) == texts(seed=1) != texts(seed=2) and len({*texts(seed=1)}) == 3
    assert texts(logit_bias={"6": 100}) == ["!" * 16] * 3


def test_each_of_32_requests_at_once_gets_what_it_gets_alone(served):
    def written(number):
        asked = GREEDY | {"prompt": text(2 * number + 1, number), "max_tokens": 5 + number % 9}
        return served.client.completions.create(**asked).choices[0].text

    alone = list(map(written, range(32)))
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(written, range(32))) == alone


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 1}, "Did you mean temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 500}, "lower max_tokens"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a" * 99}]}, "tokens"),
        ({"chat_template_kwargs": {"thinking": True}}, "thinking"),
    ],
)
def test_what_isnt_honoured_is_a_400_that_names_it(served, more, named):
    with pytest.raises(openai.BadRequestError, match=named):
        served.client.chat.completions.create(model="m", messages=CHAT, extra_body=more)


def test_values_that_ask_for_nothing_are_taken(served):
    usual = {"frequency_penalty": 0, "presence_penalty": 0.0, "top_p": 1, "stop": None, "user": "u"}
    assert served.client.chat.completions.create(messages=CHAT, **GREEDY, **usual).choices


@pytest.mark.parametrize(
    "body",
    [b"", b"[1]", b"\xff", b"[" * 99_999, b'{"prompt": [[]]}', b'{"prompt": "\\ud800"}'],
    ids=range(6),
)
def test_malformed_body_is_a_400(served, body):
    assert served.http.post("/v1/completions", content=body).status_code == 400


def test_only_readiness_needs_no_key(served):
    def status(method, path, key):
        return served.http.request(method, path, headers={"Authorization": key}).status_code

    for route in (("GET", "/v1/models"), ("GET", "/metrics"), ("POST", "/v1/completions")):
        assert {status(*route, key) for key in ("", "Bearer", f"Bearer {KEY}x")} == {401}
    assert status("GET", "/ready", "") == 200


def test_large_request_is_a_413(served):
    for body in (b" " * (MOST_BYTES + 1), iter([b" " * MOST_BYTES, b" "])):
        assert served.http.post("/v1/completions", content=body).status_code == 413
    assert served.http.post("/v1/completions", json={"prompt": ["a"] * 129}).status_code == 413


def test_full_queue_is_a_429_and_clients_that_leave_free_their_rows(served, held):
    engine, body = served.following.served.engine, '{"prompt": "a", "max_tokens": 90}'
    head = f"Host: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    clients = [
        socket.create_connection(("127.0.0.1", served.http.base_url.port)) for _ in range(32)
    ]
    for each in clients:
        each.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    until(lambda: len(engine.waiting) == 32)
    texts = list(engine.waiting)
    assert served.http.post("/v1/completions", content=body).status_code == 429
    held.release()
    until(lambda: texts[0].tokens)
    for each in clients:
        each.close()
    until(lambda: all(each.cancelled for each in texts))
    held.release(10_000)
    assert served.http.post("/v1/completions", content=body).status_code == 200
    assert max(len(each.tokens) for each in texts) <= 3


def test_failed_step_fails_its_request_and_logs_no_prompt(served, monkeypatch, caplog):
    def failing(own, tokens, slots):
        raise RuntimeError("".join(["sec", "ret"]))

    monkeypatch.setattr("hloflow.runtime.endpoint.served.logger", logging.getLogger())
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr("hloflow.runtime.generate.context.Context.greedy_step", failing)
        served.client.completions.create(prompt="secret", **GREEDY)
    assert "RuntimeError" in caplog.text and "secret" not in caplog.text
    assert served.client.completions.create(prompt="secret", **GREEDY).choices


def test_metrics_count_tokens(served):
    def counted():
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        found = (
            s for family in families for s in family.samples if s.name == "hloflow_tokens_total"
        )
        return sum(sample.value for sample in found if sample.labels["kind"] == "completion")

    before = counted()
    made = served.client.completions.create(prompt="ab", **GREEDY)
    until(lambda: counted() == before + made.usage.completion_tokens)


def test_validate_passes_it(served, chat_bundle, hloflow, monkeypatch):
    monkeypatch.setenv("HLOFLOW_API_KEY", KEY)
    assert hloflow("validate", chat_bundle, "--endpoint", served.url).code == 0


@pytest.mark.slow
def test_embeddings_are_sentence_transformers_own(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_tokenizer(base := tiny_checkpoint(tmp_path / "base", "BertModel", layers=1), None)
    first = modules.Transformer(str(base))
    first.tokenizer.pad_token = "<unk>"
    theirs = SentenceTransformer(modules=[first, modules.Pooling(32, "mean"), modules.Normalize()])
    theirs.save(str(tmp_path / "m"), create_model_card=False)
    convert_directly(tmp_path / "m", tmp_path / "b", seq_len=16, batch=[1, 4])
    texts = [["one", "and three"], "two", ["a", "b", "c", "d", "e"]] * 4
    with running(tmp_path / "b", model="e") as made, ThreadPoolExecutor(12) as pool:
        create = made.client.embeddings.create
        for own, ours in zip(
            texts, pool.map(lambda t: create(model="e", input=t), texts), strict=True
        ):
            wanted = np.atleast_2d(theirs.encode(own))
            np.testing.assert_allclose([each.embedding for each in ours.data], wanted, atol=1e-5)
        assert create(model="e", input="two", encoding_format="float").usage.prompt_tokens == 3
        with pytest.raises(openai.NotFoundError):
            create(model="other", input="a")
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            create(model="e", input="a", dimensions=8)
        with pytest.raises(openai.BadRequestError, match="only /v1/embeddings"):
            made.client.completions.create(model="e", prompt="a")
