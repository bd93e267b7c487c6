"""Mixtures of experts, from a checkpoint to tokens, against transformers."""

import pytest
import torch

import soar
from soar.frontend.adapter import CausalLM
from soar.model_sources import captured_graph
from soar.passes.analysis.routing import routing
from soar.runtime.artifact.reader import Artifact
from tests.support.families import EXPERT_FAMILIES, LATENT, ROUTED, expert_config, random_model, tiny_config
from tests.support.small_graphs import assert_generates_like

slow = pytest.mark.slow
OTHER_ROUTERS = {
    "phimoe": ROUTED | {"num_local_experts": 5, "num_experts_per_tok": 2, "router_jitter_noise": 0.2},
    "deepseek_v2": ROUTED  # whose rotary is in complex numbers
    | LATENT
    | {"n_routed_experts": 9, "moe_intermediate_size": 48}
    | {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3_moe" else slow) for name in EXPERT_FAMILIES | OTHER_ROUTERS]
)
def test_generates_like_transformers(name, tmp_path):
    model = random_model(tiny_config(name, **OTHER_ROUTERS[name]) if name in OTHER_ROUTERS else expert_config(name))
    model.save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu")
    assert_generates_like(model, artifact, "cpu", lengths=(150, 19, 1))
    assert_generates_like(model, artifact, "interpreter", lengths=(13,))


@slow
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "glm4_moe"])
def test_routing_and_clamps_add_no_roundings_in_16_bits(name):
    graph = captured_graph(CausalLM(expert_config(name), "bfloat16"), "bfloat16")
    assert not [node for node in graph.nodes() if node.op in ("to_bfloat16", "div_rn")]


@slow
def test_ids_are_not_rounded_where_what_they_gather_is_compared():
    graph = captured_graph(CausalLM(tiny_config("phimoe", **OTHER_ROUTERS["phimoe"]), "bfloat16"), "bfloat16")
    assert {node.inputs[1].op for node in graph.nodes() if node.op in ("gather", "scatter")} == {"topk"}


@slow
def test_a_fine_tune_that_returns_its_routers_logits(tmp_path):
    model = random_model(expert_config("mixtral", output_router_logits=True))
    model.save_pretrained(tmp_path / "model")
    assert_generates_like(model, soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu"), "cpu")


@slow
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_a_router_in_float32_keeps_its_bias_wide_and_its_matrix_as_stored(stored, tmp_path):
    random_model(expert_config("glm4_moe")).to(getattr(torch, stored)).save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", dtype="bfloat16")
    nodes = routing(Artifact(artifact).graph().nodes())
    weights = {each.shape: each.dtype for node in nodes for each in node.inputs if each.op == "weight"}
    assert (weights[9,], weights[9, 64]) == ("float32", stored)


@slow
@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        (
            "jetmoe",
            {"kv_channels": 16, "num_key_value_heads": 2, "intermediate_size": 48},
            r"Cannot c.*(router|jetmoe)",
        ),
        ("llama4_text", ROUTED | {"head_dim": 16, "intermediate_size_mlp": 96}, "Chunked attention"),
    ],
    ids=["experts outside the interface", "chunks"],
)
def test_is_refused(family, changes, cause, tmp_path):
    tiny_config(family, **changes).save_pretrained(tmp_path / "model")
    with pytest.raises(soar.SoarError, match=cause):
        soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True)
