"""What every request passes first: the key, the limits, and a watch for a client that leaves."""

from __future__ import annotations

import asyncio
import hmac
import time
from contextlib import AsyncExitStack

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hloflow.runtime.endpoint.asked import RequestError
from hloflow.runtime.endpoint.metrics import Metrics
from hloflow.runtime.endpoint.served import log_bug
from hloflow.spec.sizes import MIB, format_size

MOST_BYTES = 2 * MIB
READY = "/ready"
_GONE = 499


def refusal(error: RequestError) -> JSONResponse:
    more = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(error.body, error.status, more.get(error.status))


class Guard:
    """It gives the app a POST's whole `body`, and an `ending` that closes when the request does."""

    def __init__(self, app: ASGIApp, key: str, most_requests: int, metrics: Metrics) -> None:
        self._app, self._key, self._most, self._metrics = app, key.encode(), most_requests, metrics
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start, headers = _GONE, time.perf_counter(), Headers(scope=scope)

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            kind, _, given = headers.get("authorization", "").partition(" ")
            known = hmac.compare_digest(given.strip().encode("latin-1"), self._key)
            if scope["path"] != READY and not (known and kind.lower() == "bearer"):
                raise RequestError(401, "Send the endpoint's key, as Authorization: Bearer KEY.")
            if scope["method"] != "POST" or scope["path"] == READY:
                return await self._app(scope, receive, sending)
            _require_small(int(headers.get("content-length", 0)))
            if self._held >= self._most:
                raise RequestError(429, f"The queue is full, with {self._most} requests.")
            self._held += 1
            try:
                await self._answer(scope, receive, sending)
            finally:
                self._held -= 1
        except RequestError as error:
            await refusal(error)(scope, receive, sending)
        except Exception as error:  # The app has answered 500. The server would log its message.
            log_bug(error)
        finally:
            if scope["method"] == "POST":
                self._metrics.requests.labels(status).inc()
                self._metrics.seconds.observe(time.perf_counter() - start)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, more = bytearray(), True
        while more:
            if (message := await receive())["type"] != "http.request":
                return
            body += message["body"]
            more = message["more_body"]
            _require_small(len(body))

        async with AsyncExitStack() as ending:
            scope["state"] = {"body": bytes(body), "ending": ending}
            answer = asyncio.ensure_future(self._app(scope, asyncio.Future, send))
            gone = asyncio.ensure_future(receive())
            gone.add_done_callback(lambda _: answer.cancel())
            await asyncio.wait([answer])
            gone.cancel()
            if not answer.cancelled():
                answer.result()


def _require_small(size: int) -> None:
    if size > MOST_BYTES:
        raise RequestError(413, f"A request may have at most {format_size(MOST_BYTES)}.")
