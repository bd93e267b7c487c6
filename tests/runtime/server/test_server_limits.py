"""The default limits, on a server whose memory and processor time are capped: past each, a 4xx, and others go on."""

import asyncio
import json
import resource
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import httpx
import pytest

import soar
from soar.runtime.server import admission
from soar.runtime.server.errors import ApiError
from soar.runtime.server.lanes import Lane
from tests.support.folders import TEMPLATE
from tests.support.ranks import children
from tests.support.servers import OPTIONS, byte_folder, events, serving, until

MEMORY_BYTES = 256 << 20  # beyond what it holds when idle
PROCESSOR_SECONDS = 10  # for each test; the kernel ends the server then
TRIALS = "grammar_trials"
CUBIC = "{% for a in messages if slow %}{% for b in messages %}{% for c in messages if c.no %}" + "{% endfor %}" * 3
CHAT = "/v1/chat/completions"
BLANK_LINES = {"grammar": "\n" * 60_000 + 'root ::= "a"'}


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = byte_folder(tmp_path_factory.mktemp("limits") / "model", CUBIC + TEMPLATE, ["<end>"])
    return soar.compile(folder, folder.parent / "artifact", target="cpu", random_weights=True)


@pytest.fixture(scope="module")
def shared_server(artifact):
    with serving(artifact, "--max-num-seqs=300", parrot_step=0.001) as server:
        yield server


@pytest.fixture
def server(shared_server):
    server, pid = shared_server, shared_server.process.pid
    idle = server.reset_peak_memory()
    cap = int(server.processor_seconds()) + PROCESSOR_SECONDS
    resource.prlimit(pid, resource.RLIMIT_CPU, (cap, resource.prlimit(pid, resource.RLIMIT_CPU)[1]))
    yield server
    server.wait_until_idle()
    assert server.complete("ok", max_tokens=4).json()["choices"][0]["text"] == "okok" and "Traceback" not in server.log
    assert server.peak_memory() - idle < MEMORY_BYTES


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))


def head(length):
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        % length
    )


def chat(content, count=1):
    return {"messages": [{"role": "user", "content": content}] * count}


@pytest.mark.parametrize(
    ("route", "make_body", "cause"),
    [
        ("/v1/completions", lambda: {"prompt": "1 " * 4_000_000}, "maximum context length is 16384"),
        ("/v1/completions", lambda: {"prompt": [1] * 2_500_000}, "2500000 tokens"),
        (CHAT, lambda: chat("1 " * 4_000_000), "maximum context length"),
        (CHAT, lambda: chat("<end>" * 1_600_000), "more than 100000 times"),
        (CHAT, lambda: chat("1 " * 2_000, 2_000), "maximum context length"),
        ("/v1/completions", lambda: {"prompt": [1] * 16384, "n": 2, "logprobs": 1}, "maximum context length"),
        (CHAT, lambda: chat("", 10_001), "at most 10000"),
        ("/tokenize", lambda: {"prompt": "1 " * 4_000_000}, "at most 262144 tokens"),
        ("/tokenize", lambda: chat("1 " * 4_000_000), "at most 262144 tokens"),
        ("/v1/completions", lambda: {"prompt": "a", "x": [[]] * 2_000_000}, "arrays and objects"),
        ("/v1/completions", lambda: {"prompt": [1] * 1000, "n": 256, "echo": True, "logprobs": 20}, "could take"),
        ("/v1/completions", lambda: {"prompt": [[1] * 1000] * 256, "prompt_logprobs": 20}, "could take"),
        (CHAT, lambda: chat("a") | {"n": 256, "logprobs": True, "top_logprobs": 20, "max_tokens": 999}, "could take"),
        (CHAT, lambda: chat("a") | {"n": 256, "logprobs": True, "top_logprobs": 20, "min_tokens": 999}, "could take"),
    ],
    ids=lambda value: "" if callable(value) else value,
)
def test_past_a_limit_is_a_400_that_names_it(server, route, make_body, cause):
    response = server.http.post(route, json=make_body())
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_what_users_really_bring_is_served(server):
    scored = server.complete([[1] * 500] * 16, echo=True, logprobs=10, max_tokens=0).json()["choices"]
    assert [len(choice["logprobs"]["tokens"]) for choice in scored] == [500] * 16
    assert server.http.post("/tokenize", json={"prompt": "[{" * 130_000}).json()["count"] == 260_000
    assert server.complete("a" * 16_383, max_tokens=1).json()["usage"]["prompt_tokens"] == 16_383


