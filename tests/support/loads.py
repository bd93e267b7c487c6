"""One request inside random loads, for the tests of `--deterministic`."""

import random

from soar import SamplingParams
from tests.support.gate import Sweep


def logprobs_under_load(llm, prompt, count, seed, most_others, longest):
    """The request's tokens and its five likeliest at each position, as something to put in a set."""
    rng, vocab = random.Random(seed), llm.engine.vocab_size
    others = [
        prompt[: rng.choice([0, rng.randrange(len(prompt))])] + rng.choices(range(vocab), k=rng.randint(1, longest))
        for _ in range(round(most_others ** rng.random()) if seed else 0)
    ]
    settings = [SamplingParams(max_tokens=rng.randint(1, 2 * count), ignore_eos=True, seed=0) for _ in others]
    place = rng.randint(0, len(others))
    others.insert(place, prompt)
    settings.insert(place, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5))
    if rng.random() < 0.7:
        llm.reset_prefix_cache()
    (output,) = llm.generate(others, settings, use_tqdm=False)[place].outputs
    return tuple((token, entry.logprob) for position in output.logprobs for token, entry in position.items())


def in_each_stage(llm, length):
    """Computes the last token of one text by each kind of decode, and in a prompt."""
    done = Sweep(llm, length + 1, text=random.Random(0).choices(range(llm.engine.vocab_size), k=length + 1))
    done.rng.randrange, most = lambda _: 0, done.runner.layout.max_tokens
    for stage, last in ("decode", 1), ("split", 1), ("mixed", 5):
        sequence = done.new(length + 1)
        for left in range(length - last, 0, -most):
            done.step("mixed", {sequence: min(left, most)})
        done.step(stage, {sequence: last}, stage)
    return done
