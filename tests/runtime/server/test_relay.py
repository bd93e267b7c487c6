"""The relay's bounds, with both of its ends in one process."""

import asyncio
import json

import pytest

from soar.runtime.replicas.settings import DeploymentSettings
from soar.runtime.server.errors import ApiError
from soar.runtime.server.lanes import LARGE_BODY_BYTES
from soar.runtime.server.relay import PIECE_BYTES, Relay, replay

MIB = 1 << 20
EVENT = b"data: " + b"1" * (PIECE_BYTES - 8) + b"\n\n"


class Far:
    """An application. A body starts with the kind of its reply, the number of its pieces, and whether it then ends."""

    def __init__(self):
        self.open = 0

    async def __call__(self, scope, receive, send):
        kind, pieces, ending = (await receive())["body"].split()
        self.open += 1
        try:
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
            if int(pieces):
                await send({"type": "http.response.body", "body": EVENT * int(pieces), "more_body": ending != b"ends"})
            if ending == b"fails":
                raise ApiError(503, "Lost.")
            if ending == b"waits":
                await asyncio.Event().wait()
        finally:
            self.open -= 1


class Client:
    def __init__(self, near, body, reads=True):
        self.bodies, self.reads, self._incoming = [], asyncio.Event(), asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request", "body": body})
        self.call = asyncio.create_task(near({"type": "http", "headers": []}, self._incoming.get, self._take))
        if reads:
            self.reads.set()

    async def _take(self, message):
        await self.reads.wait()
        self.bodies.append(message.get("body", b""))

    def leave(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    async def whole(self):
        self.reads.set()
        await self.call
        return b"".join(self.bodies)


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
def run(monkeypatch):
    """Runs a test with room for 4 MiB of bodies and 4 MiB of replies, and checks that all of it is given back."""
    for name in "MIN_BYTES_IN_FLIGHT", "MIN_BYTES_ACCEPTED":
        monkeypatch.setattr(f"soar.runtime.server.options.{name}", 4 * MIB)
    options = DeploymentSettings.read({"model": "m", "max_body_bytes": MIB // 4, "max_reply_bytes": 1}).server
    far = Far()
    near = Relay(lambda call: replay(far, call, (b"name", b"value"), lambda: 0), options, 1)

    async def checked(test):
        await test(near, far)
        await settle()
        assert (far.open, near._held.total(), near._unread, near._fetchers) == (0, 0, 0, {})

    return lambda test: asyncio.run(asyncio.wait_for(checked(test), 60))


def error_in(stream):
    *_, error, done, _ = stream.split(b"\n\n")
    assert done == b"data: [DONE]"
    return json.loads(error.removeprefix(b"data: "))["error"]["message"]


def test_a_large_reply_comes_whole_in_small_pieces(run):
    async def test(near, far):
        client = Client(near, b"application/json 40 ends")
        assert await client.whole() == EVENT * 40
        assert max(map(len, client.bodies)) == PIECE_BYTES

    run(test)


def test_only_a_stream_ends_with_an_error_event(run):
    async def test(near, far):
        assert await Client(near, b"application/json 2 fails").whole() == EVENT * 2
        assert error_in(await Client(near, b"text/event-stream 2 fails").whole()) == "Lost."

    run(test)


@pytest.mark.parametrize("body", [b"application/json 0 waits", b"text/event-stream 1 waits"])
def test_a_client_that_leaves_cancels_its_request(run, body):
    async def test(near, far):
        client = Client(near, body)
        await settle()
        assert far.open == 1
        client.leave()
        await asyncio.gather(client.call, return_exceptions=True)

    run(test)


def test_bodies_count_until_their_calls_end_and_large_ones_leave_room_for_small(run):
    async def test(near, far):
        large = b"application/json 0 waits".ljust(2 * LARGE_BODY_BYTES)
        holders = [Client(near, large) for _ in range(4 * MIB // len(large))]
        await settle()
        with pytest.raises(ApiError, match="bytes of open requests") as refused:
            await Client(near, large).whole()
        assert (refused.value.status, far.open) == (429, len(holders))
        assert await Client(near, b"application/json 1 ends").whole() == EVENT
        for each in holders:
            each.leave()
        await asyncio.gather(*(each.call for each in holders), return_exceptions=True)
        assert await Client(near, b"application/json 1 ends".ljust(len(large))).whole() == EVENT

    run(test)


def test_the_slowest_reader_makes_room_and_holds_up_nobody(run):
    async def test(near, far):
        slow = Client(near, b"text/event-stream 24 waits", reads=False)
        await settle()
        slightly_slow = Client(near, b"application/json 2 ends", reads=False)
        await settle()
        assert await Client(near, b"application/json 48 ends").whole() == EVENT * 48
        await settle()
        assert far.open == 0
        assert "have yet to read" in error_in(await slow.whole())
        assert await slightly_slow.whole() == EVENT * 2

    run(test)


def test_closing_fails_what_is_unfinished_and_delivers_what_is_whole(run):
    async def test(near, far):
        waiting, stream = Client(near, b"application/json 0 waits"), Client(near, b"text/event-stream 1 waits")
        finished = Client(near, b"application/json 3 ends", reads=False)
        await settle()
        near.close("Stopped.")
        for client in waiting, Client(near, b"application/json 1 ends"):
            with pytest.raises(ApiError, match="Stopped") as refused:
                await client.whole()
            assert refused.value.status == 503
        assert (error_in(await stream.whole()), await finished.whole()) == ("Stopped.", EVENT * 3)

    run(test)
