"""Recurrent states in simulation, where every slot that is read is checked."""

import random
from collections import Counter

import pytest

from soar.runtime.backends import round_reference
from soar.runtime.cache import states
from soar.runtime.cache.layout import NO_ATTENTION, ONE_TABLE
from soar.runtime.cache.manager import CacheManager
from soar.runtime.cache.slots import SlotPool
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.resident import layout
from tests.support.fake_backend import POISON
from tests.support.resident_simulation import start_resident
from tests.support.simulation import WINDOWED, add, check_result, drain, random_tokens, simulate, speculating, start

HYBRIDS = {"full attention": ONE_TABLE, "windows": WINDOWED["both kinds"], "no attention": NO_ATTENTION}


def seeds(few, many):
    slow = pytest.param(range(few, many), marks=pytest.mark.slow)
    return pytest.mark.parametrize("seeds", [range(few), slow], ids=["few", "many"])


@pytest.fixture
def close_snapshots(monkeypatch):
    """The simulation's replies are short."""
    monkeypatch.setattr(states, "SNAPSHOT_INTERVAL", 2 * PAGE_TOKENS)


@seeds(1, 25)
def test_random_traffic(seeds, close_snapshots):
    seen = Counter()
    for name, tables in HYBRIDS.items():
        for pages, slots, max_tokens, caching in (5, 8, 40, True), (24, 3, 300, True), (9, 6, 129, False):
            for seed in seeds:
                engine = start(pages, 6, max_tokens, caching, tables=tables, slots=slots)
                seen += simulate(engine, random.Random(f"{name} {pages} {seed}"), requests=7, turns=4)
    assert seen.keys() >= {"stop", "length", "error", "abort", "hit", "preemption"}
    assert "resumed page" not in seen


@seeds(1, 40)
@pytest.mark.parametrize("method", ["draft_model", "ngram", "mtp"])
def test_random_traffic_with_drafts(method, seeds, always, close_snapshots):
    seen = Counter()
    for seed in seeds:
        for name, tables in HYBRIDS.items():
            if method == "mtp" and tables is NO_ATTENTION:
                continue
            rng = random.Random(f"{name} {seed}")
            draft = {"slots": rng.choice([1, 3, 9]), "pages": rng.choice([3, 9, 32])}
            draft["tables"] = rng.choice(list(HYBRIDS.values()))
            own = {"tables": tables, "slots": rng.choice([1, 4, 12]), "max_draft": rng.choice([1, 4])}
            engine = speculating(method, rng.choice([5, 32]), 4, 150, draft=draft, **own)
            seen += simulate(engine, rng, requests=6, turns=3) + Counter(engine.stepper.draft_counts._asdict())
    assert 0 < seen["accepted_tokens"] < seen["draft_tokens"] and seen["hit"]


@pytest.mark.slow
@pytest.mark.parametrize("target_slots", [0, 9])
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_random_traffic_with_drafts_that_come_and_go(method, target_slots, close_snapshots):
    """The pacer leaves some steps with no draft, so that a draft model has to catch up."""
    for seed in range(40):
        limits = {"draft": {"slots": 9}, "slots": target_slots, "max_draft": 1 + seed % 3}
        engine = speculating(method, 32, 4, 150, wrong=seed % 4 / 4, **limits)
        simulate(engine, random.Random(seed), requests=6, turns=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS)
def test_random_traffic_in_the_resident_loop(name, tmp_path, monkeypatch, close_snapshots):
    seen = Counter()
    for pages, slots, ring_steps in (5, 12, 256), (8, 3, 3), (32, 9, 8):
        monkeypatch.setattr(layout, "RING_STEPS", ring_steps)
        rng = random.Random(f"{name} {pages}")
        engine = start_resident(
            tmp_path, lambda rng=rng: rng.random() < 0.6, pages, 8, 200, tables=HYBRIDS[name], slots=slots
        )
        seen += simulate(engine, rng, requests=7, turns=3) + Counter(loop_steps=len(engine.backend.loop_steps))
    assert seen.keys() >= {"loop_steps", "hit"}