def test_choices_with_logprobs_and_no_max_tokens_get_the_length_that_fits(artifact):
    with serving(artifact, "--max-reply-bytes=13000", parrot_step=0) as server:
        asked = chat("a") | {"n": 2, "logprobs": True, "top_logprobs": 20}
        choices = server.http.post(CHAT, json=asked).json()["choices"]
        assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in choices] == [(9, "length")] * 2
        alone = server.http.post(CHAT, json=asked | {"n": 1, "max_tokens": 30}).json()
        assert alone["usage"]["completion_tokens"] == 30


def test_accepted_requests_are_bounded_together(monkeypatch):
    monkeypatch.setattr("soar.runtime.server.options.MIN_BYTES_ACCEPTED", 0)
    accepted = admission.Admission(replace(OPTIONS, max_reply_bytes=10), 4, 100)
    with accepted.holding(50), pytest.raises(ApiError, match="80 bytes") as refusal, accepted.holding(31):
        pass
    with accepted.holding(1000):  # alone
        assert refusal.value.status == 429


def test_endless_headers(server):
    with connect(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n" + b"X: " + b"y" * 100_000)
        assert connection.recv(12) == b"HTTP/1.1 431"
        with suppress(ConnectionError):
            for _ in range(300):
                connection.sendall(b"y" * (1 << 20))


def test_many_bodies_that_are_nearly_whole(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(60)]
        for connection in connections:
            connection.sendall(head(8_000_000) + b" " * 7_999_999)
        assert connections[0].recv(12) == b"HTTP/1.1 429"
        assert server.complete("b", max_tokens=1, padding=" " * 1_000_000).status_code == 200


def test_large_bodies_whose_clients_have_left_are_not_read(server):
    body = json.dumps({"prompt": [1] * 2_500_000}).encode()  # reading them all would take far longer than the cap
    for _ in range(60):
        with connect(server) as connection:
            connection.sendall(head(len(body)) + body)
    assert server.complete("b", max_tokens=1, padding=" " * 1_000_000).status_code == 200


def test_a_slow_constraint_is_refused_and_holds_up_no_other(server):
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(server.complete, "a", structured_outputs=BLANK_LINES) for _ in range(3)]
        until(lambda: len(children(server.process.pid, TRIALS)) == 2)  # the second process is for slow ones
        quick = server.complete("b", max_tokens=2, structured_outputs={"regex": "b+"})
        assert quick.json()["choices"][0]["text"] == "bb" and server.http.get("/health").status_code == 200
        assert not any(each.done() for each in slow)
        assert all("compiling it takes over" in each.result().json()["error"]["message"] for each in slow)


def test_a_chat_that_is_slow_to_render_holds_up_no_other_request_nor_the_exit(artifact):
    with serving(artifact, "--shutdown-timeout=0", parrot_step=0) as server, ThreadPoolExecutor() as pool:
        began, body = server.processor_seconds(), chat("a", 2000) | {"chat_template_kwargs": {"slow": True}}
        slow = [pool.submit(server.http.post, CHAT, json=body) for _ in range(4)]
        until(lambda: server.processor_seconds() > began + 0.5)
        assert server.http.post(CHAT, json=chat("b") | {"max_tokens": 1}).status_code == 200
        server.process.send_signal(signal.SIGTERM)
        assert [each.result().status_code for each in slow] == [503] * 4 and server.process.wait(30) == 0


def test_a_small_job_passes_large_ones_and_a_cancelled_one_never_runs():
    async def run():
        lane, gate = Lane(1, "test"), threading.Event()
        works = {0: gate.wait} | {size: partial(done.append, size) for size in (10**6, 10**5, 10)}
        jobs = [asyncio.ensure_future(lane.run(*each)) for each in works.items()]
        await asyncio.sleep(0)
        jobs[2].cancel()
        await asyncio.wait([jobs[2]])
        gate.set()
        await asyncio.wait(jobs)
        return lane.jobs

    done = []
    assert not asyncio.run(run()) and done == [10, 10**6]


def test_a_slow_constraint_does_not_hold_up_the_exit(artifact):
    with serving(artifact, "--shutdown-timeout=0", parrot_step=0) as server, ThreadPoolExecutor() as pool:
        slow = pool.submit(server.complete, "a", structured_outputs=BLANK_LINES)
        until(lambda: len(children(server.process.pid, TRIALS)) == 2)
        server.process.send_signal(signal.SIGTERM)
        assert slow.result().status_code == 503
        assert server.process.wait(30) == 0 and "Traceback" not in server.log


def test_a_stream_that_waits_in_the_queue_sends_comments(artifact):
    with serving(artifact, "--max-num-seqs=1", parrot_step=0.01) as server, ExitStack() as first:
        first.enter_context(server.streaming("a", max_tokens=16_000))
        with server.streaming("b", max_tokens=2) as waiting:
            lines = waiting.iter_lines()
            assert next(lines) == ": keep-alive"
            first.close()
            assert "".join(each["choices"][0]["text"] for each in events(lines)) == "bb"
