"""Measures `soar serve`: throughput with 256 streams, one client's speed, and what long prompts do to other clients.

python benchmarks/serving.py ARTIFACT [--small-step 512] [-- FLAGS OF SOAR SERVE]

It starts with the workloads "throughput" and "decode 1" of `soar bench ARTIFACT`, through HTTP.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from soar.tools.bench.load import Exchange, LoadResult, send_load
from soar.tools.bench.options import LoadOptions
from soar.tools.bench.workloads import DECODE_PROMPT, MANY_TOKENS, THROUGHPUT_REQUESTS

DEFAULT_STEP = 8192
BYSTANDERS, BYSTANDER_TOKENS = 16, 400
LONG_PROMPT, LONG_PROMPTS, PAUSE_SECONDS = 8000, 8, 0.2


@contextmanager
def serving(artifact: str, *flags: str) -> Iterator[str]:
    """Yields the URL. The server's log goes to standard error."""
    command = [sys.executable, "-m", "soar", "serve", artifact, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if found := re.match(r"Serving .* at (\S+)", line):
                    threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
                    yield found[1]
                    return
            sys.exit("The server did not start.")
        finally:
            server.terminate()
            server.wait()


def measure(exchanges: list[Exchange]) -> LoadResult:
    measured = LoadResult.of(exchanges)
    if measured.failures:
        sys.exit(f"{len(measured.failures)} requests failed. The first: {measured.failures[0]}")
    return measured


def row(name: str, milliseconds: list[float]) -> None:
    print(f"{name:52}", *(f"{each:9.2f}" for each in np.percentile(milliseconds, [50, 99, 100])), flush=True)


def throughput(url: str, requests: int) -> None:
    measure(asyncio.run(send_load(LoadOptions(url, requests, input_len="100", output_len="4"))))
    measured = measure(asyncio.run(send_load(LoadOptions(url, requests))))
    row(f"{requests} clients, {measured.tokens / measured.seconds:,.0f} tokens a second: gap", measured.gaps)


def one_client(url: str) -> None:
    load = LoadOptions(url, 4, concurrency=1, input_len=str(DECODE_PROMPT), output_len=str(MANY_TOKENS), temperature=0)
    measured = measure(asyncio.run(send_load(load))[1:])
    row("1 client: time per token", measured.per_token)
    row("1 client: first token", measured.first_token)


def long_prompts(url: str, step: int, length: int) -> None:
    async def run() -> tuple[list[Exchange], list[Exchange]]:
        others = LoadOptions(url, BYSTANDERS, input_len=str(DECODE_PROMPT), output_len=str(BYSTANDER_TOKENS))
        streaming, long = asyncio.create_task(send_load(others)), []
        while len(long) < LONG_PROMPTS and not streaming.done():
            await asyncio.sleep(PAUSE_SECONDS)
            long += await send_load(LoadOptions(url, 1, input_len=str(length), output_len="1"))
        return await streaming, long

    others, long = map(measure, asyncio.run(run()))
    row(f"steps of {step}: gap of {BYSTANDERS} other clients", others.gaps)
    row(f"steps of {step}: first token of {long.requests} prompts of {length}", long.first_token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("flags", nargs="*", help="for soar serve")
    parser.add_argument("--requests", type=int, default=THROUGHPUT_REQUESTS)
    parser.add_argument("--long-prompt", type=int, default=LONG_PROMPT)
    parser.add_argument("--small-step", type=int, default=512, help="the second --max-num-batched-tokens")
    given = parser.parse_intermixed_args()
    flags = "--no-enable-prefix-caching", *given.flags
    with serving(given.artifact, *flags) as url:
        print(f"{'ms':52}", *(f"{name:>9}" for name in ("p50", "p99", "max")), flush=True)
        throughput(url, given.requests)
        one_client(url)
        long_prompts(url, DEFAULT_STEP, given.long_prompt)
    with serving(given.artifact, *flags, f"--max-num-batched-tokens={given.small_step}") as url:
        long_prompts(url, given.small_step, given.long_prompt)


if __name__ == "__main__":
    main()
