"""Carries a request to an application in another process, and the response back."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from soar.runtime.server.app import guard
from soar.runtime.server.bodies import Bodies
from soar.runtime.server.errors import error_events
from soar.runtime.server.metrics import CONTENT_TYPE, ReplicaMetrics
from soar.runtime.server.options import ServerOptions

# The rest of a scope holds objects of the process that made it.
CARRIED = "type", "http_version", "method", "scheme", "server", "path", "root_path", "query_string", "headers"

Batch = list[Message]  # some events of a stream, or all of any other response; the first has the headers too
Batches = AsyncGenerator[Batch, None]


@dataclass(frozen=True)
class Call:
    """A whole HTTP request, which can be pickled."""

    scope: Scope
    body: bytes


class Relay:
    """The near end: an ASGI application that reads a request within the limits, and sends what `respond` yields."""

    def __init__(self, respond: Callable[[Call], Batches], max_body_bytes: int) -> None:
        self._respond, self._bodies = respond, Bodies(max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._bodies.receive(Request(scope, receive)) as body:
            call = Call({key: scope[key] for key in CARRIED if key in scope}, bytes(body))
        last: Message | None = None
        try:
            async with aclosing(self._respond(call)) as batches:
                async for batch in batches:
                    for last in batch:
                        await send(last)
        except Exception as error:
            if last is None:
                raise
            if last.get("more_body"):
                await send({"type": "http.response.body", "body": error_events(error).encode()})


def build_relay(
    respond: Callable[[Call], Batches], measure: Callable[[], Awaitable[ReplicaMetrics]], options: ServerOptions
) -> FastAPI:
    """It has the guards too, so that no body is read for a client without the key."""

    async def metrics() -> Response:
        return Response(await asyncio.to_thread((await measure()).exposition), media_type=CONTENT_TYPE)

    app = FastAPI(openapi_url=None)
    app.get("/metrics")(metrics)
    app.add_route("/{path:path}", Relay(respond, options.max_body_bytes))  # type: ignore[arg-type]
    return guard(app, options)


async def replay(app: ASGIApp, call: Call, header: tuple[bytes, bytes], pause: Callable[[], float]) -> Batches:
    """The far end: runs a call, and adds a header to its response. Closing or cancelling it cancels the request.

    After each batch of a stream, events gather for `pause()` seconds, or until the stream ends.
    """
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": call.body})
    unsent: Batch = []
    changed = asyncio.Event()

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            unsent.append({**message, "headers": [*message["headers"], header]})
            return
        earlier = unsent.pop()["body"] if unsent and "body" in unsent[-1] else b""
        unsent.append({**message, "body": earlier + message["body"]})
        changed.set()

    running = asyncio.ensure_future(app(dict(call.scope), incoming.get, send))
    running.add_done_callback(lambda _: changed.set())
    try:
        while unsent or not running.done():
            await changed.wait()
            changed.clear()
            if batch := unsent.copy():
                unsent.clear()
                yield batch
                if not running.done():
                    await asyncio.wait([running], timeout=pause())
        running.result()
    finally:
        running.cancel()
