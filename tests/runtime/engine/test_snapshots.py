"""What prefix caching saves a model with states, counted in tokens that are computed again."""

import random

import pytest

from soar import SamplingParams
from soar.runtime.cache.allocation import common_length
from soar.runtime.cache.layout import NO_ATTENTION, ONE_TABLE, Table
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.cache.states import PROMPT_MARGIN, SNAPSHOT_INTERVAL
from tests.support.simulation import add, random_tokens, start

OPENING = [1, 2, 3, 4, 5]  # a template's generation prompt, which a finished turn does not repeat


def serving(slots=48, max_seqs=8, tables=ONE_TABLE, is_full=False, **more):
    """With `is_full`, every slot begins with a kept snapshot that nobody will ask for."""
    engine, rng = start(1024, max_seqs, 2048, tables=tables, slots=slots, length=4096, **more), random.Random(1)
    ask(engine, [random_tokens(rng, 80) for _ in range(2 * slots * is_full)])
    return engine


def finish(engine):
    while engine.has_work:
        engine.step()


def ask(engine, prompts, reply=1):
    sequences = [add(engine, prompt, reply) for prompt in prompts]
    finish(engine)
    return sequences


def computed(engine):
    return sum(step.tokens for step in engine.backend.submitted)


TEMPLATES = {  # how each renders a finished turn, and the most known tokens that the next may compute again
    "repeats the reply": (lambda prompt, reply: prompt + reply, SNAPSHOT_INTERVAL),
    "drops the reasoning": (lambda prompt, reply: prompt[: -len(OPENING)] + reply[-40:], PAGE_TOKENS + PROMPT_MARGIN),
    "renders a tool call again": (lambda prompt, reply: prompt + reply[:-50] + reply[:-50:-1], SNAPSHOT_INTERVAL),
}


@pytest.mark.parametrize(
    ("tables", "chats", "turns", "is_full"),
    [
        (ONE_TABLE, 1, 3, True),
        *(
            pytest.param(tables, 4, 6, is_full, marks=pytest.mark.slow)
            for tables, is_full in [(ONE_TABLE, False), ((Table(), Table(100)), True), (NO_ATTENTION, True)]
        ),
    ],
)
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chats_next_turn_computes_little_again(template, tables, chats, turns, is_full):
    engine, rng, (render, most) = serving(tables=tables, is_full=is_full), random.Random(0), TEMPLATES[template]
    texts, earlier = [random_tokens(rng, 600) for _ in range(chats)], [[]] * chats
    for _ in range(turns):
        sequences = ask(engine, [text + random_tokens(rng, rng.randrange(20, 150)) + OPENING for text in texts], 340)
        for sequence, known in zip(sequences, earlier, strict=True):
            assert common_length(sequence.tokens, known) - sequence.cached_tokens <= most
        earlier = [sequence.tokens for sequence in sequences]
        texts = [render(each.tokens[: each.prompt_length], each.tokens[each.prompt_length :]) for each in sequences]


@pytest.mark.parametrize(("reply", "result"), [(3, 20), (3, 202), pytest.param(130, 130, marks=pytest.mark.slow)])
def test_a_message_that_drops_a_tool_loops_reasoning_resumes_from_its_first_prompt(reply, result):
    engine, rng, history = serving(slots=5, max_seqs=1), random.Random(0), []
    for _ in range(2):
        history = history + random_tokens(rng, 300)
        text, first_prompt = history, len(history + OPENING)
        for _ in range(6):
            text = ask(engine, [text + OPENING], reply)[0].tokens + random_tokens(rng, result)
        history = history + random_tokens(rng, 100)
        assert first_prompt - ask(engine, [history + OPENING])[0].cached_tokens < PAGE_TOKENS + PROMPT_MARGIN


