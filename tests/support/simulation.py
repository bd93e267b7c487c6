"""Random traffic for an engine on the fake backend, and checks of the engine's books and results."""

from collections import Counter

from soar.runtime.cache.layout import ONE_TABLE, Table
from soar.runtime.cache.paged import HeldPages
from soar.runtime.cache.prefixes import Prefix
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.core import Engine
from soar.runtime.engine.speculation.costs import StepCosts, WeightReads
from soar.runtime.engine.speculation.draft_model import DraftModel
from soar.runtime.engine.speculation.lookup import Lookup
from soar.runtime.engine.speculation.pacing import GPU_ROWS, Pacer
from soar.runtime.engine.speculation.stepper import SpeculativeStepper
from soar.runtime.engine.stepper import OverlappedStepper
from soar.runtime.options import EngineOptions
from soar.runtime.sampling.params import SamplingParams
from tests.support.fake_backend import (
    EOS,
    MAX_LENGTH,
    POISON,
    VOCAB,
    FakeBackend,
    FakeMtpHead,
    fingerprints,
    logprob,
    next_token,
)

WINDOWED = {  # the block tables of models with windows, which end on a page's edge, beside one, or far from any
    "only windows": (Table(65),),
    "both kinds": (Table(64), Table(64), Table(None, stride=2)),
    "several windows": (Table(), Table(130, stride=3), Table(1), Table(40), Table(130, stride=2)),
    "several and no other": (Table(66, stride=2), Table(7)),
}


def start(pages=32, max_seqs=8, max_tokens=128, caching=True, stepper=None, tables=ONE_TABLE, **more):
    options = EngineOptions(enable_prefix_caching=caching)
    backend = FakeBackend(pages, max_seqs, max_tokens, tables=tables, **more)
    return Engine(backend, stepper or OverlappedStepper(), options, VOCAB, [EOS])


def dense_costs(draft_cost):
    return StepCosts(WeightReads({1.0: 1000}), WeightReads({1.0: 1000 * draft_cost}), GPU_ROWS)


def speculating(method, pages=32, max_seqs=8, max_tokens=128, wrong=0.2, cost=0.15, draft=None, max_draft=4, **more):
    """`wrong` is the share of a drafter's guesses that miss, and `draft` has the limits of a draft model."""
    backend, draft_model = FakeBackend(pages, max_seqs, max_tokens, max_draft=max_draft, **more), None
    backend.head_rows = 20
    if method == "mtp":
        FakeMtpHead(backend, wrong).draft_for(backend).head_rows = 20
    if method == "draft_model":
        limits = {"pages": 32, "max_seqs": max_seqs, "max_tokens": max_tokens, "max_draft": max_draft} | (draft or {})
        FakeBackend(wrong_share=wrong, **limits).draft_for(backend).head_rows = 20
        draft_model = DraftModel(backend.drafter)
    pacer = Pacer(max_draft, dense_costs(0 if method == "ngram" else cost))
    lookup = Lookup(range(1, 3)) if method == "ngram" else None
    stepper = SpeculativeStepper(pacer, min(max_tokens, backend.head_rows), lookup, draft_model)
    return Engine(backend, stepper, EngineOptions(), VOCAB, [EOS])


def add(engine, prompt, max_tokens=50):
    (sequence,) = engine.make_sequences(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=0))
    engine.add(sequence)
    return sequence


def drain(engine):
    while engine.has_work:
        engine.step()
        check_invariants(engine)


def random_tokens(rng, count):
    return rng.choices(range(POISON), k=count)


def alone(sequence):
    """The tokens and the reason for finishing that the fake model gives, with no engine."""
    tokens, params = sequence.tokens[: sequence.prompt_length], sequence.params
    if tokens[-1] == POISON:
        return tokens, "error"
    while len(tokens) < sequence.max_length:
        tokens.append(next_token(fingerprints(tokens)[-1], sequence.seed & 0xFFFF, sequence.choice))
        if tokens[-1] in params.stop_token_ids or (tokens[-1] == EOS and not params.ignore_eos):
            return tokens, "stop"
    return tokens, "length"


def paged(allocation):
    return [held for held in allocation.held.values() if isinstance(held, HeldPages)]


