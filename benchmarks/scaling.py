"""Measures the host's processor time and memory for each kind of request, at a usual size and at ten times that.

python -m benchmarks.scaling

It needs no GPU: the backend is the tests' stand-in, which repeats each prompt at once, and a token is a byte.
"""

import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soar
from soar.runtime.engine import start as engine_start
from soar.tools.bench.load import send_load
from soar.tools.bench.options import LoadOptions
from tests.support import parrot
from tests.support.folders import edit_json
from tests.support.servers import Server, byte_folder, serving

CONTEXT, RUNS = 131_072, 3
TEMPLATE = """{{ tools | tojson if tools }}<tool_call>{"name": ...}
{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"""


def post(route: str, make_body: Callable[[int], dict[str, Any]]) -> Callable[[Server, int], object]:
    return lambda server, size: server.http.post(route, json={"max_tokens": 1} | make_body(size)).raise_for_status()


def chat(count: int, text: str = "Turn") -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": f"{text} {turn} {time.time()}"} for turn in range(count)]}


def tools(count: int) -> dict[str, Any]:
    functions = ({"name": f"tool{each}", "description": "Does a thing. " * 20} for each in range(count))
    return chat(1) | {"tools": [{"type": "function", "function": each} for each in functions]}


def schema(count: int) -> dict[str, Any]:
    properties = {f"key{each}": {"type": "string"} for each in range(count)}
    whole = {"type": "object", "properties": properties, "required": list(properties)}
    return {"prompt": "{", "structured_outputs": {"json": whole}}


def streams(server: Server, count: int) -> None:
    asyncio.run(send_load(LoadOptions(server.url, count, input_len="20", output_len="20", chat=True)))


COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
CASES = {
    "tokens of a prompt": (12_000, post(COMPLETE, lambda size: {"prompt": "a " * (size // 2)})),
    "messages": (300, post(CHAT, chat)),
    "control tokens in a message": (2000, post(CHAT, lambda size: chat(1, "<end>" * size))),
    "tools": (30, post(CHAT, tools)),
    "properties of a schema": (200, post(COMPLETE, schema)),
    "echoed tokens with logprobs": (
        4000,
        post(COMPLETE, lambda size: {"prompt": "a" * size, "echo": 1, "logprobs": 5}),
    ),
    "streamed tokens": (4000, post(COMPLETE, lambda size: {"prompt": "a", "max_tokens": size, "stream": True})),
    "streams at once": (256, streams),
}


def measure_server(artifact: Path, send: Callable[[Server, int], object], size: int) -> tuple[float, float]:
    """Returns the seconds for a request, and the most megabytes beyond an idle server's."""
    with serving(artifact, "--no-enable-prefix-caching", parrot_step=0) as server:
        send(server, 2)
        idle, began = server.reset_peak_memory(), server.processor_seconds()
        for _ in range(RUNS):
            send(server, size)
        return (server.processor_seconds() - began) / RUNS, (server.peak_memory() - idle) / 1e6


def measure_stream(engine: soar.LLM, size: int) -> float:
    began = time.process_time()
    for result in engine.stream("a", soar.SamplingParams(max_tokens=size, logprobs=1)):
        assert result.outputs[0].logprobs
    return time.process_time() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = byte_folder(Path(scratch, "model"), TEMPLATE, ["<end>"])
        edit_json(folder / "config.json", max_position_embeddings=CONTEXT)
        artifact = soar.compile(folder, Path(scratch, "artifact"), target="cpu", random_weights=True)
        print(f"{'':30}{'size':>7}{'ms':>8}{'MB':>6}{'x10: ms':>9}{'MB':>6}")
        for name, (size, send) in CASES.items():
            (seconds, memory), (more_seconds, more_memory) = (measure_server(artifact, send, size * x) for x in (1, 10))
            print(f"{name:30}{size:7}{1e3 * seconds:8.0f}{memory:6.0f}{1e3 * more_seconds:9.0f}{more_memory:6.0f}")
        engine_start.open_backend = parrot.opener(0)
        engine = soar.LLM(artifact)
        seconds, more_seconds = (measure_stream(engine, size) for size in (4000, 40_000))
        print(f"{'LLM.stream with logprobs':30}{4000:7}{1e3 * seconds:8.0f}{'':6}{1e3 * more_seconds:9.0f}")


if __name__ == "__main__":
    main()
