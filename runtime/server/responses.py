"""Runs a request for as long as its client stays, and sends the reply."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from soar.runtime.async_llm import EngineThread, Stream
from soar.runtime.server.errors import error_events
from soar.runtime.server.replies import News, Reply

EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
FEW_POSITIONS = 32  # of logprobs; more are written on another thread


class Generating(Response):
    """The response to a stream that the engine has been given."""

    def __init__(self, thread: EngineThread, stream: Stream, reply: Reply[Any]) -> None:
        super().__init__()
        self._thread, self._stream, self._reply = thread, stream, reply
        self._has_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._reply.body.stream:
                await self._send_events(send)
            else:
                await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self._thread.abort(self._stream)

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self._thread.abort(self._stream)

    async def _whole(self) -> str:
        news: News = []
        while self._stream.unfinished:
            news += await self._stream.read()
        return "" if self._has_left else await self._write(self._reply.whole, news)

    async def _send_events(self, send: Send) -> None:
        stream, reply = self._stream, self._reply
        await send({"type": "http.response.start", "status": 200, "headers": list(EVENT_HEADERS)})
        try:
            while True:
                news = await stream.read()
                self._thread.give_way()
                events = await self._write(reply.events, news) if reply.has_logprobs else reply.events(news)
                if not stream.unfinished:
                    break
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            events += reply.last_events()
        except Exception as error:
            events = error_events(error)
        await send({"type": "http.response.body", "body": events.encode()})

    async def _write(self, write: Callable[[News], str], news: News) -> str:
        if self._has_left:  # the prompt of an aborted request may be half scored
            return ""
        positions = sum(
            len(delta.logprobs or ()) + len(choice.request.sequences[0].prompt_logprobs) for choice, delta in news
        )
        return await asyncio.to_thread(write, news) if positions > FEW_POSITIONS else write(news)
