"""Receives and parses requests' bodies, within limits."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive

from soar.runtime.server.errors import ApiError
from soar.runtime.server.options import BODY_SECONDS, MAX_CONTAINERS, MAX_NESTING, ServerOptions

STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


@dataclass(eq=False)
class _PendingBody:
    """A body that is arriving, or is waiting to be parsed."""

    timeout: asyncio.Timeout
    error: ApiError  # what its request gets if the timeout ends it
    content: bytearray = field(default_factory=bytearray)
    began: float = field(default_factory=time.monotonic)


class BodyReceiver:
    """Bounds unread bodies. When they hold too much together, it refuses the one that has held most for longest."""

    def __init__(self, options: ServerOptions) -> None:
        self._max_each, self._max_together = options.max_body_bytes, options.max_bytes_in_flight
        self._sizes: dict[_PendingBody, int] = {}
        self._together = 0

    @asynccontextmanager
    async def receive(self, request: HttpRequest) -> AsyncIterator[bytearray]:
        """Yields the body. The block is cancelled if the client leaves, or to make room."""
        late = ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.")
        body = _PendingBody(asyncio.timeout(BODY_SECONDS), late)
        watcher = None
        self._sizes[body] = 0
        try:
            async with body.timeout:
                await self._fill(body, request)
                watcher = asyncio.create_task(self._drop_on_disconnect(body, request))
                yield body.content
        except (TimeoutError, ClientDisconnect) as error:
            if isinstance(error, TimeoutError) and not body.timeout.expired():
                raise
            raise body.error from None
        finally:
            self._together -= self._sizes.pop(body, 0)
            if watcher:
                watcher.cancel()

    def refuse_all(self, error: ApiError) -> None:
        for body in list(self._sizes):
            self._drop(body, error)

    async def _fill(self, body: _PendingBody, request: HttpRequest) -> None:
        too_large = ApiError(413, f"The body is larger than {self._max_each} bytes.")
        if int(request.headers.get("content-length", 0)) > self._max_each:
            raise too_large
        async for piece in request.stream():
            if len(body.content) + len(piece) > self._max_each:
                raise too_large
            body.content += piece
            self._count(body, len(piece))
            if body not in self._sizes:
                raise body.error
        if not body.timeout.expired():
            body.timeout.reschedule(None)

    def _count(self, body: _PendingBody, more: int) -> None:
        if body in self._sizes:
            self._sizes[body] += more
            self._together += more
        while self._together > self._max_together:
            now = time.monotonic()
            heaviest = max(self._sizes, key=lambda each: self._sizes[each] * (now - each.began))
            limit = f"The server holds {self._max_together} bytes of bodies that it has yet to read."
            self._drop(heaviest, ApiError(429, f"{limit} Try again later."))

    async def _drop_on_disconnect(self, body: _PendingBody, request: HttpRequest) -> None:
        await disconnect(request.receive)
        self._drop(body, ApiError(408, "The client has left."))

    def _drop(self, body: _PendingBody, error: ApiError) -> None:
        self._together -= self._sizes.pop(body, 0)
        body.error = error
        if not body.timeout.expired():
            body.timeout.reschedule(0)


async def disconnect(receive: Receive) -> None:
    """Waits until the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass


def read_object(raw: bytes | bytearray) -> dict[str, Any]:
    """Parses a body, within limits on what parsing it may cost."""
    if _brackets(raw) > MAX_CONTAINERS and _brackets(STRING.sub(b"", bytes(raw))) > MAX_CONTAINERS:
        raise ApiError(400, f"The body has more than {MAX_CONTAINERS} arrays and objects.")
    too_deep = ApiError(400, f"The body nests deeper than {MAX_NESTING} levels.")
    try:
        value = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return value
    raise too_deep


def _brackets(raw: bytes | bytearray) -> int:
    return raw.count(b"[") + raw.count(b"{")
