"""The HTTP routes, with their authentication and limits."""

import asyncio
import dataclasses
import ipaddress
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from klts.outputs import Sample
from klts.server.protocol import ApiError, ChatRequest, SequenceBuilder, parse_request
from klts.server.responses import ResponseBuilder
from klts.server.worker import EngineWorker, Event, Job


@dataclasses.dataclass
class ChatService:
    """The handlers, which all run in the event loop's thread."""

    builder: SequenceBuilder
    worker: EngineWorker
    api_key: str | None
    max_requests: int  # running and waiting
    max_body_bytes: int
    _request_count: int = 0
    _watchers: set[asyncio.Task] = dataclasses.field(default_factory=set)
    _start_time: int = dataclasses.field(default_factory=lambda: int(time.time()))

    async def authorize(self, request: Request) -> None:
        if self.api_key is None:
            # A web page could otherwise reach a loopback server under its own domain name (DNS rebinding).
            if not is_loopback(request.url.hostname or ""):
                raise ApiError(403, "without --api-key, the Host header must be a loopback address")
        elif not secrets.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {self.api_key}".encode()
        ):
            raise ApiError(401, "the API key is missing or incorrect", code="invalid_api_key")

    async def get_health(self) -> Response:
        is_ready = self.worker.is_ready.is_set()
        content = {"status": "ready" if is_ready else "starting", "requests": self.worker.job_count}
        return JSONResponse(content, 200 if is_ready else 503)

    async def list_models(self) -> dict[str, Any]:
        name = self.builder.requests.provenance["model"]
        return {
            "object": "list",
            "data": [{"id": name, "object": "model", "created": self._start_time, "owned_by": "klts"}],
        }

    async def complete_chat(self, request: Request) -> Response:
        if not self.worker.is_ready.is_set():
            raise ApiError(503, "the server is still compiling; /health says when it is ready")
        chat = parse_request(await self._read_body(request))
        if self._request_count >= self.max_requests:
            raise ApiError(429, f"the server has {self.max_requests} requests already", code="rate_limit_exceeded")
        self._request_count += 1
        try:
            sequences = await run_in_threadpool(self.builder.build, chat)
        except BaseException:
            self._request_count -= 1
            raise
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop, response = asyncio.get_running_loop(), ResponseBuilder(sequences[0], bool(chat.logprobs))
        job = Job(sequences, bool(chat.stream), lambda event: loop.call_soon_threadsafe(events.put_nowait, event))
        self.worker.submit(job)
        self._watchers.add(watcher := asyncio.create_task(self._abort_when_closed(request, job)))
        watcher.add_done_callback(self._watchers.discard)
        if chat.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_stream_chunks(events, response, chat), 200, headers, "text/event-stream")
        return JSONResponse(response.build_completion([sample async for sample in _iter_samples(events)]))

    async def _abort_when_closed(self, request: Request, job: Job) -> None:
        """ASGI reports a disconnect after a complete response too, so this runs once for every job."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._request_count -= 1
        self.worker.abort(job)
        job.emit(ApiError(499, "the connection is closed"))

    async def _read_body(self, request: Request) -> bytes:
        # A web page cannot send this type to another origin.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if max(len(body), int(request.headers.get("content-length", 0))) > self.max_body_bytes:
                raise ApiError(
                    413, f"the body may have at most {self.max_body_bytes:,} bytes", code="request_too_large"
                )
        return bytes(body)


def create_app(service: ChatService) -> FastAPI:
    app, authorized = FastAPI(openapi_url=None), [Depends(service.authorize)]
    app.add_api_route("/health", service.get_health)
    app.add_api_route("/v1/models", service.list_models, dependencies=authorized)
    app.add_api_route("/v1/chat/completions", service.complete_chat, methods=["POST"], dependencies=authorized)

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(ClientDisconnect)
    async def format_error(request: Request, error: Exception) -> Response:
        if not isinstance(error, ApiError):
            error = ApiError(getattr(error, "status_code", 499), getattr(error, "detail", "the connection is closed"))
        headers = {"Retry-After": "1"} if error.status in (429, 503) else {}
        return JSONResponse(error.build_body(), error.status, headers)

    return app


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def _iter_samples(events: asyncio.Queue[Event]) -> AsyncIterator[Sample]:
    while (event := await events.get()) is not None:
        if isinstance(event, ApiError):
            raise event
        yield event


async def _stream_chunks(
    events: asyncio.Queue[Event], response: ResponseBuilder, chat: ChatRequest
) -> AsyncIterator[str]:
    try:
        async for sample in _iter_samples(events):
            yield _format_event(response.build_chunk(sample))
    except ApiError as error:
        yield _format_event(error.build_body())
        return
    if chat.stream_options and chat.stream_options.include_usage:
        yield _format_event(response.build_usage_chunk())
    yield "data: [DONE]\n\n"


def _format_event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"  # in ASCII, so that no text can end the line
