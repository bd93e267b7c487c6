"""`soar bench --url`: loads an OpenAI-compatible server with streamed requests.

While the load runs, the client only notes what arrives and when. It parses afterwards, so that it keeps up with
hundreds of streams.
"""

import asyncio
import json
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import h11

from soar.runtime.errors import SoarError
from soar.tools.bench import report
from soar.tools.bench.options import LoadOptions
from soar.tools.bench.workloads import Measurement

TIMEOUT_SECONDS = 600  # of one request
SAFE_VOCABULARY = 10_000  # ids that any model has, for a server that does not give its vocabulary's size
WORDS = ("time", "year", "way", "day", "man", "world", "life", "hand", "part", "child", "eye", "place", "work", "week")


class Exchange(asyncio.Protocol):
    """One request and its response, on a connection of their own."""

    def __init__(self, load: LoadOptions, route: str, body: dict[str, Any] | None = None) -> None:
        self._url = urlsplit(f"{load.url.rstrip('/').removesuffix('/v1')}/v1/{route}")
        self._http = h11.Connection(h11.CLIENT)
        content = b"" if body is None else json.dumps(body).encode()
        headers = {"Host": self._url.netloc, "Connection": "close", "Content-Type": "application/json"}
        headers["Content-Length"] = str(len(content))
        if load.api_key:
            headers["Authorization"] = f"Bearer {load.api_key}"
        head = h11.Request(method="POST" if content else "GET", target=self._url.path, headers=list(headers.items()))
        self._message = self._http.send(head) + self._http.send(h11.Data(content)) + self._http.send(h11.EndOfMessage())
        self._arrivals: list[tuple[float, bytes]] = []
        self._closed, self._failure = asyncio.Event(), "The response was cut short."
        self.began = self.ended = 0.0

    async def run(self) -> None:
        url, self.began = self._url, time.perf_counter()
        is_secure, connect = url.scheme == "https", asyncio.get_running_loop().create_connection
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                port = url.port or (443 if is_secure else 80)
                transport, _ = await connect(lambda: self, url.hostname or "", port, ssl=is_secure or None)
                try:
                    transport.write(self._message)
                    await self._closed.wait()
                finally:
                    transport.abort()
        except (OSError, ValueError) as error:
            self._failure = f"{type(error).__name__}: {error}"
        self.ended = time.perf_counter()

    def data_received(self, data: bytes) -> None:
        self._arrivals.append((time.perf_counter(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    def body(self) -> list[tuple[float, bytes]]:
        """Returns the pieces of a good response's body, and when each came."""
        status, pieces = 0, []
        try:
            for when, data in [*self._arrivals, (self.ended, b"")]:
                self._http.receive_data(data)
                while isinstance(event := self._http.next_event(), h11.Data | h11.Response):
                    if isinstance(event, h11.Data):
                        pieces.append((when, bytes(event.data)))
                    else:
                        status = event.status_code
                if isinstance(event, h11.EndOfMessage) and status == 200:
                    return pieces
                if isinstance(event, h11.EndOfMessage):
                    raise SoarError(f"Status {status}: {b''.join(p for _, p in pieces)[:300].decode(errors='replace')}")
        except h11.RemoteProtocolError:
            pass
        raise SoarError(self._failure)

    def events(self) -> Iterator[tuple[float, dict[str, Any]]]:
        """Yields the response's server-sent events, and when each came."""
        rest = b""
        for when, piece in self.body():
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield when, json.loads(line[5:])


@dataclass
class LoadResult:
    """The totals and the latencies of one run of a load."""

    seconds: float
    requests: int = 0
    tokens: int = 0
    first_token: list[float] = field(default_factory=list)  # ms, like the rest
    per_token: list[float] = field(default_factory=list)  # each request's mean, after its first token
    gaps: list[float] = field(default_factory=list)  # between events; one may hold several tokens
    whole: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, exchanges: list[Exchange]) -> "LoadResult":
        measured = cls(max(each.ended for each in exchanges) - min(each.began for each in exchanges))
        for exchange in exchanges:
            try:
                measured._add(exchange)
            except ValueError as error:
                measured.failures.append(str(error))
        return measured

    def _add(self, exchange: Exchange) -> None:
        times, counted = [], 0
        for when, event in exchange.events():
            if event.get("error"):
                raise SoarError(f"The stream failed: {event['error']}")
            counted = (event.get("usage") or {}).get("completion_tokens") or counted
            if event.get("choices") and not _only_opens(event["choices"][0]):
                times.append(1e3 * (when - exchange.began))
        if not times:
            raise SoarError("The response held no tokens.")
        tokens = counted or len(times)
        self.requests, self.tokens = self.requests + 1, self.tokens + tokens
        self.first_token.append(times[0])
        self.whole.append(times[-1])
        self.gaps += [later - earlier for earlier, later in pairwise(times)]
        if tokens > 1:
            self.per_token.append((times[-1] - times[0]) / (tokens - 1))

    def results(self) -> list[Measurement]:
        rates = {"requests_per_second": self.requests / self.seconds}
        latencies = {
            "first token": self.first_token,
            "time per token": self.per_token,
            "gap between tokens": self.gaps,
            "request": self.whole,
        }
        throughput = Measurement("throughput", "tokens a second", [self.tokens / self.seconds], notes=rates)
        return [*(Measurement(name, "ms", runs) for name, runs in latencies.items() if runs), throughput]


async def send_load(load: LoadOptions) -> list[Exchange]:
    """Sends the requests at the load's pace, and returns them once all have ended."""
    card = await _model_card(load)
    route = "chat/completions" if load.chat else "completions"
    exchanges = [Exchange(load, route, _body(load, card, *lengths)) for lengths in draw_lengths(load)]
    pauses = random.Random(0)
    delays = accumulate((pauses.expovariate(load.rate) if load.rate else 0 for _ in exchanges[1:]), initial=0.0)
    turns = asyncio.Semaphore(load.concurrency or load.requests)

    async def send(exchange: Exchange, delay: float) -> None:
        await asyncio.sleep(delay)
        async with turns:
            await exchange.run()

    await asyncio.gather(*map(send, exchanges, delays))
    return exchanges


def draw_lengths(load: LoadOptions) -> list[tuple[int, int]]:
    """Returns the length of each prompt and of its reply, which are the same in every run."""
    draw = random.Random(0).randint
    spans = (text.split("-") for text in (load.input_len, load.output_len))
    prompts, replies = ([draw(int(span[0]), int(span[-1])) for _ in range(load.requests)] for span in spans)
    return list(zip(prompts, replies, strict=True))


async def _model_card(load: LoadOptions) -> dict[str, Any]:
    exchange = Exchange(load, "models")
    await exchange.run()
    try:
        cards = {card["id"]: card for card in json.loads(b"".join(piece for _, piece in exchange.body()))["data"]}
        name = load.served_model_name or next(iter(cards), "")
    except (ValueError, LookupError, TypeError) as error:
        raise SoarError(f"Cannot list the models of {load.url}. {error}") from None
    return cards.get(name, {"id": name})


def _body(load: LoadOptions, card: dict[str, Any], prompt: int, reply: int) -> dict[str, Any]:
    """Returns a request whose tokens differ in every run, so that the server's prefix cache does not help."""
    body = {"model": card["id"], "max_tokens": reply, "temperature": load.temperature}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"ignore_eos": True} if load.ignore_eos else {}
    if load.chat:
        return body | {"messages": [{"role": "user", "content": " ".join(random.choices(WORDS, k=prompt))}]}
    return body | {"prompt": random.choices(range(card.get("vocab_size", SAFE_VOCABULARY)), k=prompt)}


def _only_opens(choice: dict[str, Any]) -> bool:
    """Returns whether an event has only the role, which some servers send at once. It is no first token."""
    given = {key for key, value in (choice.get("delta") or {}).items() if value}
    return given == {"role"} and not choice.get("finish_reason")


def benchmark(load: LoadOptions, json_file: Path | None) -> int:
    """Prints the results, and returns the exit status: 1 if a request failed."""
    report.check_writable(json_file)
    measured = LoadResult.of(asyncio.run(send_load(load)))
    results = measured.results()
    print(f"{measured.requests} requests and {measured.tokens:,} generated tokens in {measured.seconds:.1f} s\n")
    print(report.LOAD_HEADER, *map(report.row, results), sep="\n")
    if json_file:
        setting = {name: value for name, value in asdict(load).items() if name != "api_key"}
        report.write_json(json_file, setting | {"failed": len(measured.failures)}, results)
    if measured.failures:
        print(f"error: {len(measured.failures)} requests failed. The first: {measured.failures[0]}", file=sys.stderr)
    return int(bool(measured.failures))
