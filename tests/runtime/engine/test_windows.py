"""Layers with a sliding window give their pages back: in simulation, where every slot that is read is checked."""

import random
from collections import Counter

import pytest

from soar.runtime.cache.allocation import Allocation
from soar.runtime.cache.layout import Table
from soar.runtime.cache.manager import CacheManager
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.resident import layout
from tests.support.fake_backend import MAX_LENGTH, POISON
from tests.support.resident_simulation import start_resident
from tests.support.simulation import (
    WINDOWED,
    add,
    alone,
    blocks_of,
    check_result,
    drain,
    random_tokens,
    simulate,
    speculating,
    start,
)

MIXED = Table(), Table(100), Table(100)  # a long sequence needs its whole length in one table, and 3 pages in two


def seeds(few, many):
    slow = pytest.param(range(few, many), marks=pytest.mark.slow)
    return pytest.mark.parametrize("seeds", [range(few), slow], ids=["few", "many"])


@seeds(1, 10)
def test_random_traffic(seeds):
    seen = Counter()
    for name, tables in WINDOWED.items():
        for pages, max_seqs, max_tokens, caching in [(3, 4, 40, True), (4, 8, 300, False), (12, 8, 200, True)]:
            for seed in seeds:
                engine = start(pages, max_seqs, max_tokens, caching, tables=tables)
                seen += simulate(engine, random.Random(f"{name} {pages} {seed}"), requests=8, turns=6)
    wanted = {"stop", "length", "error", "abort", "hit", "resumed page", "preemption", "longer than the pool"}
    assert seen.keys() >= wanted


@seeds(1, 8)
@pytest.mark.parametrize("method", ["draft_model", "ngram", "mtp"])
def test_random_traffic_with_drafts(method, seeds, always):
    seen = Counter()
    for seed in seeds:
        for name, tables in WINDOWED.items():
            if method == "mtp" and all(table.window for table in tables):
                continue
            rng = random.Random(f"{name} {seed}")
            draft = {"pages": rng.choice([2, 3, 9]), "tables": rng.choice(list(WINDOWED.values()))}
            engine = speculating(method, rng.choice([3, 5]), 4, 150, draft=draft, tables=tables)
            seen += simulate(engine, rng, requests=6, turns=4) + Counter(engine.stepper.draft_counts._asdict())
    assert 0 < seen["accepted_tokens"] < seen["draft_tokens"]
    assert seen.keys() >= {"hit", "preemption", "longer than the pool"}


@pytest.mark.slow
@pytest.mark.parametrize("name", WINDOWED)
def test_random_traffic_in_the_resident_loop(name, tmp_path, monkeypatch):
    seen = Counter()
    for pages, ring_steps in (3, 256), (5, 3), (8, 256), (32, 8):
        monkeypatch.setattr(layout, "RING_STEPS", ring_steps)
        rng = random.Random(f"{name} {pages}")
        engine = start_resident(tmp_path, lambda rng=rng: rng.random() < 0.6, pages, 8, 200, tables=WINDOWED[name])
        seen += simulate(engine, rng, requests=7, turns=3) + Counter(loop_steps=len(engine.backend.loop_steps))
    assert seen.keys() >= {"loop_steps", "hit", "preemption"}


def test_the_resident_loop_is_lent_the_pages_that_it_has_passed(tmp_path):
    """The pool has one page more than the sequences begin with, and the run takes two."""
    engine = start_resident(tmp_path, pages=3, tables=(Table(3, stride=2), Table(3), Table(4)))
    sequences = [add(engine, [token] * (PAGE_TOKENS - token), 22) for token in (2, 16)]
    drain(engine)
    for sequence in sequences:
        check_result(sequence)
    assert len(engine.backend.submitted) == 1 and not engine.scheduler.preemptions


def test_the_resident_loop_leaves_a_token_whose_page_only_some_tables_have(tmp_path):
    engine = start_resident(tmp_path, pages=4, max_tokens=2 * PAGE_TOKENS, caching=False, tables=(Table(), Table(2)))
    sequence = add(engine, [3] * (2 * PAGE_TOKENS), 6)
    engine.scheduler.waiting.clear()
    sequence.tokens.append(alone(sequence)[0][sequence.prompt_length])
    engine.add(sequence)  # as if preempted: it holds its last token's page at once, but only where there is no window
    drain(engine)
    check_result(sequence)


