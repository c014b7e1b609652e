"""The routes."""

from __future__ import annotations

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TypeVar
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from hloflow.runtime.endpoint import asked as bodies
from hloflow.runtime.endpoint.answers import Answer, ChatAnswer, CompletionAnswer, Json
from hloflow.runtime.endpoint.asked import RequestError
from hloflow.runtime.endpoint.following import Following
from hloflow.runtime.endpoint.guard import READY, Guard, refusal
from hloflow.runtime.endpoint.metrics import Metrics
from hloflow.runtime.endpoint.served import Grown, Served
from hloflow.spec.errors import HloflowError, InputError

A = TypeVar("A", bound=bodies.Asked)


def application(following: Following, key: str, most_requests: int, model: str | None) -> Guard:
    api, app = _Api(following, model), FastAPI(openapi_url=None)
    app.get(READY)(api.ready)
    app.get("/metrics")(api.shown_metrics)
    app.get("/v1/models")(api.models)
    app.get("/v1/models/{name:path}")(api.model)
    app.post("/v1/chat/completions")(api.chat)
    app.post("/v1/completions")(api.completion)
    app.post("/v1/embeddings")(api.embeddings)

    async def refuse(_: Request, error: Exception) -> Response:
        return refusal(_for_clients(error))

    for kind in (RequestError, HloflowError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return Guard(app, key, most_requests, api.metrics)


def _for_clients(error: Exception) -> RequestError:
    if isinstance(error, HTTPException):
        return RequestError(error.status_code, f"{error.detail}. The API is under /v1.")
    if isinstance(error, HloflowError):
        said = str(error).replace("\n  ", ". ", 1).replace("\n  ", " ")
        said = said.replace("--max-new-tokens", "max_tokens")
        return RequestError(400 if isinstance(error, InputError) else 500, said)
    bug = RequestError(500, f"This is a bug in hloflow ({type(error).__name__}).")
    return error if isinstance(error, RequestError) else bug


def _response(served: Served, body: Json) -> Response:
    return Response(json.dumps(body), media_type="application/json", headers=_headers(served))


def _headers(served: Served) -> dict[str, str]:
    return {"X-Hloflow-Bundle": quote(served.name, errors="replace")}


class _Api:
    def __init__(self, following: Following, model: str | None) -> None:
        self._following, self._only, self.metrics = following, model, Metrics(following)

    async def ready(self) -> Response:
        """It needs no key, so it tells nothing of the model."""
        return Response('{"status": "ready"}', media_type="application/json")

    async def shown_metrics(self) -> Response:
        return Response(self.metrics.shown(), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        served = self._following.served
        return _response(served, {"object": "list", "data": [self._described(served)]})

    async def model(self, name: str) -> Response:
        self._require_ours(name)
        return _response(served := self._following.served, self._described(served))

    def _described(self, served: Served) -> Json:
        run = served.manifest.run
        return {
            "id": self._only or self._following.path.rpartition("/")[2],
            "object": "model",
            "created": int(run.finished.timestamp()) if run else 0,
            "owned_by": "hloflow",
            "max_model_len": served.manifest.context_length,
            "bundle": served.name,
            "problem": self._following.problem,
        }

    def _require_ours(self, name: str | None) -> None:
        if self._only and name not in (None, self._only):
            raise RequestError(404, f"This endpoint has only the model {self._only}.", "model")

    async def _read(self, request: Request, kind: type[A]) -> tuple[Served, A]:
        asked = await asyncio.to_thread(kind.parse, request.state.body)
        self._require_ours(asked.model)
        served, route = self._following.served, request.url.path.removeprefix("/v1/")
        if route not in served.routes:
            others = " and ".join(f"/v1/{each}" for each in sorted(served.routes))
            raise RequestError(400, f"{served.name} doesn't answer /v1/{route}, only {others}.")
        return served, asked

    async def chat(self, request: Request) -> Response:
        served, asked = await self._read(request, bodies.Chat)
        answer = await asyncio.to_thread(ChatAnswer, served, asked)
        return await self._written(request, served, asked, answer)

    async def completion(self, request: Request) -> Response:
        served, asked = await self._read(request, bodies.Completion)
        answer = await asyncio.to_thread(CompletionAnswer, served, asked)
        return await self._written(request, served, asked, answer)

    async def _written(
        self, request: Request, served: Served, asked: bodies.Writing, answer: Answer
    ) -> Response:
        start, events = time.perf_counter(), served.write(answer.writing)
        request.state.ending.callback(self._count, answer)
        await request.state.ending.enter_async_context(aclosing(events))
        first = await anext(events)  # Until then, a failure can still set the status.
        self.metrics.first_token.observe(time.perf_counter() - start)
        if asked.stream:
            chunks = _chunks(answer, first, events, bool(asked.stream_options.include_usage))
            headers = _headers(served) | {"Cache-Control": "no-cache"}
            return StreamingResponse(chunks, media_type="text/event-stream", headers=headers)
        last, pieces = {}, [list[str]() for _ in answer.writing.texts]
        for grown in [first, *[each async for each in events]]:
            last[grown.number] = grown
            pieces[grown.number].append(grown.piece)

        def whole() -> Response:
            ends = (last[n]._replace(piece="".join(own)) for n, own in enumerate(pieces))
            choices = [answer.choice(each, chunk=False) for each in ends]
            body = {"object": answer.kinds[0], "choices": choices, "usage": answer.usage}
            return _response(served, answer.head | body)

        return await asyncio.to_thread(whole)

    def _count(self, answer: Answer) -> None:
        usage = answer.usage | answer.usage["prompt_tokens_details"]
        for kind in ("prompt", "cached", "completion"):
            self.metrics.tokens.labels(kind).inc(usage[f"{kind}_tokens"])

    async def embeddings(self, request: Request) -> Response:
        served, asked = await self._read(request, bodies.Embedding)
        if asked.dimensions not in (None, served.width):
            message = f"This endpoint doesn't honour dimensions: the model has {served.width}."
            raise RequestError(400, message, "dimensions")
        texts = bodies.listed(asked.input, "input", bodies.MOST_INPUTS)
        encoded = await asyncio.to_thread(served.loaded.texts.encode, texts)
        rows, count = await served.embed(encoded), sum(map(len, encoded))
        self.metrics.tokens.labels("prompt").inc(count)

        def whole() -> Response:
            packed = asked.encoding_format == "base64"
            shown = (base64.b64encode(r.tobytes()).decode() if packed else r.tolist() for r in rows)
            data = [
                {"object": "embedding", "index": n, "embedding": e} for n, e in enumerate(shown)
            ]
            usage = {"prompt_tokens": count, "total_tokens": count}
            body = {"object": "list", "model": served.name, "data": data, "usage": usage}
            return _response(served, body)

        return await asyncio.to_thread(whole)


async def _chunks(
    answer: Answer, first: Grown, rest: AsyncIterator[Grown], usage: bool
) -> AsyncIterator[str]:
    def event(*grown: Grown, **more: object) -> str:
        choices = [answer.choice(each, chunk=True) for each in grown]
        body = answer.head | {"object": answer.kinds[1], "choices": choices, **more}
        return f"data: {json.dumps(body)}\n\n"

    yield event(first)
    try:
        async for grown in rest:
            yield event(grown)
        if usage:
            yield event(usage=answer.usage)
    except HloflowError as error:
        yield f"data: {json.dumps(_for_clients(error).body)}\n\n"
    yield "data: [DONE]\n\n"