@pytest.mark.parametrize("is_full", [False, True])
def test_a_system_prompt_nearly_hits_the_second_time_and_then_to_its_last_page(is_full):
    engine, rng = serving(is_full=is_full), random.Random(0)
    system = random_tokens(rng, 2000)
    hits = [ask(engine, [system + random_tokens(rng, 300)])[0].cached_tokens for _ in range(3)]
    assert hits == [0, 7 * SNAPSHOT_INTERVAL, 31 * PAGE_TOKENS]


@pytest.mark.parametrize("shared", [600, 3900], ids=["a system prompt", "all but a question"])
def test_a_prompt_with_more_snapshots_than_room_retains_those_near_its_ends(shared):
    engine, rng = start(1024, 1, 512, slots=24, length=4096), random.Random(0)
    ask(engine, [random_tokens(rng, 80) for _ in range(24)])
    known = random_tokens(rng, shared)
    _, second = (ask(engine, [known + random_tokens(rng, 4000 - shared)])[0] for _ in range(2))
    assert shared - second.cached_tokens < SNAPSHOT_INTERVAL


def test_a_system_prompt_outlasts_a_queue_that_wants_every_slot():
    engine, rng = serving(slots=8, max_seqs=16), random.Random(0)
    system = random_tokens(rng, 520)
    sequences = [add(engine, system + random_tokens(rng, 100), rng.randrange(2, 20)) for _ in range(40)]
    finish(engine)
    assert [sequence.cached_tokens for sequence in sequences] == [0, *[512] * 39]


def test_long_prompts_that_never_come_back_do_not_evict_a_chat():
    engine, rng = serving(slots=16), random.Random(0)
    ask(engine, [chat := random_tokens(rng, 100)])
    for _ in range(6):
        ask(engine, [random_tokens(rng, 2000)])
    assert ask(engine, [chat])[0].cached_tokens == PAGE_TOKENS


def test_a_chats_turn_keeps_no_fork_and_not_the_reply_that_it_has_passed():
    engine, text = serving(), []
    for _ in range(4):
        (sequence,) = ask(engine, [text + [3] * 150], 280)
        text = sequence.tokens
    assert len(engine.scheduler.cache.states.pool._kept) == 2  # the first prompt's end, and the last reply


def test_choices_wait_one_step_for_their_prompt_and_hold_up_no_other():
    engine, rng = serving(), random.Random(0)
    for _ in range(2):
        for sequence in engine.make_sequences(random_tokens(rng, 540), SamplingParams(n=4, max_tokens=1)):
            engine.add(sequence)
    finish(engine)
    assert [step.tokens for step in engine.backend.submitted] == [2 * 540, 6 * (540 - 512)]


def test_a_batch_computes_its_system_prompt_about_once():
    engine, rng = serving(), random.Random(0)
    system = random_tokens(rng, 1000)
    ask(engine, [system + random_tokens(rng, 100) for _ in range(8)])
    assert computed(engine) == 1100 + (1100 - 768) + 6 * (1100 - 960) and len(engine.backend.submitted) == 3


def test_a_sequence_goes_on_in_the_snapshot_that_has_the_last_free_slot():
    engine = serving(slots=2)
    ask(engine, [[3] * 90])
    _, second = ask(engine, [[4] * 5, [3] * 90], 9)
    assert second.cached_tokens == PAGE_TOKENS and len(engine.backend.submitted) == 1 + 9


@pytest.mark.parametrize("is_kept", [False, True])
def test_with_prefix_caching_off_only_a_conversation_leaves_snapshots(is_kept):
    engine = serving(caching=False)
    for _ in range(2):
        sequence = add(engine, [3] * 300, 1)
        sequence.allocation.is_kept = is_kept
        finish(engine)
    assert (sequence.cached_tokens, engine.scheduler.cache.states.pool.snapshots) == (256 * is_kept, is_kept)


def test_resetting_the_prefix_cache_forgets_every_snapshot():
    engine = serving()
    ask(engine, [[3] * 700])
    engine.scheduler.cache.reset_prefix_cache()
    assert not engine.scheduler.cache.states.pool.snapshots and not engine.scheduler.cache.prefixes.known
