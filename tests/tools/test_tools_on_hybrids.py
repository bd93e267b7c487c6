"""`soar explain`, `soar inspect` and dumps know of recurrent state."""

import re
from dataclasses import replace

import pytest

import soar
from soar.runtime.artifact import summary
from soar.runtime.artifact.reader import Artifact
from soar.runtime.cache.states import sequences_in
from soar.tools.explain import advice
from soar.tools.explain.cards import CARDS, Card
from soar.tools.explain.command import explain
from soar.tools.explain.sizing import ServingLoad, Settings, Sizing
from tests.support.hybrids import hybrid_config
from tests.support.variants import FEW

CARD = Card("card", "sm90", 24, 1000)
SMALLEST = {"kv_cache_tokens": 64, "num_state_slots": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has a model whose layers take turns, its artifact and its dump."""
    path, kinds = tmp_path_factory.mktemp("hybrid"), ["linear_attention", "full_attention"] * 2
    hybrid_config("qwen3_5_text", num_hidden_layers=4, layer_types=kinds).save_pretrained(path / "model")
    soar.compile(path / "model", path / "artifact", target=FEW, random_weights=True, dump=path / "dump")
    return path


@pytest.fixture(scope="module")
def large(folder):
    """With the sizes of a real model: 32 kB of KV a token, and 55 MB a slot."""
    artifact = Artifact(folder / "artifact")
    caches = [replace(each, heads=2, head_size=1024, value_size=1024) for each in artifact.model.caches]
    state = replace(artifact.model.states[1], heads=32, key_size=128, value_size=128)
    model = replace(artifact.model, max_length=32768, caches=caches, states=[state] * 25)
    return Sizing(model, artifact.graph(), artifact.plan("cpu"))


def advise(sizing, load):
    return "\n".join([*advice.memory_lines(sizing, load), *advice.card_lines(sizing, CARD, load, ["soar", "serve"])])


def test_inspect_counts_each_kind_of_layer_and_the_bytes_of_a_slot(folder):
    artifact = Artifact(folder / "artifact")
    llm = soar.LLM(artifact.path, backend="interpreter", max_num_batched_tokens=64, **SMALLEST)
    allocated = sum(each.nbytes for name, each in llm.engine.backend.buffers.items() if name.startswith("state:"))
    assert summary.describe(artifact)["model"]["state_bytes_per_slot"] == allocated
    text = summary.as_text(artifact)
    assert "4 layers (2 with attention, 2 with a state)" in text and f"{summary.size_text(allocated)}, for each" in text


def test_a_dump_writes_and_draws_each_kind_of_layer_once(folder):
    listing = next((folder / "dump").glob("*_assign_block_tables.txt")).read_text()
    assert re.findall("for L in (.*):", listing) == ["0,2", "1,3"]
    assert re.search(r"= recurrence\(.*state=L\)", listing) and re.search(r"= paged_attention\(.*layer=L\)", listing)
    plan = next((folder / "dump").glob("*_plan_memory.cpu.txt")).read_text()
    assert set(re.findall(r"state:(\w+)", plan)) == {"L"}
    captions = re.findall(
        r"<b>(As captured|After fusion)</b>, layers (\S+):", (folder / "dump/report.html").read_text()
    )
    assert captions == [(when, layers) for layers in ("0,2", "1,3") for when in ("As captured", "After fusion")]


def test_slots_limit_short_sequences_and_the_pool_limits_long_ones(large):
    for context, is_short in (128, True), (32768, False):
        load = ServingLoad(large.most_sequences(CARD, context), context)
        size = large.cache_size(CARD, load, large.settings_for(CARD, load))
        assert sequences_in(size.slots, True) >= load.sequences and size.pages >= large.pages_needed(load)
        assert (size.slots * large.slot_bytes > 0.9 * 0.9 * 23e9) == is_short
        assert large.settings_for(CARD, load._replace(sequences=load.sequences + 1), [0.9]) is None


def test_a_load_that_needs_the_room_of_the_snapshots_is_given_fewer_slots(large):
    assert large.settings_for(CARD, ServingLoad(8, 8192)) == Settings()
    text = advise(large, ServingLoad(60, 8192))
    assert "--num-state-slots 68" in text and "Of 68 state slots, 8 are left" in text


def test_a_step_moves_the_state(large):
    load, without = ServingLoad(10, 100), large.weights_read(10) + large.kv_read(ServingLoad(10, 100))
    checkpoints = 10 * 25 * 32 * 128 * 128 * 4
    assert 1.25 * checkpoints < 10 * 1e12 / large.token_limit(CARD, load) - without < 1.3 * checkpoints


@pytest.mark.slow
def test_explain_shows_the_kernels_of_each_kind_of_layer(folder):
    text = explain(str(folder / "model"), CARDS["h100"], dtype="bfloat16")
    assert re.search(r"Kernels of layers 0,2,(.|\n)*conv_recur(.|\n)*Kernels of layers 1,3,(.|\n)*attend", text)
    assert "delta rule on 4 x 16 x 32\n      chunked_recurrence: prefill\n      stepped_recurrence: decode\n" in text


@pytest.mark.slow
def test_a_model_with_no_attention_has_no_kv_to_speak_of(tmp_path):
    hybrid_config("mamba2").save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=FEW, random_weights=True)
    for text in explain(str(artifact)), explain(str(artifact), CARDS["l4"]), summary.as_text(Artifact(artifact)):
        assert "2 layers (0 with attention, 2 with a state)" in text and "state slot" in text and "KV" not in text