def test_the_fake_backend_notices_a_page_that_is_given_back_a_token_early(monkeypatch):
    first_page = Table.first_page
    monkeypatch.setattr(Table, "first_page", lambda table, position: first_page(table, position + 1))
    engine, prompt = start(tables=(Table(66),)), random_tokens(random.Random(0), 3 * PAGE_TOKENS + 1)
    for _ in range(2):
        add(engine, prompt, 1)
    with pytest.raises(AssertionError, match="KV of other tokens"):
        drain(engine)


@pytest.mark.parametrize(("pages", "longest"), [(2, 2), (3, 3), (4, 6), (5, 8)])
def test_the_longest_sequence_that_is_allowed_runs_alone_without_preemption(pages, longest):
    engine = start(pages, tables=MIXED)
    assert engine.max_length == longest * PAGE_TOKENS
    for reply in 1, 99:
        sequence = add(engine, [reply % 7] * (engine.max_length - reply), MAX_LENGTH)
        drain(engine)
        assert len(sequence.tokens) == engine.max_length and not engine.scheduler.preemptions


def test_a_long_prompt_takes_whole_steps_and_then_keeps_only_its_window():
    engine = start(pages=8, max_tokens=200, tables=MIXED)
    sequence = add(engine, [5] * 400)
    for _ in range(3):
        engine.step()
    assert [step.tokens for step in engine.backend.submitted] == [200, 200, 1]
    assert len(blocks_of(sequence)) == 7 + 2 * 3 and engine.scheduler.cache.usage == 1 - 11 / 24


def test_one_pool_serves_a_long_sequence_and_then_as_many_short_ones_as_with_no_windows():
    engine = start(pages=5, max_tokens=512, tables=MIXED)
    add(engine, [5] * 500, 5)
    drain(engine)
    for token in range(6):
        add(engine, [token] * 50, 5)
    engine.step()
    assert len(engine.scheduler.running) == 5


def hit(cache, tokens):
    """Computes some tokens a page at a time, and returns how many of them were cached."""
    allocation = Allocation(tokens)
    cached = cache.admit(allocation, len(tokens) - 1)
    for position in range(cached, len(tokens), PAGE_TOKENS):
        cache.slide(allocation, position)
        assert cache.reserve(allocation, position + 1) > position
    cache.release(allocation, len(tokens))
    return cached


@pytest.mark.parametrize(("tables", "pages"), [(MIXED, 5), (MIXED[1:], 3)], ids=["both kinds", "only windows"])
def test_a_hit_needs_only_the_pages_of_its_last_window(tables, pages):
    cache, text = CacheManager(pages, tables, True), random_tokens(random.Random(0), 8 * PAGE_TOKENS + 1)
    assert [hit(cache, text), hit(cache, text)] == [0, 8 * PAGE_TOKENS]
    assert hit(cache, text[: 4 * PAGE_TOKENS + 1]) == 0  # its window's pages have been used again


def test_pages_that_were_given_back_serve_a_shared_prompt_until_their_room_is_needed():
    cache, system = CacheManager(9, MIXED, True), random_tokens(random.Random(0), 3 * PAGE_TOKENS)
    assert [hit(cache, system + [token] * 300) for token in range(6)] == [0, *[len(system)] * 5]


def test_a_shared_prompt_outlasts_texts_that_each_pass_through_the_whole_pool():
    cache, system = CacheManager(9, MIXED, True), random_tokens(random.Random(0), 3 * PAGE_TOKENS)
    hit(cache, [*system, 0])
    assert [hit(cache, system + [token] * 700) for token in range(4)] == [len(system)] * 4


def test_a_hit_shortens_until_every_window_has_its_pages():
    cache, text = CacheManager(16, (Table(2), Table(100)), True), [7] * (8 * PAGE_TOKENS + 1)
    hit(cache, text)
    narrow, wide = cache.groups
    prefixes = list(cache.prefixes.known.values())
    for group, index in (narrow, 7), (wide, 5), (narrow, 4):  # each leaves a hit that the next rules out
        cache.pool.forget(prefixes[index].pages[group])
    assert hit(cache, text) == 4 * PAGE_TOKENS


def test_a_failure_forgets_the_spoiled_pages_that_it_gave_back():
    engine, prefix = start(max_tokens=512, tables=(Table(2),)), [7] * (2 * PAGE_TOKENS)
    add(engine, [*prefix, *prefix, POISON], 3)
    drain(engine)
    sound = add(engine, [*prefix, 5], 3)
    drain(engine)
    assert sound.may_hit_prefix and not sound.cached_tokens
