"""Experts at real widths: their kernels with the routing forced, and whole models against transformers."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

import soar
from soar import LLM
from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from tests.support.experts import ROUNDING, ForcedLayer, check_routing, grouped_routing, plain_routing, softmax_routing
from tests.support.fp8 import publish
from tests.support.gate import GATE, Sweep, failing
from tests.support.variants import GROUPED, PICKED_ROWS, SMALL, every_variant
from tests.support.wide_models import LIMITS, WIDE_EXPERTS, assert_passes, sweep, wide_model

pytestmark = pytest.mark.gpu

PATTERNS = "even", "the same experts", "one expert"


@pytest.fixture
def target():
    return TARGETS[choose_backend("cuda")[1]]


@pytest.mark.parametrize(
    ("width", "inner", "experts", "picks", "dtype", "weight_format", "biased"),
    [
        (2048, 768, 128, 8, "bfloat16", None, False),
        (2816, 704, 37, 6, "float16", None, False),
        (2880, 2880, 7, 4, "bfloat16", None, True),
        (2048, 1536, 13, 4, "bfloat16", "fp8", False),
        (2048, 1408, 11, 2, "bfloat16", "exact12", False),
    ],
)
def test_every_bucket_with_the_routing_forced(
    width, inner, experts, picks, dtype, weight_format, biased, target, oracle_device
):
    layer = ForcedLayer(width, inner, experts, picks, dtype, weight_format, biased, oracle_device)
    buckets = sorted({*target.decode_buckets, *target.mixed_buckets})
    steps = [(rows, pattern) for rows in buckets for pattern in PATTERNS] + [
        (rows + 1, "even") for rows in buckets[:-1]
    ]
    assert not failing(layer.worst_errors(target, buckets, steps), ROUNDING[dtype])


@pytest.mark.parametrize(("dtype", "biased"), [("float32", False), ("bfloat16", True)])
def test_every_variant_at_awkward_shapes(dtype, biased, hopper):
    steps = [(rows, pattern) for rows in (1, *GROUPED) for pattern in PATTERNS]
    with every_variant():
        errors = ForcedLayer(200, 72, 5, 3, dtype, None, biased).worst_errors(SMALL, (1, *GROUPED), steps)
    assert not failing(errors, ROUNDING[dtype])


@pytest.mark.parametrize(("weight_format", "biased"), [(None, True), ("fp8", False), ("int4", False)])
def test_a_few_rows_each_read_their_own_experts(weight_format, biased, hopper):
    layer = ForcedLayer(256, 128, 11, 3, "bfloat16", weight_format, biased)
    steps = [(rows, pattern) for rows in (PICKED_ROWS, 2) for pattern in PATTERNS]
    with every_variant():
        assert not failing(layer.worst_errors(SMALL, (PICKED_ROWS,), steps), ROUNDING["bfloat16"])


@pytest.mark.parametrize(
    ("route", "experts", "picks"),
    [
        (softmax_routing, 128, 8),
        (softmax_routing, 60, 4),
        (softmax_routing, 7, 1),
        (softmax_routing, 1025, 10),
        (plain_routing, 12, 9),
        (partial(grouped_routing, groups=8), 256, 8),
        (grouped_routing, 15, 3),
    ],
)
def test_routing_picks_as_torch_does(route, experts, picks, target):
    check_routing(route, experts, picks, target, (1, 1024), (1, 1000))


@pytest.mark.gate
@pytest.mark.parametrize("name", WIDE_EXPERTS)
def test_every_bucket_at_real_widths(name, tmp_path, oracle_device):
    model = wide_model(name, tmp_path / "model", oracle_device)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16")
    assert_passes(sweep(artifact).routed_ratios(model))


@pytest.mark.gate
def test_every_bucket_of_a_block_scaled_checkpoint(tmp_path, oracle_device):
    model = publish(wide_model("qwen3_moe", tmp_path / "plain", oracle_device), tmp_path / "model", (128, 128))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", fp8_activations=False)
    assert_passes(sweep(artifact).routed_ratios(model))


def test_the_gate_sees_a_wrong_expert_and_a_dropped_sink(tmp_path, oracle_device):
    model = wide_model("gpt_oss", tmp_path / "model", oracle_device)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16")

    def copy_one_expert_over_another(device, buffers):
        stack = buffers["weight:model.layers.1.mlp.experts.down_proj"]
        size = stack.nbytes // model.config.num_local_experts
        device.upload(stack.address + size, device.download(stack._replace(nbytes=size)))

    def drop_the_sinks(device, buffers):
        sinks = buffers["weight:model.layers.1.self_attn.sinks"]
        device.upload(sinks.address, np.full(sinks.nbytes // 2, 0xC2C8, np.uint16))  # -100 in bfloat16

    for fault in None, copy_one_expert_over_another, drop_the_sinks:
        with closing(LLM(artifact, **LIMITS)) as llm:
            done = Sweep(llm, 600)
            if fault:
                fault(done.runner.device, done.runner.buffers)
            sequences = [done.new(40) for _ in range(32)]
            done.step("mixed", dict.fromkeys(sequences, 4), "prefill")
            for _ in range(4):
                done.step("decode", dict.fromkeys(sequences, 1), "decode")
        ratios = done.routed_ratios(model)
        print(fault, ratios)
        assert bool(failing(ratios, GATE)) == bool(fault)


def test_bits_do_not_depend_on_buffer_reuse_overlap_or_graphs(tmp_path, oracle_device):
    """The last matmul of one row reads its ids before it waits."""
    wide_model("qwen3_moe", tmp_path / "model", oracle_device)

    def logits(disabled=(), **options):
        artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", disable_pass=disabled)
        return np.concatenate(list(sweep(artifact, **options).logits().values()))

    expected = logits()
    assert np.isfinite(expected).all()
    disabled = ["reuse_buffers", "overlap_launches", "skip_unread_rows"]
    assert np.array_equal(logits(disabled, enforce_eager=True), expected)
