"""Following a name through promotions, rollbacks and prunings, and the command's own life."""

import json
import os
import shutil
import signal
import stat
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from hloflow.runtime import hosting
from hloflow.runtime.endpoint import following
from hloflow.runtime.endpoint.following import Following
from hloflow.spec.sizes import MIB
from tests.pipeline import convert_directly
from tests.runtime.endpoint.running import CHAT, KEY, client_of, running, until
from tests.series import Shelf
from tests.stack import Stack

slow = pytest.mark.slow


@pytest.fixture
def shelf(chat_bundle, hloflow, tmp_path):
    made = Shelf(tmp_path / "run", chat_bundle)
    assert hloflow("promote", made.add(1), "prod").code == 0
    return made


def test_new_bundle_takes_over_and_the_old_one_is_freed(shelf, hloflow, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.02)
    with running(shelf / "prod") as made:
        ask = made.client.chat.completions.with_raw_response.create
        old = weakref.ref(made.following.served.loaded)
        assert ask(model="prod", messages=CHAT, max_tokens=2).parse().model == "checkpoint-1"
        hloflow("promote", shelf.add(2), "prod")
        until(lambda: old() is None)
        shutil.rmtree(shelf / "checkpoint-2")
        answer = ask(model="prod", messages=CHAT, max_tokens=9, n=4, logprobs=True)
        assert answer.headers["X-Hloflow-Bundle"] == answer.parse().model == "checkpoint-2"


@pytest.mark.parametrize("fault", ["damaged", "too large", "another kind"])
def test_bundle_that_cant_take_over_is_reported(shelf, hloflow, mlp_bundle, monkeypatch, fault):
    follower = Following(shelf / "prod")
    new = (Shelf(shelf.root, mlp_bundle) if fault == "another kind" else shelf).add(2)
    hloflow("promote", new, "prod")
    if fault == "damaged":
        weights = next(Path(new).glob("weights/*.safetensors"))
        weights.write_bytes(weights.read_bytes()[:-9] + b"something")
    elif fault == "too large":
        monkeypatch.setattr(hosting, "free_host_bytes", lambda: 1000)
    follower.poll()
    said = {"too large": "beside those of checkpoint-1", "another kind": "neither generates"}
    assert follower.served.name == "checkpoint-1" and said.get(fault, fault) in follower.problem
    hloflow("promote", "--undo", shelf / "prod")
    follower.poll()
    assert follower.problem is None


@slow
def test_under_load_it_follows_signed_bundles_with_no_failure_and_flat_memory(
    chat_source, keys, command, hloflow, tmp_path
):
    def promote(step, key="ours"):
        dest = tmp_path / "run" / f"checkpoint-{step}"
        convert_directly(chat_source, dest, batch=[1, 4], sign=keys[key].private)
        assert hloflow("promote", dest, "prod").code == 0

    def ask(stream):
        while not stop.is_set() and len(answered) < 50_000:
            made = client.chat.completions.create(
                model="prod", messages=CHAT * 5, max_tokens=12, temperature=0, stream=stream
            )
            parts = list(made) if stream else [made]
            said = (c.delta if stream else c.message for each in parts for c in each.choices)
            answered.append((parts[0].model, "".join(each.content for each in said)))
            stop.wait(0.1)

    def memory_when_serving(step):
        stack.until(lambda: answered[-1:] and answered[-1][0] == f"checkpoint-{step}")
        count = len(answered)
        stack.until(lambda: len(answered) > count + 100)
        return psutil.Process(process.pid).memory_info().rss

    promote(1)
    prod, stop, answered = tmp_path / "run" / "prod", threading.Event(), []
    with Stack(tmp_path, HLOFLOW_API_KEY=KEY) as stack, ThreadPoolExecutor(6) as pool:
        flags = "--port", 0, "--key", keys["ours"].public
        process = stack.start("endpoint", *command, "endpoint", prod, *flags)
        client = client_of(stack.until(lambda: stack.log("endpoint").split()[3:4])[0])
        clients = [pool.submit(ask, number % 2 == 0) for number in range(6)]
        try:
            promote(2)
            sizes = [memory_when_serving(2)]
            assert hloflow("promote", "--undo", prod).code == 0
            sizes.append(memory_when_serving(1))
            for step in (3, 4):
                promote(step)
                sizes.append(memory_when_serving(step))
            promote(5, "theirs")
            stack.until(lambda: "still serving checkpoint-4" in stack.log("endpoint"))
            assert hloflow("prune", tmp_path / "run", "--keep", 1, "--json").json["removed"]
            sizes.append(memory_when_serving(4))
        finally:
            stop.set()
        for each in clients:
            each.result()
        assert "café" not in stack.log("endpoint")
    assert len({text for _, text in answered}) == 1
    assert max(sizes) - sizes[1] < 32 * MIB, sizes


@slow
def test_command_makes_its_key_and_lets_a_request_finish_on_sigterm(
    long_bundle, command, tmp_path, monkeypatch
):
    monkeypatch.delenv("HLOFLOW_API_KEY", raising=False)
    with Stack(tmp_path, XDG_STATE_HOME=str(tmp_path)) as stack:
        process = stack.start("e", *command, "endpoint", long_bundle, "--port", 0, "--json")
        stack.until(lambda: stack.log("e").endswith("}\n"))
        told = json.loads(stack.log("e"))
        key = Path(told["key_file"]).read_text().strip()
        assert stat.S_IMODE(os.stat(told["key_file"]).st_mode) == 0o600
        assert told["url"].startswith("http://127.0.0.1:") and key not in stack.log("e")
        chunks = client_of(told["url"], key).completions.create(
            model="m", prompt="a", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
        )
        next(chunks)
        process.send_signal(signal.SIGTERM)
        assert len(list(chunks)) == 1999
        assert process.wait(60) == 0 and not os.path.exists(told["key_file"])
