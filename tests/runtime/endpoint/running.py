"""An endpoint on loopback, in a thread of the test's own process."""

import threading
import time
from contextlib import contextmanager

import httpx
import openai

from hloflow.runtime.endpoint import server
from hloflow.runtime.endpoint.following import Following

KEY = "a-key-for-tests"
CHAT = [{"role": "user", "content": "café?"}]


def client_of(url, key=KEY):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(bundle, key=None, most=128, model=None):
    with server.bound("127.0.0.1", 0) as listener:
        following = Following(str(bundle), key)
        made = server.Endpoint(listener, following, KEY, most, model)
        made.following, made.client = following, client_of(made.url)
        headers = {"Authorization": f"Bearer {KEY}"}
        made.http = httpx.Client(
            base_url=made.url[:-3], headers=headers, trust_env=False, timeout=120
        )
        (thread := threading.Thread(target=made.run)).start()
        try:
            with made.http, made.client:
                yield made
        finally:
            made.server.should_exit = True
            thread.join()
