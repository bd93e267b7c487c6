"""Models with convolutions and recurrences, from a checkpoint to logits, against transformers."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

import soar
from soar import LLM, ops, pipeline
from soar.frontend.adapter import CausalLM
from soar.model_sources import captured_graph
from soar.runtime.artifact.reader import Artifact
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.synthetic import SyntheticSteps
from soar.runtime.graph import LOGITS, reference
from soar.targets import TARGETS
from tests.support.families import logits, random_model, random_prompts
from tests.support.hybrids import HYBRID_FAMILIES, hybrid_config, hybrid_model
from tests.support.paths import CONFIGS
from tests.support.small_graphs import assert_close, assert_generates_like

slow = pytest.mark.slow
QUICK = ("nemotron_h", "lfm2", "mamba")  # the engine's own tests have the delta rule
TARGET = replace(TARGETS["cpu"], decode_buckets=(1, 16), mixed_buckets=(256,))
LENGTH = 72  # past a page, and a chunk of the kernels
RECURRENT = [name for name in HYBRID_FAMILIES if not name.startswith("lfm2")]


def quick_if(names, quick):
    return [pytest.param(name, marks=() if name in quick else slow) for name in names]


def compiled(name, folder):
    model = hybrid_model(hybrid_config(name))
    model.save_pretrained(folder / "model")
    return model, soar.compile(folder / "model", folder / "artifact", target=TARGET)


def lowered(config, dtype="float32"):
    return captured_graph(CausalLM(config, dtype), dtype)


def assert_decodes_after_cuts(model, artifact, backend, cuts, decoded):
    """For each cut, a sequence is prefilled up to it, and then decodes. All of them decode together."""
    (tokens,) = random_prompts([max(cuts) + decoded + 1])
    wanted = logits(model, tokens)
    room = {"max_num_seqs": len(cuts), "num_state_slots": len(cuts), "kv_cache_tokens": 128 * len(cuts)}
    llm = LLM(artifact, backend=backend, max_num_batched_tokens=256, **room)
    steps = SyntheticSteps(llm.engine.backend)
    sequences = {cut: steps.sequence(list(tokens)) for cut in cuts}
    for cut, sequence in sequences.items():
        steps.run([Chunk(sequence, 0, cut, False)])
    for done in range(decoded):
        steps.run([Chunk(sequence, cut + done, cut + done + 1, True) for cut, sequence in sequences.items()])
        assert_close(llm.engine.backend.logits(len(cuts)), wanted[[cut + done for cut in cuts]])


@pytest.mark.parametrize("name", quick_if(HYBRID_FAMILIES, QUICK))
def test_decodes_like_transformers_after_a_prefill_cut_at_any_token(name, tmp_path):
    model, artifact = compiled(name, tmp_path)
    assert_decodes_after_cuts(model, artifact, "cpu", range(1, LENGTH), decoded=6)
    assert_generates_like(model, artifact, "cpu", lengths=(150, 19, 1))


@slow
@pytest.mark.parametrize("name", HYBRID_FAMILIES)
def test_the_kernels_decode_like_transformers_after_a_prefill(name, tmp_path):
    """The cuts lie within a convolution's reach of the start, and around the end of a page."""
    assert_decodes_after_cuts(*compiled(name, tmp_path), "interpreter", (1, 2, 3, 17, 63, 64, 65), decoded=6)


class Forgetful(reference.WholeSequences):
    """One sequence, whose recurrences lose their states once."""

    def __init__(self, length, lost_at):
        super().__init__([length])
        self.recur = reference.WholeSequences([lost_at, length - lost_at]).recur


def effect_of_a_lost_state(model, later):
    """Returns how far the logits move, so many tokens after it. Attention, which would recall it, has no part."""
    graph, (tokens,) = lowered(model.config), random_prompts([64 + later + 16])
    weights = model.state_dict() | dict(model.named_buffers())
    rows = torch.arange(len(tokens))
    inputs = {"tokens": torch.tensor(tokens), "positions": rows, "logit_rows": rows[-16:]}
    for node in graph.nodes():
        if node.op == "attention":
            node.attrs = node.attrs | {"window": 1}
    kept, lost = (reference.run(graph, inputs, weights, cache) for cache in (None, Forgetful(len(tokens), 64)))
    return float((kept[LOGITS] - lost[LOGITS]).abs().max())


@pytest.mark.parametrize("name", quick_if(RECURRENT, ["mamba"]))
def test_a_lost_state_shows_only_with_slow_decays(name):
    config = hybrid_config(name)
    slowly, quickly = (effect_of_a_lost_state(make(config), 32) for make in (hybrid_model, random_model))
    assert slowly > 0.1 and quickly < slowly / 10


@slow
@pytest.mark.parametrize("name", ["qwen3.5-9b", "nemotron-3-nano-30b-a3b"])
def test_a_lost_state_shows_for_hundreds_of_tokens_with_published_heads(name):
    settings = json.loads((CONFIGS / name / "config.json").read_text())
    settings = settings.get("text_config", settings) | {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 101}
    layers = {"layer_types": ["linear_attention"]} if "layer_types" in settings else {"hybrid_override_pattern": "M"}
    config = AutoConfig.for_model(**settings | layers | {"num_hidden_layers": 1})
    assert effect_of_a_lost_state(hybrid_model(config), 200) > 0.1


@slow
@pytest.mark.parametrize("name", HYBRID_FAMILIES)
def test_in_16_bits_nothing_more_is_rounded_and_decays_are_in_float32(name):
    nodes = pipeline.optimise(lowered(hybrid_config(name), "bfloat16")).nodes()
    for node in (node for node in nodes if node.op == "recurrence"):
        assert {each.dtype for each in node.inputs[3:]} == {"float32"} and node.dtype == "bfloat16"
    assert "to_bfloat16" not in {node.op for node in nodes}


@slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "kimi_linear", "nemotron_h"])
def test_one_convolution_reads_a_range_of_the_projection_and_gives_the_recurrence_three(name):
    nodes = pipeline.optimise(lowered(hybrid_config(name))).nodes()
    ((conv,), (recurrence,)) = ([node for node in nodes if node.op == op] for op in ("causal_conv", "recurrence"))
    takes = [conv.inputs[0], *recurrence.inputs[:3]]
    assert [(ops.untake(take)[0].op, take.attrs["columns"].step) for take in takes] == [("linear", 1)] + [
        ("silu", 1)
    ] * 3


@slow
def test_a_partial_multimodal_rotary_is_recognised():
    nodes = pipeline.optimise(lowered(hybrid_config("qwen3_5_text"))).nodes()
    assert [node.op for node in nodes if node.op in ("rotary", "concat")] == ["concat", "rotary", "rotary"]


@slow
def test_a_model_that_knows_no_positions_has_a_long_context(tmp_path):
    AutoConfig.for_model("mamba", vocab_size=101, hidden_size=64, num_hidden_layers=1).save_pretrained(
        tmp_path / "model"
    )
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=TARGET, random_weights=True)
    assert Artifact(artifact).model.max_length == 131_072
