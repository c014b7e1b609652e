"""`validate --endpoint`, against transformers behind a small server with an engine's habits."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers

from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": name} for name in self.server.names]})

    def do_POST(self):
        asked, own = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if asked["logprobs"] > own.most:
            return self.reply({"error": f"at most {own.most} logprobs"}, 400)
        ids = [*own.before, *asked["prompt"]]
        with torch.no_grad():
            scores = own.model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
        values, tokens = (each.tolist() for each in scores[-1].topk(asked["logprobs"]))
        forms = {
            "vllm": {"top_logprobs": [{f"token_id:{t}": v for t, v in zip(tokens, values)}]},  # noqa: B905
            "echo": {"token_logprobs": [None, *scores[range(len(ids) - 1), ids[1:]].tolist(), 0]},
        }
        choice = {"logprobs": forms.get(own.form)}
        return self.reply({"choices": [choice], "usage": {"prompt_tokens": len(ids)}})

    def reply(self, body, status=200):
        self.server.keys.append(self.headers["Authorization"])
        self.send_response(self.server.status or status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine(llama):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model = transformers.AutoModelForCausalLM.from_pretrained(llama)
        server.names, server.form, server.most, server.before = ["m"], "vllm", 20, []
        server.keys, server.status = [], None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("habits", [{}, {"most": 5}, {"form": "echo"}])
def test_right_model_passes_and_another_fails(hloflow, llama_bundle, engine, habits):
    vars(engine).update(habits)
    report = hloflow("validate", llama_bundle, "--endpoint", engine.url, "--json").json
    assert report["status"] == "passed" and len(report["texts"][0]["positions"]) >= 4
    engine.model.model.layers[-1].mlp.down_proj.weight.data *= -1
    failed = hloflow("validate", llama_bundle, "--endpoint", engine.url)
    assert failed.code == 3 and "doesn't serve the model" in failed.err


def test_no_weight_is_read(hloflow, llama_bundle, engine, tmp_path):
    shutil.rmtree(shutil.copytree(llama_bundle, tmp_path / "b") / "weights")
    assert "serves the model" in hloflow("validate", tmp_path / "b", "--endpoint", engine.url).out


@pytest.mark.parametrize(
    ("habits", "said"),
    [
        ({"form": None}, "too little to judge"),
        ({"most": 0}, "at most 0 logprobs"),
        ({"before": [1]}, "neither add a token"),
        ({"names": ["a", "b"]}, "--model"),
        ({"status": 401}, "HLOFLOW_API_KEY"),
    ],
)
def test_server_that_cant_be_judged_never_passes(hloflow, llama_bundle, engine, habits, said):
    vars(engine).update(habits)
    refused = hloflow("validate", llama_bundle, "--endpoint", engine.url)
    assert refused.code == 2 and said in refused.err


def test_key_follows_no_redirect(hloflow, llama_bundle, engine, monkeypatch):
    monkeypatch.setenv("HLOFLOW_API_KEY", "a-key-for-tests")
    engine.status = 307
    refused = hloflow("validate", llama_bundle, "--endpoint", engine.url)
    assert refused.code == 2 and engine.keys == ["Bearer a-key-for-tests"]


@pytest.mark.slow
def test_small_model_stores_a_longer_text_by_default(hloflow, engine, tmp_path):
    source = tiny_checkpoint(tmp_path / "m", "mistral", layers=6, sliding_window=24)
    convert_directly(source, tmp_path / "b", seq_len=80)
    load = transformers.AutoModelForCausalLM.from_pretrained
    for window, code in ((24, 0), (None, 3)):
        engine.model = load(source, sliding_window=window)
        assert hloflow("validate", tmp_path / "b", "--endpoint", engine.url).code == code


@pytest.mark.slow
def test_whole_length_shows_a_window_that_the_engine_ignores(
    hloflow, long_source, long_bundle, engine, tmp_path
):
    convert_directly(long_source, tmp_path / "b", whole_length=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    engine.model = load(long_source)
    assert hloflow("validate", tmp_path / "b", "--endpoint", engine.url).code == 0
    engine.model = load(long_source, sliding_window=None)
    assert "wasn't checked" in hloflow("validate", long_bundle, "--endpoint", engine.url).out
    assert hloflow("validate", tmp_path / "b", "--endpoint", engine.url).code == 3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's server isn't on PATH")
def test_llama_cpp(hloflow, tmp_path):
    from benchmarks.llama_cpp import LlamaCpp, write_gguf
    from benchmarks.served_margins import MODEL, later_checkpoint

    convert_directly(MODEL, bundle := tmp_path / "b", seq_len=128)
    hloflow("export", bundle, export := tmp_path / "hf", "--to=huggingface")
    right = write_gguf(export, tmp_path / "right.gguf")
    later = write_gguf(later_checkpoint(export, tmp_path / "later", 10), tmp_path / "later.gguf")
    llama = LlamaCpp(Path(shutil.which("llama-server")).parent)
    for words, code in (([right], 0), ([later], 3), ([right, "--rope-freq-base", 500_000], 3)):
        with llama.serving(*words) as url:
            assert hloflow("validate", bundle, "--endpoint", url).code == code
