"""Convolutions and recurrences at real widths: their kernels alone, and whole models against transformers."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import soar
from soar import LLM, SamplingParams
from soar.planning.tile_tables import with_known_tiles
from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from tests.support.families import greedy, random_prompts
from tests.support.fp8 import publish
from tests.support.gate import GATE, Sweep, failing
from tests.support.hybrids import hybrid_config, hybrid_model
from tests.support.mixers import AWKWARD, WIDE, Driver, assert_bits_do_not_depend_on_the_cuts, every_kind_of_run
from tests.support.variants import SMALL, every_variant
from tests.support.wide_hybrids import WIDE_HYBRIDS, scanning_in_slices, wide_hybrid
from tests.support.wide_models import LIMITS, assert_passes, sweep

pytestmark = pytest.mark.gpu

BUCKETS = 5, 20, 150
LONG = 8000  # tokens
SLOTS = {"num_state_slots": 400}


@pytest.fixture
def target():
    return TARGETS[choose_backend("cuda")[1]]


def ratios(done, model):
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    with scanning_in_slices():
        return done.routed_ratios(model) if has_experts else done.ratios(model)


def after_a_long_text(artifact, fault=None):
    """Computes a long prompt in uneven chunks. Then come a short prefill, and decoding across a page's end."""
    with closing(LLM(artifact, **LIMITS | SLOTS)) as llm:
        done = Sweep(llm, LONG + 200)
        sequence = done.new(LONG + 200)
        for count in 4099, LONG - 4099:
            done.step("mixed", {sequence: count})
        if fault:
            fault(done.runner)
        done.step("mixed", {sequence: 50}, "prefill after a long text")
        for _ in range(100):
            done.step("split", {sequence: 1}, "decode after a long text")
    return done


def lose_the_recurrent_state(runner):
    state = runner.buffers["state:1"]
    runner.device.upload(state.address, np.zeros(state.nbytes, np.uint8))


@pytest.mark.gate
@pytest.mark.parametrize("name", WIDE_HYBRIDS)
def test_every_bucket_and_a_long_text_at_real_widths(name, tmp_path, oracle_device):
    """The model with experts and gated delta is in FP8, as it is published."""
    model = wide_hybrid(name, tmp_path / "model", oracle_device)
    if name == "qwen3_5_moe":
        model = publish(model, tmp_path / "fp8", (128, 128), left_out=r"in_proj_[ab]\.")
    artifact = soar.compile(
        tmp_path / ("fp8" if name == "qwen3_5_moe" else "model"),
        tmp_path / "out",
        dtype="bfloat16",
        fp8_activations=False,
    )
    assert_passes(ratios(sweep(artifact, **SLOTS), model))
    model.set_attn_implementation("sdpa")  # eager attention would hold every score
    assert_passes(ratios(after_a_long_text(artifact), model))
    if name != "lfm2":  # whose state lasts for two tokens
        lost = ratios(after_a_long_text(artifact, lose_the_recurrent_state), model)
        print("with a lost state:", lost)
        assert failing(lost, GATE) == lost


def test_bits_do_not_depend_on_buffer_reuse_or_on_what_runs_together(tmp_path, oracle_device, target):
    """State is read before the wait, and a shared expert and the gates run beside other launches."""
    model = wide_hybrid("qwen3_5_moe", tmp_path / "plain", oracle_device)
    publish(model, tmp_path / "model", (128, 128), left_out=r"in_proj_[ab]\.")
    few = replace(with_known_tiles(target), decode_buckets=(1, 8, 32), mixed_buckets=(256,))
    stored = soar.compile(tmp_path / "model", tmp_path / "stored", dtype="bfloat16", target=few)

    def logits(artifact, **options):
        return np.concatenate(list(sweep(artifact, None, 128, max_num_batched_tokens=256, **options).logits().values()))

    expected, disabled = logits(stored), ["reuse_buffers", "overlap_launches", "skip_unread_rows"]
    serial = soar.compile(stored, tmp_path / "serial", target=few, disable_pass=disabled)
    assert np.isfinite(expected).all() and np.array_equal(logits(serial, enforce_eager=True), expected)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_float32_gives_transformers_tokens_however_the_engine_steps(name, tmp_path, target):
    model = hybrid_model(hybrid_config(name))
    model.save_pretrained(tmp_path / "model")
    few = replace(target, decode_buckets=(1, 8, 32), mixed_buckets=(256,))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=few)
    (text,) = random_prompts([400])
    prompts = [text[:length] for length in (1, 60, 300, 330)] + [text[:9] * 9]
    expected = [greedy(model, prompt, 70) for prompt in prompts]
    for options in (
        {},
        {"kv_cache_tokens": 512, "num_state_slots": 3, "max_num_batched_tokens": 48},
        {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}},
        {"speculative_config": {"model": artifact}},
        {"resident": True},
    ):
        limits = {"kv_cache_tokens": 8192, "max_num_batched_tokens": 256, "max_num_seqs": 8}
        with closing(LLM(artifact, backend="cuda", **limits | options)) as llm:
            for _ in range(2):
                outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=70, ignore_eos=True))
                assert [output.outputs[0].token_ids for output in outputs] == expected, options
            assert "num_state_slots" in options or any(output.num_cached_tokens for output in outputs)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in WIDE), ("gated delta", "float16"), ("mamba 2", "float32")]
)
def test_every_kind_of_run(name, dtype, target):
    driver = Driver(WIDE[name], dtype, target, BUCKETS)
    with closing(driver.kernels):
        every_kind_of_run(driver).assert_right()


@pytest.mark.parametrize("name", AWKWARD)
def test_every_variant_at_awkward_shapes(name, hopper):
    with every_variant():
        driver = Driver(AWKWARD[name], "bfloat16", SMALL, BUCKETS)
    with closing(driver.kernels):
        every_kind_of_run(driver).assert_right()


@pytest.mark.parametrize("name", ["gated delta", "mamba 2", "delta by key", "mamba 1"])
def test_deterministic_bits_do_not_depend_on_the_cuts(name, target):
    driver = Driver(WIDE[name], "float32", replace(target, deterministic=True), BUCKETS)
    with closing(driver.kernels):
        assert_bits_do_not_depend_on_the_cuts(driver)
