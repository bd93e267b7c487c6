"""The accuracy gate: in every bucket, SOAR's error is at most 1.25 times that of transformers in the same dtype."""

import json
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import eager_attention_forward

import soar
from soar import LLM, SamplingParams
from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from tests.families import greedy, random_model
from tests.fp8 import publish, with_fp8_weights
from tests.gate import GATE, Sweep, failing

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
PYTHIA = os.environ.get("SOAR_TEST_PYTHIA", "EleutherAI/pythia-14m")  # a folder, on a machine that is offline
LIMITS = {"backend": "cuda", "max_num_seqs": 320, "kv_cache_tokens": 140_000}
SHORT_VOCABULARY = {"vocab_size": 16_000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}


def published(name, **changes):
    config = json.loads((ROOT / "benchmarks/configs" / name / "config.json").read_text())
    return config | SHORT_VOCABULARY | changes


def sized(family, hidden, intermediate, heads, kv_heads, **changes):
    widths = {"hidden_size": hidden, "intermediate_size": intermediate}
    widths |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family} | widths | SHORT_VOCABULARY | changes


WIDE = {  # two layers at the widths of published models; vocabularies are cut, unless tiles ship for them
    "llama": published("llama-3.1-8b", vocab_size=128_256, tie_word_embeddings=True),
    "llama-1b": published("llama-3.2-1b", vocab_size=128_256),
    "qwen2": published("qwen2.5-7b"),
    "qwen3": published("qwen3-0.6b", vocab_size=151_936),
    "gpt2": {"model_type": "gpt2"},
    "gpt_neox": {"model_type": "gpt_neox", "hidden_size": 2560, "num_attention_heads": 32, "intermediate_size": 10240},
    "mistral": published("mistral-7b-v0.3", sliding_window=1024),  # windows are cut too, so that the sweep passes them
    "gemma": sized("gemma", 2048, 16384, 8, 1),
    "gemma2": published("gemma-2-2b", sliding_window=1024),
    "gemma3": published("gemma-3-1b", sliding_window_pattern=2),
    "phi": sized("phi", 2048, 8192, 32, 32),
    "phi3": published("phi-3-mini-4k", sliding_window=1023),
    "olmo": sized("olmo", 2048, 8192, 16, 16),  # its norms have no gain, so its matmuls read float32
    "olmo2": sized("olmo2", 2048, 8192, 16, 16),
    "granite": sized("granite", 2048, 8192, 32, 8, residual_multiplier=0.22, attention_multiplier=0.1),
    "smollm3": sized("smollm3", 2048, 11008, 16, 4, no_rope_layer_interval=2),
    "cohere": sized("cohere", 4096, 14336, 32, 8),
    "starcoder2": sized("starcoder2", 3072, 12288, 24, 2, sliding_window=1024),
    "stablelm": sized("stablelm", 2560, 6912, 32, 32),
    "glm4": sized("glm4", 4096, 13696, 32, 2),
}


def wide_model(name, folder, device, **changes):
    model = random_model(AutoConfig.for_model(**WIDE[name] | {"num_hidden_layers": 2} | changes), device=device)
    model.save_pretrained(folder)
    return model


def sweep(artifact, text=None, least_rows=32, seed=0, **options):
    llm = LLM(artifact, **LIMITS | options)
    with closing(llm):
        return Sweep(llm, min(llm.engine.max_length, 2048), least_rows, text, seed=seed).every_bucket()


def assert_passes(ratios):
    print(
        f"error over transformers': {min(ratios.values()):.2f} to {max(ratios.values()):.2f} in {len(ratios)} buckets"
    )
    assert not failing(ratios, GATE)


