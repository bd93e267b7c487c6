"""Rounds in seeded simulation, where the device checks all that a model or its drafter reads."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from soar.runtime.cache.manager import CacheManager
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.speculation.costs import StepCosts, WeightReads
from soar.runtime.engine.speculation.draft_model import _shadow_of
from soar.runtime.engine.speculation.lookup import Lookup
from soar.runtime.engine.speculation.pacing import GPU_ROWS, ROUND_COST, Acceptance, Pacer
from soar.runtime.sampling.params import SamplingParams
from tests.support import simulation
from tests.support.simulation import dense_costs, speculating

METHODS = "draft_model", "ngram", "mtp"


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("method", METHODS)
def test_random_traffic(method, seeds, always):
    seen = Counter()
    for pages, draft_pages, max_seqs, max_tokens in [(2, 2, 3, 8), (4, 4, 4, 16), (9, 3, 8, 64), (64, 64, 5, 100)]:
        for seed in seeds:
            engine = speculating(method, pages, max_seqs, max_tokens, draft={"pages": draft_pages})
            seen += simulation.simulate(engine, random.Random(f"{pages} {seed}"), requests=8, turns=6)
            seen += engine.stepper.draft_counts._asdict()
    assert 0 < seen["accepted_tokens"] < seen["draft_tokens"]
    assert all(seen[each] for each in ("stop", "length", "error", "abort in decode", "resumed page", "preemption"))


def run(engine, count, max_tokens, prompt=(3, 4)):
    sequences = [simulation.add(engine, [*prompt, token], max_tokens) for token in range(count)]
    simulation.drain(engine)
    for sequence in sequences:
        simulation.check_result(sequence)
    return sequences


@pytest.mark.parametrize(("method", "plain_steps"), [("draft_model", [3, 1]), ("mtp", [3])])
def test_with_perfect_drafts_the_target_takes_five_tokens_a_step(method, plain_steps):
    engine = speculating(method, wrong=0)
    run(engine, 1, 200 + len(plain_steps))
    assert engine.stepper.draft_counts.acceptance == 1
    assert [step.tokens for step in engine.backend.submitted] == [*plain_steps, *[5] * 40]


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_each_round_is_queued_before_the_one_before_is_read(method, always):
    engine = speculating(method)
    sequences = [simulation.add(engine, [3, 4, token], 200) for token in range(3)]
    backend, forward, behind = engine.backend, engine.backend.forward, []
    backend.forward = lambda step: (behind.append([each for _, each in backend.queue][-1:]), forward(step))
    while all(len(sequence.tokens) < 180 for sequence in sequences):
        engine.step()
    rounds = backend.submitted[3:]
    assert len(rounds) > 30 and all(step.round.drafts == 3 for step in rounds)
    assert all(last is earlier for (earlier, _), (last,) in zip(pairwise(rounds), behind[4:], strict=True))


def test_a_page_is_not_shared_where_an_mtp_head_saw_another_token_after_it(always, monkeypatch):
    def hits():
        engine = speculating("mtp")
        return [run(engine, 1, 20, [5] * 128 + [token] * 9)[0].cached_tokens for token in (6, 7, 6, 7)]

    assert hits() == [0, 64, 128, 128]
    monkeypatch.setattr(CacheManager, "_key", lambda _, parent, own, *ends: (parent, tuple(own.tokens[slice(*ends)])))
    with pytest.raises(AssertionError):  # the simulation notices
        hits()


def test_lookup_drafts_only_for_text_that_repeats_itself():
    texts = [1, 2, 3, 1, 2], [1, 2, 3, 2], [1], [2_000_000, 55_296, 7, 2_000_000, 55_296]  # some ids are no characters
    sequences, lookup = [Sequence(text, SamplingParams(), 100) for text in texts], Lookup(range(2, 4))
    assert lookup.repeating(sequences) == [sequences[0], sequences[3]]
    for sequence in sequences:
        sequence.tokens.append(3)
    assert lookup.repeating(sequences) == sequences[:2]


def test_a_draft_models_cache_is_salted_as_the_targets_is():
    assert _shadow_of(Sequence([1], SamplingParams(), 9, salt="a")).allocation.salt == "a"


def test_the_draft_model_frees_the_pages_of_sequences_that_have_ended():
    engine = speculating("draft_model", wrong=0)
    run(engine, 4, 100)
    assert engine.stepper.draft_counts.drafts and engine.stepper.draft_model.cache.usage == 0


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(("method", "cost"), [("ngram", 0), ("mtp", 0.05), ("draft_model", 0.15), ("draft_model", 0.4)])
def test_drafts_that_never_hit_stop_being_made(method, cost, batch):
    """By the pacer's own model of time. benchmarks/speculation.py measures it."""
    costs, plain, engine = dense_costs(cost), simulation.start(pages=64), speculating(method, 64, wrong=1, cost=cost)
    for each in (plain, engine) * 2:
        run(each, batch, 500)
    rounds = [step.round for step in engine.backend.submitted if step.round]
    ours, theirs = (sum(costs.step(step.tokens) for step in each.backend.submitted) for each in (engine, plain))
    ours += sum(ROUND_COST + each.length * costs.guess(each.drafts) for each in rounds)
    if method == "draft_model":
        ours += sum(cost * costs.step(step.tokens) for step in engine.backend.drafter.submitted)
    assert len(rounds) > 1  # it keeps trying
    assert ours < 1.05 * theirs


@pytest.mark.parametrize(("prompt", "reply", "is_drafted"), [(480, 5, False), (480, 30, True), (20, 5, True)])
def test_a_prompt_is_drafted_for_only_after_its_first_token_and_if_that_pays(prompt, reply, is_drafted):
    engine = speculating("draft_model", wrong=0, cost=0.3)
    sequence = simulation.add(engine, [7] * prompt, reply)
    while len(sequence.tokens) == prompt:
        engine.step()
    assert not engine.backend.drafter.submitted
    simulation.drain(engine)
    assert bool(engine.backend.drafter.submitted) == is_drafted


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_drafts_come_back_when_they_hit_again(method):
    engine = speculating(method, wrong=1)
    run(engine, 1, 300)
    engine.backend.drafter.wrong_share, before = 0, len(engine.backend.submitted)
    run(engine, 1, 300)
    assert len(engine.backend.submitted) - before < 120


def lengths(acceptance, costs):
    pacer = Pacer(8, costs, *(Acceptance(1000 * acceptance, 1000) for _ in range(2)))
    return [pacer.best_length(rows, rows) for rows in (1, 32, 128, 1024)]


def test_drafts_shorten_with_load_and_with_misses():
    good, fair, poor = (lengths(acceptance, dense_costs(0.15)) for acceptance in (0.9, 0.6, 0.2))
    assert good == sorted(good, reverse=True) and good[0] > good[2] > 0 == good[3]
    assert good[0] > fair[0] > 0 and not any(poor)


def test_a_lone_sequence_gets_shorter_drafts_where_each_row_reads_more_experts():
    experts = StepCosts(WeightReads({1.0: 500, 1 / 32: 16000}), WeightReads({1.0: 50}), GPU_ROWS)
    assert lengths(0.5, experts)[0] < lengths(0.5, dense_costs(0.05))[0]
    assert lengths(0.9, experts)[0] > 0
