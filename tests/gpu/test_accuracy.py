"""The accuracy gate: in every bucket, SOAR's error is at most 1.25 times that of transformers in the same dtype."""

import os
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import eager_attention_forward

import soar
from soar import LLM, SamplingParams
from tests.support.families import greedy
from tests.support.fp8 import publish, with_fp8_weights
from tests.support.gate import GATE, Sweep, failing
from tests.support.paths import DATA, ROOT
from tests.support.wide_models import LIMITS, WIDE, assert_passes, sweep, wide_model

pytestmark = pytest.mark.gpu

PYTHIA = os.environ.get("SOAR_TEST_PYTHIA", "EleutherAI/pythia-14m")  # a folder, on a machine that is offline
TEXT = DATA / "sample.txt"  # prose, code and numbers; the errors that are measured depend on it


@pytest.mark.gate
@pytest.mark.parametrize("name", WIDE)
def test_every_bucket_at_real_widths(name, tmp_path, oracle_device):
    model = wide_model(name, tmp_path / "model", oracle_device)
    disabled = ["narrow_operands"] if name == "olmo" else []
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", disable_pass=disabled)
    assert_passes(sweep(artifact).ratios(model))


@pytest.mark.gate
def test_every_bucket_of_a_block_scaled_checkpoint(tmp_path, oracle_device):
    model = publish(
        wide_model("qwen3", tmp_path / "plain", oracle_device, vocab_size=16_000), tmp_path / "model", (128, 128)
    )
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", fp8_activations=False)
    assert_passes(sweep(artifact).ratios(model))


@pytest.mark.gate
@pytest.mark.parametrize(("name", "dtype"), [("llama", "bfloat16"), ("qwen3", "bfloat16"), ("gpt2", "float16")])
def test_every_bucket_with_fp8_weights(name, dtype, tmp_path, oracle_device):
    """The oracle is transformers with the same rounded weights."""
    model = with_fp8_weights(wide_model(name, tmp_path / "model", oracle_device))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype=dtype, weight_format="fp8")
    assert_passes(sweep(artifact).ratios(model, getattr(torch, dtype)))


@pytest.mark.gate
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_bucket_with_real_weights(dtype, tmp_path, oracle_device):
    """The rows of one sequence share most of a real model's error, so each bucket gets many rows and several sweeps."""
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(PYTHIA)(TEXT.read_text("utf-8")).input_ids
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
            (held,) = sequence.allocation.held.values()
            sequence.allocation.unsent.append(("block_tables", 2, held.pages[3].blocks))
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
    assert np.array_equal(logits(["reuse_buffers", "skip_unread_rows"]), expected)
    assert np.array_equal(logits(["overlap_launches"]), expected)
    assert np.array_equal(logits(enforce_eager=True), expected)


@pytest.mark.gate
@pytest.mark.parametrize("card", ["sm80", "sm86", "sm89"], indirect=True)
def test_kernels_chosen_for_older_cards(card, tmp_path, oracle_device):
    model = wide_model("qwen3", tmp_path / "model", oracle_device, vocab_size=16_000)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", target=card)
    assert_passes(sweep(artifact).ratios(model))


def attention_in_blocks(module, query, key, value, mask, scaling, **_):
    """Runs transformers' eager attention, a block of queries at a time. All at once it would need 137 GB."""
    parts = []
    for first in reversed(range(0, query.shape[2], 512)):  # the largest first, so that torch can reuse its memory
        block = query[:, :, first : first + 512]
        seen = first + block.shape[2]
        mask = torch.full((block.shape[2], seen), -torch.inf, dtype=query.dtype, device=query.device).triu(first + 1)
        parts.append(eager_attention_forward(module, block, key[:, :, :seen], value[:, :, :seen], mask, scaling)[0])
    return torch.cat(parts[::-1], 1), None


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
