"""Measures speculation against plain decoding: how often drafts are right, and what they gain or cost.

    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/speculation.py ARTIFACT --draft ARTIFACT --rounds

Acceptance needs real weights. `--rounds` is for random weights: it times a round of 4 tokens, and a reply whose
drafts all miss.
"""

import argparse
import statistics
import time
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from soar import LLM, SamplingParams
from soar.runtime.engine.speculation.ngram import NgramLookup
from soar.runtime.engine.speculation.pacing import Pacer

CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    return round(total * (1 + tax_rate), 2)"""
LETTER = (
    "Dear Ms Jones, thank you for you're letter of the third of May. We have looked into the matter, and we agree that "
    "the parcel was sent too the wrong address. A new parcel will leave our warehouse on Monday, and it should reach "
    "you by the end of the weak."
)
TASKS = {
    "questions": [
        "Why is the sky blue?",
        "Write a Python function that tests whether a number is prime.",
        "Give me advice on preparing for a job interview.",
        "Tell a short story about a lighthouse keeper.",
    ],
    "editing": [
        f"Rename the variable total to subtotal, and reply with the whole function.\n\n{CODE}",
        f"Add type hints to this function.\n\n{CODE}",
        f"Correct the spelling mistakes, and change nothing else.\n\n{LETTER}",
        f"Repeat this letter with Tuesday in place of Monday.\n\n{LETTER}",
    ],
}


def full_drafts() -> AbstractContextManager[Any]:
    choose = Pacer.best_length

    def longest(pacer: Pacer, rows: int, drafts: int) -> int:
        return max(choose(pacer, rows, drafts), pacer.most_tokens)  # choosing takes time, which a round must count

    return patch.multiple(Pacer, best_length=longest, repays=lambda *_: True)


def replies(llm: LLM, task: str, temperature: float) -> tuple[list[list[int]], float]:
    """Runs one request at a time, and returns the replies and the seconds that they took."""
    params = SamplingParams(temperature=temperature, max_tokens=96, seed=0)
    llm.engine.reset()
    began = time.perf_counter()
    results = [llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)[0] for text in TASKS[task]]
    return [result.outputs[0].token_ids for result in results], time.perf_counter() - began


def acceptance(plain: LLM, speculating: dict[str, LLM]) -> None:
    print("method       task       temperature  drafts of  accepted  a draft  speed-up  same tokens")
    for task, temperature in ("questions", 0), ("questions", 0.8), ("editing", 0):
        expected, plain_seconds = replies(plain, task, temperature)
        for method, llm in speculating.items():
            for length, pacing in ("4", full_drafts()), ("adaptive", nullcontext()):
                before = llm.get_draft_counts()
                with pacing:
                    tokens, seconds = replies(llm, task, temperature)
                drafts, drafted, right = (new - old for new, old in zip(llm.get_draft_counts(), before, strict=True))
                figures = (
                    f"{right / max(drafted, 1):8.0%}  {right / max(drafts, 1):7.2f}  {plain_seconds / seconds:8.2f}"
                )
                print(
                    f"{method:12} {task:10} {temperature:11}  {length:9}  {figures}  {tokens == expected}", flush=True
                )


def step_ms(llm: LLM, tokens: int) -> list[float]:
    """Returns the times from one step's tokens to the next's, at batch 1 and a short context."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    times = [time.perf_counter() for _ in llm.stream(list(range(10, 138)), params)]
    return [1e3 * (later - earlier) for earlier, later in pairwise(times)]


def rounds(plain: LLM, speculating: dict[str, LLM]) -> None:
    print(f"plain step: {(step := statistics.median(step_ms(plain, 128))):.2f} ms")
    reply = sum(step_ms(plain, 512))
    with patch.object(NgramLookup, "_after_match", lambda self, text: 1):  # always a guess
        for method, llm in speculating.items():
            cost, counts = sum(step_ms(llm, 512)) / reply - 1, llm.get_draft_counts()
            print(f"{method}, adaptive: {cost:+.1%} with {counts.accepted_tokens} of {counts.draft_tokens} accepted")
            with full_drafts():
                ms = statistics.median(step_ms(llm, 128))
            print(f"{method}, round of 4: {ms:.2f} ms, {ms / step:.2f} plain steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a draft model, to measure beside n-gram lookup")
    parser.add_argument("--rounds", action="store_true")
    args = parser.parse_args()
    configs = {"ngram": {"method": "ngram"}} | ({"draft model": {"model": args.draft}} if args.draft else {})
    speculating = {
        name: LLM(args.model, kv_cache_tokens=2048, speculative_config=each) for name, each in configs.items()
    }
    with closing(LLM(args.model, kv_cache_tokens=2048)) as plain:
        (rounds if args.rounds else acceptance)(plain, speculating)


if __name__ == "__main__":
    main()
