"""Measures speculation against plain decoding: how often drafts are right, and what they gain or cost.

    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/speculation.py ARTIFACT --rounds

It measures n-gram lookup, the model's MTP head if it has one, and any draft model. Acceptance needs real weights.
`--rounds` is for random weights: it times a round with drafts of each length, and a reply whose drafts all miss.
With an MTP head it goes on to rounds after a long context, in a batch, and with filters.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import pairwise
from operator import sub
from typing import Any
from unittest.mock import patch

from soar import LLM, SamplingParams
from soar.runtime.artifact.reader import Artifact
from soar.runtime.engine.speculation.lookup import Lookup
from soar.runtime.engine.speculation.pacing import Pacer

Start = Callable[..., AbstractContextManager[LLM]]  # opens the model with a speculative_config, and other options

REPLY, SHORT_REPLY = 512, 48  # tokens
OTHER_ROUNDS: dict[str, dict[str, Any]] = {
    "after 32,000 tokens": {"context": 32_000},
    "batch 8": {"batch": 8},
    "top_k=20, top_p=0.95": {"temperature": 1, "top_k": 20, "top_p": 0.95},
    "top_p=0.95 alone": {"temperature": 1, "top_p": 0.95},
}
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


def drafts_of(length: int) -> AbstractContextManager[Any]:
    return patch.multiple(Pacer, best_length=lambda *_: length, repays=lambda *_: True)


def replies(llm: LLM, task: str, temperature: float) -> tuple[list[list[int]], float]:
    """Runs one request at a time, and returns the replies and the seconds that they took."""
    params = SamplingParams(temperature=temperature, max_tokens=96, seed=0)
    llm.engine.reset()
    began = time.perf_counter()
    results = [llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)[0] for text in TASKS[task]]
    return [result.outputs[0].token_ids for result in results], time.perf_counter() - began


def acceptance(start: Start, configs: dict[str, Any], length: int) -> None:
    cases = ("questions", 0), ("questions", 0.8), ("editing", 0)
    with start(None) as plain:
        expected = {case: replies(plain, *case) for case in cases}
    print("method       task       temperature  drafts of  accepted  a draft  speed-up  same tokens")
    for method, config in configs.items():
        with start(config) as llm:
            for (task, temperature), (plain_tokens, plain_seconds) in expected.items():
                for name, pacing in (str(length), drafts_of(length)), ("adaptive", nullcontext()):
                    before = llm.get_draft_counts()
                    with pacing:
                        tokens, seconds = replies(llm, task, temperature)
                    drafts, drafted, right = map(sub, llm.get_draft_counts(), before)
                    shares = f"{right / max(drafted, 1):8.0%}  {right / max(drafts, 1):7.2f}"
                    outcome = f"{plain_seconds / seconds:8.2f}  {tokens == plain_tokens}"
                    print(f"{method:12} {task:10} {temperature:11}  {name:9}  {shares}  {outcome}", flush=True)


def step_ms(
    llm: LLM, tokens: int, context: int = 128, temperature: float = 0, batch: int = 1, **filters: Any
) -> list[float]:
    """Returns the times from one step's tokens to the next's."""
    params = SamplingParams(
        temperature=temperature, seed=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **filters
    )
    for first in range(10, 10 + batch):
        (last,) = llm.engine.make_sequences(list(range(first, first + context)), params)
        llm.engine.add(last)
    times: dict[int, float] = {}  # when the last sequence reached each length
    while llm.engine.has_work:
        llm.engine.step()
        if len(last.tokens) > context:
            times.setdefault(len(last.tokens), time.perf_counter())
    return [1e3 * (later - earlier) for earlier, later in pairwise(times.values())]


def rounds(start: Start, configs: dict[str, Any], length: int, context: int) -> None:
    """Random weights loop unless they sample, and two such models agree unless they are greedy."""
    temperatures = {method: float(method == "ngram") for method in configs}
    with start(None) as plain:
        plain_steps = {each: step_ms(plain, REPLY, context, each) for each in set(temperatures.values())}
    for method, config in configs.items():
        temperature = temperatures[method]
        print(f"{method}: a plain step takes {(step := statistics.median(plain_steps[temperature])):.2f} ms")
        with start(config) as llm, patch.object(Lookup, "repeating", lambda _, sequences: sequences):  # always a draft
            cost = sum(step_ms(llm, REPLY, context, temperature)) / sum(plain_steps[temperature]) - 1
            counts = llm.get_draft_counts()
            print(f"  adaptive: {cost:+.1%}, with {counts.accepted_tokens} of {counts.draft_tokens} tokens accepted")
            for tokens in range(length + 1):
                with drafts_of(tokens):
                    ms = statistics.median(step_ms(llm, SHORT_REPLY, context, temperature))
                print(f"  drafts of {tokens}: {ms:.2f} ms, {ms / step:.3f} plain steps", flush=True)


def other_rounds(start: Start, config: dict[str, Any], length: int) -> None:
    def medians(speculative_config: dict[str, Any] | None) -> list[float]:
        with start(speculative_config, max_model_len=32_768, max_num_seqs=8) as llm, drafts_of(length):
            return [statistics.median(step_ms(llm, SHORT_REPLY, **case)) for case in OTHER_ROUNDS.values()]

    for name, step, ms in zip(OTHER_ROUNDS, medians(None), medians(config), strict=True):
        print(f"mtp, {name}: {ms:.2f} ms, {ms / step:.3f} plain steps of {step:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a draft model")
    parser.add_argument("--tokens", type=int, default=3, help="the longest draft")
    parser.add_argument("--rounds", action="store_true")
    parser.add_argument("--context", type=int, default=128, help="the prompt's tokens, for --rounds")
    args = parser.parse_args()

    def start(config: dict[str, Any] | None, **options: Any) -> AbstractContextManager[LLM]:
        config = config and config | {"num_speculative_tokens": args.tokens}
        limits = {"max_model_len": args.context + 1024, "max_num_seqs": 4}
        return closing(LLM(args.model, speculative_config=config, **limits | options))

    with start(None) as llm:
        has_head = isinstance(llm.artifact.mtp_head(), Artifact)
    configs = {"mtp": {"method": "mtp"}} if has_head else {}
    configs |= {"ngram": {"method": "ngram"}} | ({"draft model": {"model": args.draft}} if args.draft else {})
    if args.rounds:
        rounds(start, configs, args.tokens, args.context)
        if has_head:
            other_rounds(start, configs["mtp"], args.tokens)
    else:
        acceptance(start, configs, args.tokens)


if __name__ == "__main__":
    main()
