"""The HTTP routes: OpenAI's API, the health check, the metrics and the files of the page."""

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
from eagle.serve.options import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, MAX_BODY_SECONDS
from eagle.serve.replies import ChatReply, Reply
from eagle.serve.service import Service

_PAGE_FOLDER = files("eagle.serve") / "page"
# The server's web page uses the same style sheets as the pages of `eagle report`.
_REPORT_FOLDER = files("eagle.evaluation.report") / "templates"
_POLL_SECONDS = 0.1

# This maps a URL path to the web page's file that is served there, and to its media type.
_STATIC_FILES = {
    "/": (_PAGE_FOLDER / "index.html", "text/html"),
    "/page.css": (_PAGE_FOLDER / "page.css", "text/css"),
    "/tree.css": (_REPORT_FOLDER / "tree.css", "text/css"),
    "/colours.css": (_REPORT_FOLDER / "colours.css", "text/css"),
}
_STATIC_FILES |= {
    f"/{file.name}": (file, "text/javascript")
    for file in _PAGE_FOLDER.iterdir()
    if file.name.endswith(".js")
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def make_app(service: Service, key: str | None) -> FastAPI:
    """Return the web application. If there is a `key`, the API's routes require it."""
    app = FastAPI(openapi_url=None)
    public_paths = {"/health", "/metrics", *_STATIC_FILES}
    app.add_middleware(Guard, key=key, host=service.options.host, public_paths=public_paths)
    for error_class in (ApiError, EagleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_class, _error_response)

    routes = _Routes(service)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/count_tokens")(routes.count_tokens)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for path in _STATIC_FILES:
        app.get(path)(_static_file)
    return app


class _Routes:
    """The handlers of the routes that need the service. They run on the event loop."""

    def __init__(self, service: Service) -> None:
        self._service = service
        # The event loop keeps only weak references to tasks, so this set keeps the watchers alive.
        self._disconnect_watchers: set[asyncio.Task[None]] = set()

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, Reply)

    async def chat_completions(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, ChatReply)

    async def count_tokens(self, request: Request) -> dict[str, int]:
        """Check a request as /v1/chat/completions does, but only count its prompt's tokens."""
        body = ChatBody.parse(await self._read_body_in_time(request))
        job = await run_in_threadpool(
            self._service.new_job,
            body,
            send=lambda delta: None,
            arrived_at=time.perf_counter(),
            client=_address_of(request),
        )
        return {"prompt_tokens": job.prompt_tokens}

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._service.description()]}

    async def model(self, name: str) -> dict[str, Any]:
        if name != self._service.name:
            message = f"this server has only {self._service.name}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return self._service.description()

    async def health(self) -> dict[str, str]:
        if self._service.worker.is_stopping:
            raise ApiError(503, "the server is shutting down")
        log_fault = self._service.log.fault if self._service.log else None
        if log_fault:
            raise ApiError(503, log_fault)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(self._service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _answer(
        self, request: Request, body_class: type[Body], reply_class: type[Reply]
    ) -> Response:
        """Decode the answers to a request, and reply with them either whole or as a stream."""
        arrived_at = time.perf_counter()
        data = await self._read_body_in_time(request)
        # A body with images takes a while to parse, so that is kept off the event loop.
        body = await run_in_threadpool(body_class.parse, data)
        job, deltas = await self._start_job(body, arrived_at, _address_of(request))

        watcher = asyncio.create_task(self._cancel_on_disconnect(request, job))
        self._disconnect_watchers.add(watcher)
        watcher.add_done_callback(self._disconnect_watchers.discard)

        service = self._service
        reply = reply_class(job, service.name, service.method.drafter, service.chat.token_table)
        if not body.stream:
            return JSONResponse(await reply.whole(deltas))
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(
            reply.events(deltas, include_usage),
            headers={"Cache-Control": "no-cache"},
            media_type="text/event-stream",
        )

    async def _start_job(
        self, body: Body, arrived_at: float, client: str
    ) -> tuple[Job, AsyncIterator[Delta]]:
        """Hand a request to the decoding thread, and return its job and an iterator of deltas.

        A `Delta` is the new text of one answer.
        """
        queue = asyncio.Queue[Delta | None]()
        loop = asyncio.get_running_loop()

        def deliver(delta: Delta | None) -> None:
            """Receive a delta on the event loop. This runs even after the client has left."""
            queue.put_nowait(delta)
            if delta is None:
                self._service.job_ended(job, client)

        def send(delta: Delta | None) -> None:
            """Pass a delta from the decoding thread to the event loop."""
            loop.call_soon_threadsafe(deliver, delta)

        # Tokenizing a prompt and compiling a schema take time, so they are kept off the event loop.
        job = await run_in_threadpool(self._service.new_job, body, send, arrived_at, client)
        self._service.worker.submit(job)
        return job, _items_until_none(queue)

    async def _read_body_in_time(self, request: Request) -> bytes:
        """Read a request's body, but give up at a deadline or when the server begins to stop.

        A client that stalls could otherwise hold its connection for ever, or delay a shutdown.
        """
        max_bytes = MAX_BODY_BYTES_WITH_IMAGES if self._service.reads_images else MAX_BODY_BYTES
        reading = asyncio.create_task(_read_body(request, max_bytes))
        deadline = time.monotonic() + MAX_BODY_SECONDS
        try:
            while True:
                await asyncio.wait([reading], timeout=_POLL_SECONDS)
                if reading.done():
                    return reading.result()
                if self._service.worker.is_stopping:
                    raise ApiError(503, "the server is shutting down")
                if time.monotonic() > deadline:
                    message = f"the body did not arrive within {MAX_BODY_SECONDS} seconds"
                    raise ApiError(408, message)
        finally:
            reading.cancel()

    async def _cancel_on_disconnect(self, request: Request, job: Job) -> None:
        """Cancel the job when its client disconnects.

        uvicorn also reports a disconnect once the reply has been sent, so this task always ends.
        """
        message = await request.receive()
        while message["type"] != "http.disconnect":
            message = await request.receive()
        self._service.worker.cancel(job)


async def _static_file(request: Request) -> Response:
    file, media_type = _STATIC_FILES[request.url.path]
    return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=media_type)


def _address_of(request: Request) -> str:
    return request.client.host if request.client else ""


async def _read_body(request: Request, max_bytes: int) -> bytes:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > max_bytes:
            raise ApiError(413, f"the body is over the limit of {max_bytes // 1024**2} MiB")
    return bytes(data)


async def _items_until_none(queue: asyncio.Queue[Delta | None]) -> AsyncIterator[Delta]:
    while True:
        delta = await queue.get()
        if delta is None:
            return
        yield delta


async def _error_response(request: Request, error: Exception) -> Response:
    """Turn any exception into an error in OpenAI's shape. An unexpected one shows no details."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    elif isinstance(error, PromptTooLong):
        error = ApiError(400, str(error), code="context_length_exceeded")
    elif isinstance(error, EagleError | ClientDisconnect):
        error = ApiError(400, str(error))
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log has the cause")
    return error.response
