"""The workload that needs prefix caching: the next turn of a long chat."""

import time
from collections.abc import Iterator

from soar.runtime.llm import LLM
from soar.runtime.sampling.params import SamplingParams
from soar.tools.bench.workloads import Measurement, Workloads

HISTORY, REPLY, TURN = 8000, 20, 50  # in tokens. The history is a prompt and its reply.


def turn(llm: LLM, workloads: Workloads) -> Iterator[Measurement]:
    """Times the first token of a request that extends an earlier one. Each run is a new chat, after a warm-up."""
    if workloads.max_length > HISTORY + TURN:
        _, *runs = (_chat(llm, *workloads.prompts([HISTORY - REPLY, TURN])) for _ in range(1 + workloads.repeats))
        milliseconds, cached = zip(*runs, strict=True)
        yield Measurement("first token, next turn", "ms", list(milliseconds), notes={"cached_tokens": min(cached)})


def _chat(llm: LLM, prompt: list[int], message: list[int]) -> tuple[float, int]:
    """Returns the milliseconds to the first token after the message, and the tokens that were cached for it."""
    (first,) = llm.generate([prompt], _greedy(REPLY), use_tqdm=False)
    extended = [*prompt, *first.outputs[0].token_ids, *message]
    began = time.perf_counter()
    (second,) = llm.generate([extended], _greedy(1), use_tqdm=False)
    return 1e3 * (time.perf_counter() - began), second.num_cached_tokens


def _greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