def test_the_resident_loop_carries_a_slot_into_each_new_page(tmp_path):
    engine = start_resident(tmp_path, slots=4)
    sequences = [add(engine, [token] * (2 * PAGE_TOKENS - token), 8) for token in (2, 4)]
    drain(engine)
    for sequence in sequences:
        check_result(sequence)
    assert len(engine.backend.loop_steps) >= 6


def test_the_simulation_notices_a_double_update():
    engine = start(max_tokens=32, slots=2)
    sequence = add(engine, random_tokens(random.Random(0), 50))
    engine.step()
    sequence.computed = 31  # which attention alone would not mind
    with pytest.raises(AssertionError, match="takes in a token twice"):
        drain(engine)


def test_the_simulation_notices_a_guess_that_is_folded_in(monkeypatch, always):
    def without_first_guesses(state, *arguments, open_draft=round_reference.open_draft):
        open_draft(state, *arguments)
        state["first_guesses"][:] = 0

    monkeypatch.setattr(round_reference, "open_draft", without_first_guesses)
    engine = speculating("draft_model", draft={"slots": 2})
    add(engine, [3, 4], 100)
    with pytest.raises(AssertionError, match="takes in a token twice"):
        drain(engine)


def test_the_simulation_notices_a_stale_snapshot(monkeypatch):
    def reuse_without_forgetting(pool, slot):
        pool._blank.append(slot.number)

    monkeypatch.setattr(SlotPool, "forget", reuse_without_forgetting)
    engine = start(slots=2)
    with pytest.raises(AssertionError, match="state of other tokens"):
        for prompts in [[3] * 90], [[4] * PAGE_TOKENS, [5] * PAGE_TOKENS], [[3] * 90]:
            for prompt in prompts:
                add(engine, prompt, 1)
            while engine.has_work:  # the books are wrong too, but the device must show it
                engine.step()


def test_the_simulation_notices_a_snapshot_that_is_read_in_the_step_that_writes_it(monkeypatch):
    admit = CacheManager.admit
    monkeypatch.setattr(CacheManager, "admit", lambda cache, *rest: cache.begin_step() or admit(cache, *rest))
    engine = start(slots=4)
    for _ in range(2):
        add(engine, [3] * 90)
    with pytest.raises(AssertionError, match="reads what another writes"):
        drain(engine)


def test_the_simulation_notices_a_snapshot_that_is_given_back_while_a_convolution_reaches_it():
    engine = start(slots=2)
    engine.scheduler.cache.states._reach = 1
    add(engine, [3] * (4 * PAGE_TOKENS - 1))
    while not any(sequence.computed > 4 * PAGE_TOKENS + 1 for sequence in engine.scheduler.running):
        engine.step()
    add(engine, [4] * 20)
    with pytest.raises(AssertionError, match="reads what another writes"):
        drain(engine)


def test_a_failure_forgets_the_snapshots_that_it_spoiled():
    engine, prefix = start(tables=NO_ATTENTION, slots=4), [7] * 100
    add(engine, [*prefix, POISON], 3)
    drain(engine)
    sound = add(engine, [*prefix, 5], 3)
    drain(engine)
    assert sound.may_hit_prefix and not sound.cached_tokens


def test_a_hit_on_a_spoiled_snapshot_is_computed_again():
    engine, prefix = start(tables=NO_ATTENTION, slots=4), [7] * 100
    _, sound = (add(engine, [*prefix, token], 3) for token in (POISON, 5))
    drain(engine)
    check_result(sound)
    assert not sound.may_hit_prefix


@pytest.mark.parametrize(("slots", "caching", "running"), [(3, True, 3), (8, True, 7), (8, False, 8), (20, True, 10)])
def test_few_slots_only_limit_how_many_run_at_once(slots, caching, running):
    engine = start(max_seqs=10, caching=caching, slots=slots)
    for token in range(12):
        add(engine, [token] * 3, 5)
    engine.step()
    assert len(engine.scheduler.running) == running
    drain(engine)
    assert not engine.scheduler.preemptions
