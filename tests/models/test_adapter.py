"""What transformers' models do outside the traced graph: masks, buffers, and attention of their own."""

import pytest
import torch
from transformers import masking_utils

from soar import SoarError
from soar.frontend.adapter import CausalLM
from soar.frontend.capture import capture
from soar.frontend.lower import lower
from tests.support.families import logits, random_model, random_prompts, tiny_config
from tests.support.small_graphs import assert_close, evaluate

ONE_LAYER = {"num_hidden_layers": 1}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}


def rope(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 100.0} | parameters


def graph_of(model):
    return lower(capture(model), model.computed_buffers(), prefix="lm.")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        pytest.param("llama", ONE_LAYER | {"rope_parameters": rope("yarn", **YARN)}, marks=pytest.mark.slow),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
    ids=["a window in one layer", "scaled rotary", "a scale for each layer"],
)
def test_settings_reach_the_graph(family, changes):
    model, (prompt,) = random_model(tiny_config(family, **changes)), random_prompts([19])
    graph = graph_of(CausalLM(tiny_config(family, **changes), "float32"))
    assert_close(evaluate(graph, model.state_dict(), prompt), logits(model, prompt))


@pytest.mark.parametrize("parameters", [rope("default"), rope("linear", factor=2.0), rope("llama3", **LLAMA3)])
def test_buffers_are_those_of_a_real_model(parameters):
    """They come from transformers' private `_init_weights`."""
    real = random_model(tiny_config("llama", rope_parameters=parameters))
    model = CausalLM(tiny_config("llama", rope_parameters=parameters), "bfloat16")
    torch.testing.assert_close(model.computed_buffers(), dict(real.named_buffers()), rtol=0, atol=0)
    assert all(buffer.is_meta for buffer in model.buffers())


def test_a_buffer_that_transformers_cannot_fill_is_left_out():
    model = CausalLM(tiny_config("gpt2"), "float32")
    model.lm.transformer.register_buffer("unknown", torch.ones(3, device="meta"), persistent=False)
    assert "transformer.unknown" not in model.computed_buffers()


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama4_text", {"attention_chunk_size": 8}, "Chunked attention"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma2", ONE_LAYER | {"use_bidirectional_attention": True}, "self_attn: it also takes later tokens"),
        ("bloom", ONE_LAYER, "no layer that uses transformers' attention interface"),
    ],
)
def test_refuses(family, changes, reason):
    with pytest.raises(SoarError, match=reason):
        graph_of(CausalLM(tiny_config(family, **changes), "float32"))


def test_the_text_part_of_a_config_is_checked_too():
    config = tiny_config("gemma3", text_config={"attention_chunk_size": 8})
    with pytest.raises(SoarError, match="Chunked attention"):
        CausalLM(config, "float32")


class OwnAttention(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return (hidden_states @ hidden_states.mT).tril().softmax(-1) @ hidden_states, None


def test_one_layer_that_bypasses_the_interface_is_refused():
    model = CausalLM(tiny_config("llama"), "float32")
    model.lm.model.layers[1].self_attn = OwnAttention()
    with pytest.raises(SoarError, match=r"model\.layers\.1\.self_attn: .* outside transformers' attention interface"):
        graph_of(model)


def every_other_token(**given):
    return masking_utils.create_causal_mask(**given, and_mask_function=lambda batch, head, query, key: key % 2 == 0)


def all_tokens(config, inputs_embeds, **_):
    return masking_utils.create_bidirectional_mask(config, inputs_embeds, None)


@pytest.mark.parametrize(
    ("create_mask", "reason"),
    [
        (every_other_token, "a mask of its own"),
        (lambda inputs_embeds, **_: inputs_embeds.new_zeros(1, 1, 1, 1), "a mask of its own"),
        (all_tokens, "later tokens"),
    ],
)
def test_a_mask_that_is_more_than_a_window_is_refused(create_mask, reason, monkeypatch):
    """This rests on the keywords that transformers passes to a mask function, which it does not document."""
    model = CausalLM(tiny_config("llama", **ONE_LAYER), "float32")
    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", create_mask)
    with pytest.raises(SoarError, match=f"self_attn: it also takes {reason}"):
        graph_of(model)
