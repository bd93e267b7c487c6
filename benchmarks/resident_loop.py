"""Sets the resident loop beside the host's loop. It needs a GPU.

soar compile benchmarks/configs/llama-3.2-1b -o artifact --random-weights
python benchmarks/resident_loop.py artifact
"""

import ctypes
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

from soar import LLM, SamplingParams
from soar.runtime.engine.sequence import Sequence
from soar.tools.bench.workloads import DECODE_PROMPT, FEW_TOKENS, LATENCY_PROMPT, Workloads, through

BATCHES = (1, 8, 32)
LONG_STEPS, LONGEST_SECONDS = 1024, 2.0
HOLD_MICROSECONDS = 20_000
POOL_TOKENS = 320_000


@contextmanager
def holding_the_gil() -> Iterator[None]:
    """Runs a thread that takes the GIL whenever it can, and keeps it for 20 ms."""
    done, sleep_with_gil = threading.Event(), ctypes.PyDLL(None).usleep

    def hold() -> None:
        while not done.is_set():
            sleep_with_gil(HOLD_MICROSECONDS)

    (thread := threading.Thread(target=hold)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def add(llm: LLM, prompt: int, tokens: int) -> Sequence:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    (sequence,) = llm.engine.make_sequences(random.choices(range(llm.engine.vocab_size), k=prompt), params)
    llm.engine.add(sequence)
    return sequence


@contextmanager
def decoding(llm: LLM, batch: int) -> Iterator[Sequence]:
    """Gives one of a batch of sequences that are past their first few tokens."""
    sequences = [add(llm, DECODE_PROMPT, FEW_TOKENS + LONG_STEPS) for _ in range(batch)]
    while len(sequences[-1].tokens) < DECODE_PROMPT + FEW_TOKENS:
        llm.engine.step()
    yield sequences[-1]
    for sequence in sequences:
        llm.engine.abort(sequence)
    while llm.engine.has_work:
        llm.engine.step()


def long_decode(llm: LLM, batch: int, disturbed: bool) -> float:
    """Returns the milliseconds a step, until the host has read the last token."""
    with decoding(llm, batch) as sequence:
        began, before = time.perf_counter(), len(sequence.tokens)
        with holding_the_gil() if disturbed else nullcontext():
            while not sequence.finish_reason and time.perf_counter() < began + LONGEST_SECONDS:
                llm.engine.step()
            return 1e3 * (time.perf_counter() - began) / (len(sequence.tokens) - before)


def late_first_token(llm: LLM) -> float:
    """Returns the milliseconds for a request that arrives while 8 others decode."""
    times = []
    with decoding(llm, 8):
        for _ in range(21):
            sequence, began = add(llm, LATENCY_PROMPT, 1), time.perf_counter()
            while not sequence.finish_reason:
                llm.engine.step()
            times.append(1e3 * (time.perf_counter() - began))
            for _ in range(5):
                llm.engine.step()
    return median(times)


def workloads(llm: LLM, batch: int = 1) -> Workloads:
    return Workloads(through(llm, SamplingParams), llm.engine.vocab_size, llm.engine.max_length, batches=(batch,))


def main(artifact: str) -> None:
    start = partial(LLM, artifact, backend="cuda", enable_prefix_caching=False, kv_cache_tokens=POOL_TOKENS)
    llms = start(), start(resident=True)

    def row(name: str, measure: Callable[[LLM], float]) -> None:
        print(f"{name:44}", *(f"{measure(llm):10.3f}" for llm in llms), flush=True)

    print(f"{'':44} {'host':>10} {'resident':>10}")
    for batch in BATCHES:
        row(f"decode {batch}, ms a step", lambda llm, batch=batch: next(workloads(llm, batch).decode()).percentile(50))
    for batch in BATCHES:
        row(f"decode {batch} for {LONG_STEPS} steps", partial(long_decode, batch=batch, disturbed=False))
        row("  with the GIL held", partial(long_decode, batch=batch, disturbed=True))
    row(f"first token of {LATENCY_PROMPT} beside 8 others, ms", late_first_token)
    row("start-up once the graphs are recorded, s", lambda llm: llm.phases.seconds["engine"])
    row("throughput, tokens a second", lambda llm: next(workloads(llm).throughput()).runs[0])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
