"""The engine, scheduler, cache and step builder against a backend that knows what every KV slot holds."""

import random
from collections import Counter

import pytest

from soar.runtime.cache.spec import PAGE_TOKENS
from tests.support.simulation import add, blocks_of, drain, random_tokens, simulate, start


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 60), marks=pytest.mark.slow)], ids=["few", "many"])
def test_random_traffic(seeds):
    seen = Counter()
    for pages, max_seqs, max_tokens, caching in [
        (2, 3, 3, True),
        (4, 4, 16, True),
        (5, 8, 40, False),
        (6, 8, 64, True),
        (9, 16, 300, True),
        (64, 5, 100, True),
    ]:
        for seed in seeds:
            seen += simulate(start(pages, max_seqs, max_tokens, caching), random.Random(f"{pages} {seed}"))
    aborts = {f"abort in {name}" for name in ("queued", "preempted", "prefill", "decode")}
    assert seen.keys() == aborts | {"stop", "length", "error", "abort", "hit", "preemption", "recovery"}


def test_the_fake_backend_notices_a_lost_page():
    engine = start()
    sequence = add(engine, random_tokens(random.Random(0), 100))
    for _ in range(3):
        engine.step()
    engine.backend.kv[blocks_of(sequence)[0] * PAGE_TOKENS + 7] = 0
    with pytest.raises(AssertionError, match="KV of other tokens"):
        engine.step()


def sampling(engine, step):
    running = {sequence.state_index: sequence for sequence in engine.scheduler.running}
    return [running[index] for index, _ in engine.backend.samples(step)]


def test_a_new_request_joins_the_next_step():
    engine = start()
    running = [add(engine, [3, 4, token]) for token in range(3)]
    for _ in range(5):
        engine.step()
    new = add(engine, [9] * 20)
    engine.step()
    step = engine.backend.submitted[-1]
    assert (step.tokens, sampling(engine, step)) == (3 + 20, [*running, new])


def test_chunks_of_a_prompt_share_steps_with_decoding():
    engine = start(max_tokens=32)
    running = [add(engine, [3, token]) for token in range(2)]
    engine.step()
    long = add(engine, [9] * 100)
    for _ in range(5):
        engine.step()
    steps = engine.backend.submitted[1:]
    assert [(step.tokens - 2, step.has_prefill) for step in steps] == [*[(30, True)] * 3, (10, True), (1, False)]
    assert [sampling(engine, step) for step in steps] == [running] * 3 + [[*running, long]] * 2


def test_the_host_queues_a_step_before_it_reads_the_last():
    engine = start()
    sequence = add(engine, [3, 4], max_tokens=3)
    assert [(engine.step(), len(engine.backend.queue)) for _ in range(4)] == [
        ([], 1),
        ([sequence], 1),
        ([sequence], 1),
        ([sequence], 0),
    ]
    assert [step.tokens for step in engine.backend.submitted] == [2, 1, 1]  # none runs past a known limit


def test_a_decode_step_sends_the_same_few_words_whatever_the_context():
    sizes = set()
    for length in (3, 400):
        engine = start(max_tokens=512)
        add(engine, [7] * length, max_tokens=5)
        drain(engine)
        sizes |= {len(step.message) for step in engine.backend.submitted[1:]}
    assert len(sizes) == 1 and sizes.pop() < 16


def test_the_newest_sequence_is_preempted_and_resumes_first():
    engine = start(pages=2, max_seqs=2)
    oldest, newest, queued = (add(engine, [token] * 60, max_tokens=20) for token in (3, 4, 5))
    while not engine.scheduler.preemptions:
        engine.step()
    assert (engine.scheduler.running, list(engine.scheduler.waiting)) == ([oldest], [newest, queued])


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, prefix = start(max_tokens=512), random_tokens(random.Random(0), 2 * PAGE_TOKENS)
    sequences = [add(engine, [*prefix, token]) for token in range(3)]
    drain(engine)
    assert [sequence.cached_tokens for sequence in sequences] == [0, len(prefix), len(prefix)]
    assert engine.backend.submitted[0].tokens == len(prefix) + 3


def test_eviction_takes_the_ends_of_the_least_recently_used_prefix():
    engine = start(pages=5)

    def cached_pages(token, pages):
        sequence = add(engine, [token] * (pages * PAGE_TOKENS + 1), max_tokens=1)
        drain(engine)
        return sequence.cached_tokens // PAGE_TOKENS

    assert [cached_pages(3, 2), cached_pages(4, 2), cached_pages(3, 2)] == [0, 0, 2]
    assert cached_pages(5, 1) == 0  # evicts one page
    assert [cached_pages(3, 2), cached_pages(4, 2)] == [2, 1]
