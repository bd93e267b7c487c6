"""The five families through every pass, and with passes switched off, against transformers."""

import json
from functools import cache

import pytest

import soar
from soar import pipeline
from soar.frontend.adapter import CausalLM
from soar.model_sources import captured_graph
from soar.models.folder import open_model
from soar.runtime.artifact.reader import Artifact
from soar.runtime.graph import Graph
from tests.support.families import FAMILIES, logits, random_prompts
from tests.support.small_graphs import assert_close, assert_generates_like, evaluate, optimised

(PROMPT,) = random_prompts([19])
DISABLED = [[name] for name in pipeline.OPTIONAL_PASSES] + [list(pipeline.OPTIONAL_PASSES)]
QUICK = [("llama", "interleave_weights"), ("gpt_neox", "recognise_rotary"), ("qwen3", "all"), ("gpt2", "all")]


@pytest.fixture(scope="module")
def captured(tiny):
    """`captured(family)` is a fresh copy of its graph, as capture leaves it."""

    @cache
    def stored(family):
        return captured_graph(CausalLM(open_model(tiny(family).folder).config, "float32"), "float32").to_json()

    return lambda family: Graph.from_json(stored(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_is_the_model_after_every_pass(family, tiny, captured):
    graph, tensors, wanted = captured(family), tiny(family).model.state_dict(), logits(tiny(family).model, PROMPT)
    pipeline.optimise(
        graph, dump=pipeline.Watcher(lambda _, each: assert_close(evaluate(each, tensors, PROMPT), wanted))
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_is_right_without_any_optional_pass(family, tiny, captured):
    tensors, wanted = tiny(family).model.state_dict(), logits(tiny(family).model, PROMPT)
    for disabled in DISABLED:
        assert_close(evaluate(optimised(captured(family), disabled), tensors, PROMPT), wanted)


def switches():
    for family in FAMILIES:
        for disabled in DISABLED:
            name = disabled[0] if len(disabled) == 1 else "all"
            marks = () if (family, name) in QUICK else pytest.mark.slow
            yield pytest.param(family, disabled, id=f"{family}-{name}", marks=marks)


@pytest.mark.parametrize(("family", "disabled"), list(switches()))
def test_the_kernels_are_right_without_any_optional_pass(family, disabled, tiny, tmp_path):
    artifact = soar.compile(tiny(family).folder, tmp_path / "artifact", target="cpu", disable_pass=disabled)
    assert_generates_like(tiny(family).model, artifact, "interpreter")


@pytest.mark.parametrize("family", FAMILIES)
def test_json_holds_the_whole_graph(family, captured):
    for graph in captured(family), pipeline.optimise(captured(family)):
        copy = Graph.from_json(json.loads(json.dumps(graph.to_json())))
        for ours, theirs in zip(copy.nodes(), graph.nodes(), strict=True):
            assert vars(ours) | {"inputs": None} == vars(theirs) | {"inputs": None}
        assert copy.to_json() == graph.to_json()


def test_a_tied_head_is_stored_once(captured):
    assert [recipe.shape for recipe in pipeline.optimise(captured("qwen2")).recipes.values()].count((101, 64)) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parameter_count_is_transformers(family, tiny):
    """Layout repeats some weights, such as a gain for each head."""
    assert Artifact(tiny(family).artifact).model.parameters == tiny(family).model.num_parameters()
