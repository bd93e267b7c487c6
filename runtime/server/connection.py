"""A client's connection: uvicorn's HTTP/1.1, with limits on what it may hold before it has made a request.

The parser is h11, which bounds a request's head, and still reads the body of a request that offers an upgrade.
"""

import asyncio
import sys
from dataclasses import dataclass, field
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from soar.runtime.server.errors import ApiError, to_json
from soar.runtime.server.options import HEAD_SECONDS, MAX_HEAD_BYTES, MAX_PARTIAL_HEADS

LINGER_SECONDS = 2  # closing a socket with unread bytes resets it, and the client may then lose the refusal


@dataclass
class Connections:
    """What one server's connections share. The dicts are queues, oldest first."""

    limit: int
    idle: dict["Connection", None] = field(default_factory=dict)  # those with no request in progress
    partial: dict["Connection", None] = field(default_factory=dict)  # of those, the ones with part of a head


class Connection(H11Protocol):
    """One client's socket. At a limit the longest waiting gives way, so silent ones cannot lock a newcomer out."""

    def __init__(self, others: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._others = others
        self._deadline: asyncio.TimerHandle | None = None
        self._is_refused = False

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()
        if len(self.connections) > self._others.limit:
            crowded = ApiError(429, f"The server has {self._others.limit} connections open. Try again later.")
            next(iter(self._others.idle))._refuse(crowded, linger=False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # h11 measures a head only while it is unfinished, so it gets no more than the limit at first.
        room = MAX_HEAD_BYTES - len(self.conn.trailing_data[0]) if self.conn.their_state is h11.IDLE else len(data)
        for piece in data[:room], data[room:]:
            if piece and not self._is_refused:
                super().data_received(piece)

    def handle_events(self) -> None:
        earlier = self.cycle
        super().handle_events()
        if self.cycle is not earlier:
            self._stop_waiting()
            transport = self.transport
            self.cycle.transport = SimpleNamespace(  # type: ignore[assignment]
                write=transport.write, is_closing=transport.is_closing, close=self._close_after_reply
            )
        elif self._is_idle and not self._is_refused:
            self._await_head()

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._others.idle[self] = None
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """Refuses a malformed request. uvicorn calls this while it handles h11's error."""
        error = sys.exception()
        if not self._is_idle:  # the application is reading the body, and has its own answer
            self.transport.abort()
        elif isinstance(error, h11.RemoteProtocolError) and error.error_status_hint == 431:
            self._refuse(ApiError(431, f"The request's headers are larger than {MAX_HEAD_BYTES} bytes."))
        else:
            self._refuse(ApiError(400, "The request is not valid HTTP/1.1."))

    def _await_head(self) -> None:
        """Starts the clock, unless uvicorn's for keep-alive runs. More bytes do not restart it."""
        others, has_bytes = self._others, bool(self.conn.trailing_data[0])
        others.idle[self] = None
        if not (self._deadline or self.timeout_keep_alive_task):
            self._deadline = self.loop.call_later(HEAD_SECONDS, self._time_out)
        if has_bytes:
            others.partial[self] = None
        if len(others.partial) > MAX_PARTIAL_HEADS:
            slow = ApiError(408, f"The request's headers were overtaken by {MAX_PARTIAL_HEADS} others.")
            next(iter(others.partial))._refuse(slow, linger=False)

    def _time_out(self) -> None:
        if self.cycle and not self.conn.trailing_data[0]:  # it was sending the body of a request that has been answered
            self.transport.close()
        else:
            self._refuse(ApiError(408, f"The request's headers did not arrive within {HEAD_SECONDS} seconds."))

    def _close_after_reply(self) -> None:
        if self.conn.their_state is h11.SEND_BODY and self.cycle.response_complete:
            self._linger()
        else:
            self.transport.close()

    def _linger(self) -> None:
        """Discards what the client still sends, for a while, and then closes."""
        self._is_refused = True
        self._others.idle[self] = None
        self._deadline = self.loop.call_later(LINGER_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        self._others.idle.pop(self, None)
        self._others.partial.pop(self, None)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _refuse(self, error: ApiError, linger: bool = True) -> None:
        """Answers outside h11, which may be in no state to, and closes."""
        self._stop_waiting()
        if not self._is_refused and not self.transport.is_closing():
            body, status = to_json(error.body("")), HTTPStatus(error.status)
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode())
        if linger:
            self._linger()
        else:
            self.connections.discard(self)
            self.transport.close()
