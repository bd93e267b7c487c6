"""How one budget is split between the KV pool and the state slots."""

import pytest

from soar import SoarError
from soar.runtime.artifact.reader import ModelInfo
from soar.runtime.cache.spec import PAGE_TOKENS, PagedKV, page_bytes
from soar.runtime.cache.state_spec import ConvState, RecurrentState
from soar.runtime.cache.states import sequences_in
from soar.runtime.options import EngineOptions

GB, CONTEXT = 10**9, 262144


def hybrid(attention_layers, kv_heads, recurrent_layers, heads):
    """A model with the cache of a Qwen3.5."""
    states = [ConvState(128 * (32 + heads), 3, "bfloat16"), RecurrentState(heads, 16, 128, 128, heads)]
    caches = [PagedKV(kv_heads, 256, 256, "bfloat16")] * attention_layers
    return ModelInfo("hybrid", "bfloat16", 248320, CONTEXT, 0, caches, states=states * recurrent_layers)


NINE_B = hybrid(8, 4, 24, 32)


def size(model, budget, **options):
    options = EngineOptions(**options)
    pages, slots = options.cache_size(model, int(budget), int(budget) + 8 * GB)
    assert pages * page_bytes(model.caches) + slots * options.cache_demand(model).slot_bytes <= budget
    return pages * PAGE_TOKENS, slots


@pytest.mark.parametrize(
    ("model", "weights", "sequences"),
    [(NINE_B, 18, 256), (hybrid(10, 2, 30, 32), 36, 256), (hybrid(16, 4, 48, 48), 29, 128)],
)
def test_what_runs_on_an_h100(model, weights, sequences):
    tokens, slots = size(model, 0.9 * 85 * GB - (weights + 3) * GB)
    assert sequences_in(slots, prefix_caching=True) >= sequences and tokens >= CONTEXT


@pytest.mark.parametrize(
    ("options", "slots"),
    [
        ({"max_num_seqs": 100}, 400),
        ({"max_num_seqs": 1}, 65),
        ({"enable_prefix_caching": False}, 264),
        ({"num_state_slots": 700}, 700),
    ],
)
def test_with_memory_to_spare_slots_follow_the_options(options, slots):
    assert size(NINE_B, 55 * GB, **options)[1] == slots


def test_a_long_context_takes_every_slot_but_one_only_if_it_was_asked_for():
    assert size(NINE_B, 8.65 * GB)[1] == 39
    tokens, slots = size(NINE_B, 8.65 * GB, max_model_len=CONTEXT)
    assert tokens >= CONTEXT and slots == 1


def test_kv_cache_tokens_sets_the_pool_and_slots_take_the_rest():
    assert size(NINE_B, 5 * GB, kv_cache_tokens=6400) == (6400, 86)


def test_with_no_attention_slots_take_all():
    assert size(hybrid(0, 0, 24, 32), 5 * GB)[1] == 90


def test_a_longer_draft_makes_slots_larger():
    assert size(NINE_B, 20 * GB, max_draft=8)[1] < size(NINE_B, 20 * GB)[1]


def test_too_little_memory_is_refused():
    with pytest.raises(SoarError, match=r"recurrent state takes 55\.3 MB, and 50\.0 MB are left"):
        size(NINE_B, 0.05 * GB)
    with pytest.raises(SoarError, match="num_state_slots is 999, but there is memory for 1"):
        size(NINE_B, GB, num_state_slots=999)
    with pytest.raises(SoarError, match="num_state_slots is 99, which leaves no memory"):
        size(NINE_B, GB, num_state_slots=99)
