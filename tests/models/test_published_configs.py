"""Configs as publishers wrote them, and the shapes and windows in them that other engines have got wrong."""

import json

import pytest
import torch
from transformers import AutoConfig

import soar
from soar import LLM, SamplingParams
from soar.frontend.adapter import CausalLM
from soar.model_sources import captured_graph
from soar.models.folder import open_model
from soar.models.kinds import auto_class
from soar.runtime.graph import reference
from tests.support.families import BOTH_KINDS, GROUPED, logits, random_model, random_prompts, tiny_config
from tests.support.paths import ROOT
from tests.support.small_graphs import assert_close, assert_generates_like

CONFIGS = {
    file.parent.name: file
    for file in (*ROOT.glob("benchmarks/configs/*/*.json"), *ROOT.glob("tests/data/configs/*/*.json"))
}
UNQUANTISED = sorted(name for name in CONFIGS if "quantization_config" not in CONFIGS[name].read_text())
QUICK = ("gemma-3-1b", "llama-3.1-8b", "phi-3-mini-4k")
BACKENDS = ["cpu", pytest.param("interpreter", marks=pytest.mark.slow)]
SMALLER = {"moe_intermediate_size": 8, "num_global_key_value_heads": 1, "layer_types": BOTH_KINDS["layer_types"]}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1, "num_heads": 1}
SMALLER_HYBRIDS = {  # each has one recurrent layer and one with attention
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"hybrid_override_pattern": "M*"},
    "lfm2": {"full_attn_idxs": [1], "block_ff_dim": 32},
}
ONE_LAYER = GROUPED | {"num_hidden_layers": 1}


def narrowed(settings):
    """Returns a small config with the published spelling, head size, group of heads, rotary and window."""
    if "text_config" in settings:
        tower = settings["vision_config"] | TOWER
        return settings | {"text_config": narrowed(settings["text_config"]), "vision_config": tower}
    group = settings["num_attention_heads"] // settings["num_key_value_heads"]
    width = 64 if "head_dim" in settings else settings["hidden_size"] // settings["num_key_value_heads"]
    sizes = {"hidden_size": width, "num_attention_heads": group, "num_key_value_heads": 1, "intermediate_size": 32}
    if "sliding_window_pattern" in settings:
        sizes["sliding_window_pattern"] = 2
    sizes |= {key: size for key, size in SMALLER.items() if key in settings}
    if "kv_lora_rank" in settings:
        sizes |= {"hidden_size": 64, "q_lora_rank": 64, "kv_lora_rank": 64}
    has_two_kinds = settings["model_type"].startswith("gemma") or settings.get("first_k_dense_replace")
    sizes |= SMALLER_HYBRIDS.get(settings["model_type"], {})
    layers = 2 if has_two_kinds or settings["model_type"] in SMALLER_HYBRIDS else 1
    return settings | sizes | {"num_hidden_layers": layers, "vocab_size": 101, "pad_token_id": 0}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in UNQUANTISED]
)
def test_as_published_and_as_saved_again(name, tmp_path):
    (tmp_path / "config.json").write_text(published := json.dumps(narrowed(json.loads(CONFIGS[name].read_text()))))
    random_model(AutoConfig.from_pretrained(tmp_path)).save_pretrained(tmp_path)
    for text in (tmp_path / "config.json").read_text(), published:
        (tmp_path / "config.json").write_text(text)
        config, tokens, rows = open_model(tmp_path).config, torch.tensor(random_prompts([9])), torch.arange(9)
        oracle = auto_class(config).from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
        config.dtype, config.transformers_version = torch.float32, None  # so that equal configs share a capture
        graph = captured_graph(CausalLM(config, "float32"), "float32")
        # Far apart, since attention sees only distances, and it is at long ones that scalings differ.
        positions = rows * (config.get_text_config().max_position_embeddings - 1) // 8
        wanted = oracle(tokens, position_ids=positions[None], attention_mask=torch.ones_like(tokens)).logits[0]
        inputs = {"tokens": tokens[0], "positions": positions, "logit_rows": rows}
        assert_close(reference.run(graph, inputs, oracle.state_dict())["logits"], wanted.detach())


def compiled(config, folder):
    model = random_model(config)
    model.save_pretrained(folder / "model")
    return model, soar.compile(folder / "model", folder / "artifact", target="cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_seven_heads_a_group_an_odd_vocabulary_and_a_window_that_is_off(backend, tmp_path):
    shapes = {"hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1, "vocab_size": 50_257}
    window = {"sliding_window": 5, "use_sliding_window": False, "max_window_layers": 0}
    model, artifact = compiled(tiny_config("qwen2", **ONE_LAYER | shapes | window), tmp_path)
    assert_generates_like(model, artifact, backend, lengths=(13,))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_window_of_2047_across_chunks_and_cache_hits(backend, tmp_path):
    def config(window):
        return tiny_config("phi3", **ONE_LAYER, sliding_window=window, max_position_embeddings=4096)

    model, artifact = compiled(config(2047), tmp_path)
    llm = LLM(artifact, backend=backend, max_num_seqs=2, max_num_batched_tokens=512, kv_cache_tokens=4096)
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    (prompt,), off_by_one = random_prompts([2120]), [random_model(config(window)) for window in (2046, 2048)]
    for length, cached in (2044, 0), (2120, 1984), (2115, 2112):  # the edge falls in decode, in a chunk, in the cache
        (out,) = llm.generate([prompt[:length]], params, use_tqdm=False)
        reply = out.outputs[0]
        got = torch.tensor([entry[token].logprob for entry, token in zip(reply.logprobs, reply.token_ids, strict=True)])
        wanted, *wrong = (
            logits(each, prompt[:length] + reply.token_ids[:-1])[-8:].log_softmax(1)[range(8), reply.token_ids]
            for each in (model, *off_by_one)
        )
        assert out.num_cached_tokens == cached
        torch.testing.assert_close(got, wanted, atol=2e-5, rtol=0)
        assert not any(got.allclose(each, atol=2e-5, rtol=0) for each in wrong)
