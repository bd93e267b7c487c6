"""One request inside random loads, for the tests of `--deterministic`."""

import random

from soar import SamplingParams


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
