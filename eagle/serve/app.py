"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from eagle.errors import EagleError, PromptTooLong
from eagle.serve.bodies import Body, ChatBody, CompletionBody
from eagle.serve.errors import ApiError
from eagle.serve.guard import Guard
from eagle.serve.jobs import Delta, Job
from eagle.serve.options import MAX_BODY_BYTES, MAX_BODY_SECONDS
from eagle.serve.replies import ChatReply, Reply
from eagle.serve.service import Service

_PAGE = files("eagle.serve") / "page"
_SHARED = files("eagle.evaluation.report") / "templates"
_POLL_SECONDS = 0.1
_STATIC = {
    "/": (_PAGE / "index.html", "text/html"),
    "/page.css": (_PAGE / "page.css", "text/css"),
    **{
        f"/{file.name}": (file, "text/javascript")
        for file in _PAGE.iterdir()
        if file.name.endswith(".js")
    },
    "/tree.css": (_SHARED / "tree.css", "text/css"),
    "/colours.css": (_SHARED / "colours.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def make_app(service: Service, key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(
        Guard, key=key, host=service.options.host, public={"/health", "/metrics", *_STATIC}
    )
    for kind in (ApiError, EagleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _as_response)
    watchers: set[asyncio.Task[None]] = set()  # The event loop alone would not keep them alive.

    async def answer(request: Request, kind: type[Body], reply_kind: type[Reply]) -> Response:
        arrived_at, queue = time.perf_counter(), asyncio.Queue[Delta | None]()
        body = kind.parse(await _read_in_time(request, service))
        loop = asyncio.get_running_loop()
        client = _address_of(request)

        def deliver(delta: Delta | None) -> None:
            """It runs on the event loop, also after the client has disconnected."""
            queue.put_nowait(delta)
            if delta is None:
                service.job_ended(job, client)

        def send(delta: Delta | None) -> None:
            loop.call_soon_threadsafe(deliver, delta)

        job = await run_in_threadpool(service.new_job, body, send, arrived_at, client)
        service.worker.submit(job)
        watchers.add(watcher := asyncio.create_task(_cancel_on_disconnect(request, service, job)))
        watcher.add_done_callback(watchers.discard)
        reply = reply_kind(job, service.name, service.method.drafter, service.chat.token_table)
        if not body.stream:
            return JSONResponse(await reply.whole(_until_none(queue)))
        usage = bool(body.stream_options and body.stream_options.include_usage)
        events = reply.events(_until_none(queue), usage)
        return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, Reply)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody, ChatReply)

    @app.post("/count_tokens")
    async def count_tokens(request: Request) -> dict[str, int]:
        """Check a chat request as its own route would, and decode nothing."""
        body = ChatBody.parse(await _read_in_time(request, service))
        job = await run_in_threadpool(
            service.new_job, body, lambda _: None, time.perf_counter(), _address_of(request)
        )
        return {"prompt_tokens": job.prompt_tokens}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [service.description()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != service.name:
            raise ApiError(404, f"this server has only {service.name}", "model", "model_not_found")
        return service.description()

    @app.get("/health")
    async def health() -> dict[str, str]:
        if service.worker.is_stopping:
            raise ApiError(503, "the server is shutting down")
        if service.log and (fault := service.log.fault):
            raise ApiError(503, fault)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def static(request: Request) -> Response:
        file, media_type = _STATIC[request.url.path]
        return Response(file.read_bytes(), 200, _PAGE_HEADERS, media_type)

    for path in _STATIC:
        app.get(path)(static)
    return app


def _address_of(request: Request) -> str:
    return request.client.host if request.client else ""


async def _read_in_time(request: Request, service: Service) -> bytes:
    """A client that stalls must not hold its connection for ever, nor delay a shutdown."""
    reading, deadline = asyncio.create_task(_read(request)), time.monotonic() + MAX_BODY_SECONDS
    try:
        while not (await asyncio.wait([reading], timeout=_POLL_SECONDS))[0]:
            if service.worker.is_stopping:
                raise ApiError(503, "the server is shutting down")
            if time.monotonic() > deadline:
                raise ApiError(408, f"the body did not arrive within {MAX_BODY_SECONDS} seconds")
        return reading.result()
    finally:
        reading.cancel()


async def _read(request: Request) -> bytes:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES // 1024**2} MiB")
    return bytes(data)


async def _cancel_on_disconnect(request: Request, service: Service, job: Job) -> None:
    """The server also reports a disconnect once the reply has been sent."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    service.worker.cancel(job)


async def _until_none(queue: asyncio.Queue[Delta | None]) -> AsyncIterator[Delta]:
    while (delta := await queue.get()) is not None:
        yield delta


async def _as_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    elif isinstance(error, PromptTooLong):
        error = ApiError(400, str(error), code="context_length_exceeded")
    elif isinstance(error, EagleError | ClientDisconnect):
        error = ApiError(400, str(error))
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log has the cause")
    return error.response