def blocks_of(sequence):
    return [block for held in paged(sequence.allocation) for page in held.pages for block in page.blocks]


def check_cache(cache, sequences, loans=()):
    """Every block is in exactly one place, and every prefix that is known has a reason to be."""
    pool, allocations = cache.pool, [sequence.allocation for sequence in sequences]
    holders = Counter(page for each in allocations for held in paged(each) for page in held.pages)
    assert all(page.holders == holders[page] for page in [*holders, *pool._idle])
    free = pool._blank + [block for page in pool._idle for block in page.blocks]
    taken = [block for page in holders for block in page.blocks] + [block for loan in loans for block in loan]
    assert sorted(free + taken) == list(range(pool.blocks)) and pool.free == len(free)
    known = cache.prefixes.known
    cached = {page: prefix for prefix in known.values() for page in prefix.pages.values()}
    assert cached == {page: page.prefix for page in [*holders, *pool._idle] if page.prefix or not page.holders}
    uses = Counter([*cached.values(), *(prefix for each in allocations for prefix in each.prefixes)])
    uses.update(prefix for prefix in known.values() if prefix.snapshot)
    uses.update(parent for parent, _ in known if isinstance(parent, Prefix))
    assert uses == {prefix: prefix.uses for prefix in known.values()}
    for sequence, allocation in zip(sequences, allocations, strict=True):
        assert allocation.capacity == min((held.end for held in allocation.held.values()), default=0) * PAGE_TOKENS
        for held in paged(allocation):
            writable = held.pages[sequence.computed // PAGE_TOKENS - held.first :]
            assert all(page.holders == 1 and not page.prefix for page in writable)
    if cache.states:
        check_slots(cache.states, sequences, known.values())


def check_slots(states, sequences, prefixes):
    """Every state slot is in exactly one place, and none that is shared or cached will be written again."""
    pool, held = states.pool, {each: each.allocation.held[states] for each in sequences if each.allocation.held}
    holders = Counter(slot for each in held.values() for slot in [each.own, *each.snapshots.values()])
    slots = [*holders, *pool._kept, *pool._spare]
    assert all(slot.holders == holders[slot] for slot in slots)
    assert sorted(pool._blank + [slot.number for slot in slots]) == list(range(pool.slots))
    cached = {prefix.snapshot: prefix for prefix in prefixes if prefix.snapshot}
    assert cached == {slot: slot.prefix for slot in slots if slot.prefix or not slot.holders}
    assert pool.sequences == len(held) <= states.max_sequences
    for sequence, each in held.items():
        writable = [each.own, *(slot for end, slot in each.snapshots.items() if end > sequence.computed)]
        assert all(slot.holders == 1 and not slot.prefix for slot in writable)


def check_invariants(engine):
    scheduler = engine.scheduler
    check_cache(scheduler.cache, scheduler.running, engine.stepper.run.lent.values() if engine.stepper.is_busy else ())
    if drafter := getattr(engine.stepper, "draft_model", None):
        check_cache(drafter.cache, list(drafter.shadows.values()))
    rows = [sequence.state_index for sequence in scheduler.running] + scheduler._free_indices
    assert sorted(rows) == list(range(engine.backend.layout.max_seqs))
    assert not any(
        sequence.allocation.held or sequence.allocation.capacity or sequence.state_index >= 0
        for sequence in scheduler.waiting
    )
    assert not any(sequence.finish_reason for sequence in [*scheduler.waiting, *scheduler.running])
    assert all(each.computed + 1 >= each.device_length for each in scheduler.running[:-1]), "it would take the budget"


def check_result(sequence):
    tokens, reason = alone(sequence)
    if sequence.finish_reason == "abort":
        assert sequence.tokens == tokens[: len(sequence.tokens)]
    else:
        assert (sequence.tokens, sequence.finish_reason) == (tokens, reason)
    scored = [{token: logprob(before)} for token, before in zip(tokens[1:], fingerprints(tokens), strict=False)]
    split, params = sequence.prompt_length - 1, sequence.params
    prompt, output = (
        [{token: entry.logprob for token, entry in entries.items()} for entries in logprobs]
        for logprobs in (sequence.prompt_logprobs, sequence.logprobs)
    )
    wanted = scored[:split] if params.prompt_logprobs is not None and sequence.choice == 0 else []
    assert prompt == (wanted[: len(prompt)] if sequence.finish_reason in ("abort", "error") else wanted)
    assert output == ([] if params.logprobs is None else scored[split : len(sequence.tokens) - 1])


def random_request(rng, stems, earlier, limit):
    """Its prompt often repeats or continues another, and often ends at the edge of a page."""
    source = rng.choice(earlier).tokens if earlier and rng.random() < 0.3 else rng.choice(stems)
    prompt = [token for token in source if token != POISON][: rng.choice([0, 63, 64, 65, 128, 192, MAX_LENGTH])]
    prompt = (prompt + random_tokens(rng, rng.choice([0, 0, 1, 20, 60, 100])))[: limit - 1] or [5]
    return prompt, SamplingParams(
        n=rng.choice([1, 1, 1, 3]),
        seed=rng.randrange(2**16),
        max_tokens=rng.choice([1, 2, 5, 30, 70, 140]),
        ignore_eos=rng.random() < 0.7,
        stop_token_ids=random_tokens(rng, rng.choice([0, 0, 0, 3])),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )


def next_turn(engine, rng, earlier):
    """Goes on from an earlier sequence as a conversation does, perhaps without its last tokens."""
    _, params = random_request(rng, [[5]], [], engine.max_length)
    kept = [token for token in earlier.tokens[: len(earlier.tokens) - rng.choice([0, 1, 9])] if token != POISON]
    prompt = (kept + random_tokens(rng, rng.choice([0, 1, 20])))[: engine.max_length - 1] or [5]
    sequences = engine.make_sequences(prompt, params)
    for sequence in sequences:
        sequence.allocation.is_kept, sequence.allocation.bookmark = True, earlier.allocation.bookmark
    return sequences


def phase(sequence):
    if sequence.state_index < 0:
        return "queued" if sequence.cached_tokens is None else "preempted"
    return "prefill" if sequence.computed < sequence.prompt_length else "decode"


def simulate(engine, rng, requests=14, turns=0):
    """Returns counts of what happened."""
    stems, sequences, seen = [random_tokens(rng, 200) for _ in range(2)], [], Counter()
    for _ in range(20_000):
        while requests and rng.random() < 0.2:
            requests -= 1
            prompt, params = random_request(rng, stems, sequences, engine.max_length)
            new = engine.make_sequences([*prompt[:-1], POISON], params) if rng.random() < 0.15 else []
            for sequence in new + engine.make_sequences(prompt, params):
                engine.add(sequence)
                sequences.append(sequence)
        if turns and rng.random() < 0.1 and (ended := [each for each in sequences if each.finish_reason]):
            turns -= 1
            for sequence in next_turn(
                engine, rng, rng.choice([each for each in ended if each.allocation.bookmark][-2:] + ended[-1:])
            ):
                engine.add(sequence)
                sequences.append(sequence)
        phases = {phase(sequence): sequence for sequence in sequences if not sequence.finish_reason}
        if len(phases) > 1 and rng.random() < 0.02:
            name = rng.choice(sorted(phases))
            engine.abort(phases[name])
            seen[f"abort in {name}"] += 1
        lengths = {sequence: (len(sequence.tokens), sequence.finish_reason) for sequence in sequences}
        advanced = engine.step()
        assert Counter(advanced) == Counter(s for s in sequences if lengths[s] != (len(s.tokens), s.finish_reason))
        check_invariants(engine)
        if not (requests or turns or engine.has_work):
            break
    assert not engine.has_work and not engine.backend.queue
    assert engine.scheduler.cache.usage == 0
    for sequence in sequences:
        check_result(sequence)
        seen.update({sequence.finish_reason: 1, "hit": sequence.cached_tokens or 0})
        seen["resumed page"] += bool((sequence.cached_tokens or 0) % PAGE_TOKENS)
        seen["longer than the pool"] += len(sequence.tokens) > engine.scheduler.cache.pool_tokens
        seen["recovery"] += not sequence.may_hit_prefix and sequence.finish_reason == "length"
    return seen + Counter(preemption=engine.scheduler.preemptions)
