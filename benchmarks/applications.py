"""Times a short turn after a long cached chat, and what constrained requests cost the others in their batch.

python benchmarks/applications.py ARTIFACT

The artifact needs a tokenizer and a chat template. Random weights serve.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

from serving import serving

from soar import LLM, SamplingParams, StructuredOutputsParams
from soar.tools.bench.workloads import DECODE_PROMPT, FEW_TOKENS, MANY_TOKENS

TURN_TOKENS, EARLIER_MESSAGES, TURNS, REPEATS = 50, 20, 15, 3
ROW = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
ENDLESS = {
    "type": "array",
    "minItems": 1000,
    "items": {"type": "object", "properties": ROW, "required": list(ROW), "additionalProperties": False},
}

Message = dict[str, str]


def chat_messages(llm: LLM, cached: int) -> tuple[list[Message], list[Message]]:
    """Returns a long chat and the turns that follow it, in the words of the project's README."""
    tokenizer, rng = llm.get_tokenizer(), random.Random(0)
    words = (Path(__file__).parents[1] / "README.md").read_text().split()

    def message(role: str, tokens: int) -> Message:
        ids = tokenizer.encode(" ".join(rng.choices(words, k=tokens)), add_special_tokens=False)
        return {"role": role, "content": tokenizer.decode(ids[:tokens])}

    earlier = [message(role, cached // EARLIER_MESSAGES) for role in ("user", "assistant") * (EARLIER_MESSAGES // 2)]
    return earlier, [message("user", TURN_TOKENS) for _ in range(TURNS)]


def conversation_turns(llm: LLM, earlier: list[Message], turns: list[Message]) -> Iterator[float]:
    conversation = llm.conversation().append(earlier)
    for turn in turns:
        began = time.perf_counter()
        conversation.append(turn).generate(SamplingParams(temperature=0, max_tokens=1))
        yield time.perf_counter() - began


def http_turns(url: str, earlier: list[Message], turns: list[Message]) -> Iterator[float]:
    messages = list(earlier)
    for turn in turns:
        body = json.dumps({"messages": [*messages, turn], "max_tokens": 1, "temperature": 0}).encode()
        began = time.perf_counter()
        with urlopen(Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})) as response:
            reply = json.load(response)
        yield time.perf_counter() - began
        messages += turn, reply["choices"][0]["message"]


def report_turns(name: str, seconds: Iterator[float]) -> None:
    _, *cached = seconds
    print(f"{name}: first token in {1e3 * statistics.median(cached):.1f} ms, at most {1e3 * max(cached):.1f}")


def seconds_for(llm: LLM, batch: int, constrained: int, tokens: int) -> float:
    params = partial(SamplingParams, temperature=0.6, max_tokens=tokens)
    each = [params(structured_outputs=StructuredOutputsParams(json=ENDLESS))] * constrained
    each += [params(ignore_eos=True)] * (batch - constrained)
    prompts = [random.choices(range(llm.engine.vocab_size), k=DECODE_PROMPT) for _ in each]
    began = time.perf_counter()
    results = llm.generate(prompts, each, use_tqdm=False)
    assert {len(result.outputs[0].token_ids) for result in results} == {tokens}
    return time.perf_counter() - began


def step_ms(llm: LLM, batch: int, constrained: int) -> float:
    timed = partial(seconds_for, llm, batch, constrained)
    timed(FEW_TOKENS)
    seconds = statistics.median(timed(MANY_TOKENS) - timed(FEW_TOKENS) for _ in range(REPEATS))
    return 1e3 * seconds / (MANY_TOKENS - FEW_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("--cached", type=int, default=8000, help="tokens before the turn")
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args()
    with closing(LLM(args.artifact)) as llm:
        chat = chat_messages(llm, args.cached)
        report_turns("conversation", conversation_turns(llm, *chat))
        for constrained in 0, 1, args.batch // 2:
            print(f"{constrained} of {args.batch} constrained: {step_ms(llm, args.batch, constrained):.2f} ms a step")
    with serving(args.artifact) as url:
        report_turns("HTTP", http_turns(url, *chat))


if __name__ == "__main__":
    main()
