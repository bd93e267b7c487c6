"""The workloads. They need only a function that generates, so benchmarks/ runs them on other engines too."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

DECODE_BATCHES = (1, 8, 32, 128)
DECODE_PROMPT, FEW_TOKENS, MANY_TOKENS = 128, 16, 144
LATENCY_PROMPT, LATENCY_TOKENS = 512, 100
THROUGHPUT_REQUESTS, THROUGHPUT_LENGTHS = 256, (100, 1024)
LONG_PROMPT, LONG_TOKENS = 32_000, 129

# Takes prompts, how many tokens each must get, and sampling settings. Returns how many each got.
Generate = Callable[[list[list[int]], list[int], dict[str, Any]], list[int]]


@dataclass
class Measurement:
    """The repeated runs of one measurement."""

    name: str
    unit: str
    runs: list[float]
    context: int = 0  # for a decode step, the tokens that each sequence has
    notes: dict[str, float] = field(default_factory=dict)
    batch: int = 1  # for a decode step, its sequences
    sampling: dict[str, Any] = field(default_factory=dict)  # and how they sample

    def percentile(self, percent: int) -> float:
        return float(np.percentile(self.runs, percent))


@dataclass
class Workloads:
    """Times an engine. Each workload is a method that yields its measurements."""

    generate: Generate
    vocab_size: int
    max_length: int
    repeats: int = 5
    batches: tuple[int, ...] = DECODE_BATCHES
    tokens: random.Random = field(default_factory=lambda: random.Random(1))

    def prompts(self, lengths: list[int]) -> list[list[int]]:
        return [self.tokens.choices(range(self.vocab_size), k=length) for length in lengths]

    def seconds(self, inputs: list[int], outputs: list[int], **sampling: Any) -> float:
        """Times one batch, given the length of each prompt and of each reply."""
        prompts = self.prompts(inputs)
        began = time.perf_counter()
        counts = self.generate(prompts, outputs, {"temperature": 0.0} | sampling)
        seconds = time.perf_counter() - began
        if counts != outputs:
            raise RuntimeError(f"Asked for {outputs} tokens, and got {counts}.")
        return seconds

    def _short_and_long(self, batch: int, prompt: int, few: int, many: int, **sampling: Any) -> np.ndarray:
        """Returns milliseconds [few or many, repeat], after a warm-up. Their difference leaves out the prompts."""
        self.seconds([prompt] * batch, [few] * batch, **sampling)
        pairs = [
            [self.seconds([prompt] * batch, [count] * batch, **sampling) for count in (few, many)]
            for _ in range(self.repeats)
        ]
        return np.array(pairs).T * 1e3

    def _decode(self, name: str, batch: int, **sampling: Any) -> Measurement:
        short, long = self._short_and_long(batch, DECODE_PROMPT, FEW_TOKENS, MANY_TOKENS, **sampling)
        context = DECODE_PROMPT + (FEW_TOKENS + MANY_TOKENS) // 2
        steps = list((long - short) / (MANY_TOKENS - FEW_TOKENS))
        return Measurement(name, "ms a step", steps, context, batch=batch, sampling=sampling)

    def decode(self) -> Iterator[Measurement]:
        if self.max_length >= DECODE_PROMPT + MANY_TOKENS:
            yield from (self._decode(f"decode {batch}", batch) for batch in self.batches)

    def sampling(self) -> Iterator[Measurement]:
        if self.max_length >= DECODE_PROMPT + MANY_TOKENS:
            yield from (self._decode(f"decode {batch}, top-p", batch, temperature=0.8, top_p=0.95) for batch in (1, 32))

    def latency(self) -> Iterator[Measurement]:
        if self.max_length >= LATENCY_PROMPT + LATENCY_TOKENS:
            first, whole = self._short_and_long(1, LATENCY_PROMPT, 1, LATENCY_TOKENS)
            yield Measurement(f"first token {LATENCY_PROMPT}", "ms", list(first))
            rates = {"requests_per_second": 1e3 / float(np.median(whole))}
            yield Measurement("request", "ms", list(whole), notes=rates)

    def throughput(self, name: str = "throughput", **sampling: Any) -> Iterator[Measurement]:
        if self.max_length >= 2 * THROUGHPUT_LENGTHS[1]:
            lengths = random.Random(0)
            inputs, outputs = ([lengths.randint(*THROUGHPUT_LENGTHS) for _ in range(THROUGHPUT_REQUESTS)] for _ in "io")
            self.seconds(inputs, [4] * THROUGHPUT_REQUESTS, temperature=0.6, **sampling)
            seconds = self.seconds(inputs, outputs, temperature=0.6, **sampling)
            rates = {"requests_per_second": len(inputs) / seconds}
            yield Measurement(name, "tokens a second", [sum(outputs) / seconds], notes=rates)

    def long(self) -> Iterator[Measurement]:
        if self.max_length >= LONG_PROMPT + LONG_TOKENS:
            first, whole = self._short_and_long(1, LONG_PROMPT, 1, LONG_TOKENS)
            yield Measurement("first token 32K", "ms", list(first))
            steps = list((whole - first) / (LONG_TOKENS - 1))
            yield Measurement("decode 32K", "ms a step", steps, context=LONG_PROMPT + LONG_TOKENS // 2)


def through(llm: Any, sampling_params: Any) -> Generate:
    """Returns the function that generates through SOAR's or vLLM's `LLM`, given its class of sampling parameters."""

    def generate(prompts: list[list[int]], counts: list[int], sampling: dict[str, Any]) -> list[int]:
        params = [
            sampling_params(max_tokens=count, ignore_eos=True, **{"detokenize": False} | sampling) for count in counts
        ]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [len(output.outputs[0].token_ids) for output in outputs]

    return generate