@pytest.mark.gate
@pytest.mark.parametrize("name", WIDE)
def test_every_bucket_at_real_widths(name, tmp_path, oracle_device):
    model = wide_model(name, tmp_path / "model", oracle_device)
    assert_passes(sweep(soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16")).ratios(model))


@pytest.mark.gate
def test_every_bucket_of_a_block_scaled_checkpoint(tmp_path, oracle_device, reads_fp8):
    model = publish(
        wide_model("qwen3", tmp_path / "plain", oracle_device, vocab_size=16_000), tmp_path / "model", (128, 128)
    )
    assert_passes(sweep(soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16")).ratios(model))


@pytest.mark.gate
@pytest.mark.parametrize(("name", "dtype"), [("llama", "bfloat16"), ("qwen3", "bfloat16"), ("gpt2", "float16")])
def test_every_bucket_with_fp8_weights(name, dtype, tmp_path, oracle_device, reads_fp8):
    """Against transformers with the same rounded weights."""
    model = with_fp8_weights(wide_model(name, tmp_path / "model", oracle_device))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype=dtype, weight_format="fp8")
    assert_passes(sweep(artifact).ratios(model, getattr(torch, dtype)))


@pytest.mark.gate
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_bucket_with_real_weights(dtype, tmp_path, oracle_device):
    """The rows of one sequence share most of a real model's error, so each bucket gets many rows and several sweeps."""
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(PYTHIA)((ROOT / "LICENSE").read_text() + Path(__file__).read_text()).input_ids
    artifact = soar.compile(PYTHIA, tmp_path / "artifact", dtype=dtype)
    done, *others = (sweep(artifact, text, 256, seed, kv_cache_tokens=400_000) for seed in range(4))
    for label, rows in (item for other in others for item in other.rows.items()):
        done.rows[label] += rows
    assert_passes(done.ratios(model.to(oracle_device), getattr(torch, dtype)))


def test_the_gate_sees_a_dropped_rotary_gain_bias_or_page(tmp_path, oracle_device):
    model = wide_model("qwen2", tmp_path / "model", oracle_device)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16")
    faults = {  # a buffer, and the 16 bits to fill it with
        "none": None,
        "rotary": ("table:0", 0),
        "gain": ("weight:model.layers.1.post_attention_layernorm.weight", 0x3F80),
        "bias": ("weight:model.layers.1.self_attn.q_proj.bias", 0),
        "page": None,
    }
    for name, fault in faults.items():
        done = Sweep(LLM(artifact, **LIMITS), 600)
        if fault:
            address, nbytes = done.runner.buffers[fault[0]]
            done.runner.device.upload(address, np.full(nbytes // 2, fault[1], np.uint16))
        sequence = done.new(600)
        done.step("mixed", {sequence: 400})
        if name == "page":
            sequence.pages[2], sequence.sent_pages = sequence.pages[3], 2
        done.step("mixed", {sequence: 64}, "prefill")
        for _ in range(32):
            done.step("decode", {sequence: 1}, "decode")
        done.runner.close()
        ratios = done.ratios(model)
        print(name, ratios)
        assert len(failing(ratios, GATE)) == (0 if name == "none" else 2), name


@pytest.mark.gate
def test_float32_gives_transformers_tokens_under_pressure(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(PYTHIA)((ROOT / "LICENSE").read_text()).input_ids
    prompts = [text[:length] for length in (1, 7, 64, 120, 128, 190, 60)]
    artifact = soar.compile(PYTHIA, tmp_path / "artifact", dtype="float32")
    expected = [greedy(model, prompt, 80) for prompt in prompts]
    for options in {"kv_cache_tokens": 8192}, {"kv_cache_tokens": 448, "max_num_batched_tokens": 48}:
        llm = LLM(artifact, backend="cuda", **options)
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=80, ignore_eos=True))
        assert [output.outputs[0].token_ids for output in outputs] == expected
        assert any(output.num_cached_tokens for output in outputs)
    assert llm.engine.scheduler.preemptions


@pytest.mark.parametrize("name", ["llama-1b", "qwen3"])
def test_bits_do_not_depend_on_buffer_reuse_overlap_or_graphs(name, tmp_path, oracle_device):
    wide_model(name, tmp_path / "model", oracle_device, vocab_size=16_000)

    def logits(disabled=(), **options):
        artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", disable_pass=disabled)
        return np.concatenate(list(sweep(artifact, **options).logits().values()))

    expected = logits()
    assert np.isfinite(expected).all()
    assert np.array_equal(logits(["reuse_buffers"]), expected)
    assert np.array_equal(logits(["overlap_launches"]), expected)
    assert np.array_equal(logits(enforce_eager=True), expected)


@pytest.mark.gate
@pytest.mark.parametrize("older", ["sm80", "sm86", "sm89"])
def test_kernels_chosen_for_older_cards(older, tmp_path, oracle_device):
    """Their source and tiles, without PDL or TMA and within their shared memory, built for the card at hand."""
    here = TARGETS[choose_backend("cuda")[1]]
    limit = min(here.shared_bytes, TARGETS[older].shared_bytes)
    target = replace(TARGETS[older], name=here.name, capability=here.capability, shared_bytes=limit)
    model = wide_model("qwen3", tmp_path / "model", oracle_device, vocab_size=16_000)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", target=target)
    assert_passes(sweep(artifact).ratios(model))


def attention_in_blocks(module, query, key, value, mask, scaling, **_):
    """Transformers' eager attention, a block of queries at a time. All at once it would need 137 GB."""
    parts = []
    for first in range(0, query.shape[2], 512):
        block = query[:, :, first : first + 512]
        seen = first + block.shape[2]
        mask = torch.full((block.shape[2], seen), -torch.inf, dtype=query.dtype, device=query.device).triu(first + 1)
        parts.append(eager_attention_forward(module, block, key[:, :, :seen], value[:, :, :seen], mask, scaling)[0])
    return torch.cat(parts, 1), None


def long_sweep(artifact):
    with closing(LLM(artifact, **LIMITS)) as llm:
        done = Sweep(llm, 32_100)
        sequence = done.new(32_100)
        for _ in range(4):
            done.step("mixed", {sequence: 8000}, "prefill")
        for stage in ["split"] * 32 + ["decode"] * 32:
            done.step(stage, {sequence: 1}, stage)
    return done


@pytest.mark.gate(compiles=2)
def test_a_32k_context(tmp_path, oracle_device):
    model = wide_model("llama", tmp_path / "model", oracle_device, intermediate_size=1024, vocab_size=16_000)
    AttentionInterface.register("in_blocks", attention_in_blocks)
    model.set_attn_implementation("in_blocks")
    artifacts = [
        soar.compile(tmp_path / "model", tmp_path / name, dtype="bfloat16", disable_pass=disabled)
        for name, disabled in (("overlapped", []), ("serial", ["overlap_launches"]))
    ]
    overlapped, serial = map(long_sweep, artifacts)
    assert_passes(overlapped.ratios(model))
    np.testing.assert_equal(overlapped.logits(), serial.logits())
