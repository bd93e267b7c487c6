"""Weights of 4 bits, and FP8 on older cards: kernels with arbitrary codes and scales, and the gate on checkpoints."""

from unittest.mock import patch

import pytest
import torch

import soar
from soar.codegen import schedules
from soar.codegen.kernels.indexed.specialised import GroupedRingTiles
from soar.formats import format_of
from soar.runtime.artifact.reader import Artifact
from soar.targets import TARGETS
from tests.support import four_bits, fp8
from tests.support.experts import ROUNDING, ForcedLayer
from tests.support.gate import failing
from tests.support.nibbles import CASES, worst_errors
from tests.support.variants import MATMULS, SMALL, every_variant
from tests.support.wide_models import WIDE_EXPERTS, assert_passes, sweep, wide_model

pytestmark = pytest.mark.gpu

BUCKETS = 1, 16, 64, 256, 1024
USUAL = "int4", "int4 with zero points", "mxfp4", "nvfp4"
OLDER = "sm80", "sm86", "sm89"


@pytest.mark.parametrize(
    ("case", "card"),
    [*((case, None) for case in CASES), *((case, card) for case in USUAL for card in OLDER)],
    indirect=["card"],
)
def test_every_schedule(case, card):
    assert not failing(worst_errors(case, 1000, 2816, card, BUCKETS), ROUNDING[CASES[case][1]])


@pytest.mark.parametrize("case", USUAL)
def test_every_variant_at_awkward_shapes(case, hopper):
    with every_variant():
        errors = worst_errors(case, 72, 384, SMALL, (1, *MATMULS))
    assert not failing(errors, ROUNDING[CASES[case][1]])


@pytest.mark.parametrize(
    ("name", "dtype", "card"),
    [
        *(("mxfp4", "bfloat16", card) for card in (None, "sm80", "sm89")),
        *(("int4", "float16", card) for card in (None, "sm86")),
        ("nvfp4", "bfloat16", None),
        ("fp8", "float16", "sm80"),
        ("fp8", "bfloat16", "sm89"),
    ],
    indirect=["card"],
)
def test_experts_with_the_routing_forced(name, dtype, card, oracle_device):
    layer = ForcedLayer(1472, 1088, 7, 4, dtype, name, biased=True, device=oracle_device)
    steps = [(rows, pattern) for rows in BUCKETS for pattern in ("even", "one expert")]
    assert not failing(layer.worst_errors(card, BUCKETS, steps), ROUNDING[dtype])


@pytest.mark.parametrize("short_m", [64, 128])
def test_the_rest_of_an_experts_rows_in_short_tiles(short_m, hopper, oracle_device):
    """Each of four experts has every row, so these steps leave a rest of each size about the edges of both tiles."""
    layer = ForcedLayer(512, 256, 7, 4, "bfloat16", "mxfp4", biased=True, device=oracle_device)
    steps = [(rows, "the same experts") for rows in (1, 128, 129, 256, 257, 320, 321, 384, 385)] + [(1000, "even")]
    with patch.object(schedules, "choose", lambda *_: GroupedRingTiles(256, 64, 4, short_m=short_m)):
        errors = layer.worst_errors(TARGETS["sm90"], (1024,), steps)
    assert not failing(errors, ROUNDING["bfloat16"])


@pytest.mark.gate
@pytest.mark.parametrize(
    ("name", "scheme", "dtype", "formats", "card"),
    [
        ("llama", "int4", "bfloat16", "int4", None),
        ("qwen3", "awq", "float16", "int4", None),
        ("qwen3", "nvfp4", "bfloat16", "nvfp4", None),
        ("gpt_oss", "mxfp4", "bfloat16", "mxfp4", None),
        ("qwen3_moe", "int4-zero-points", "bfloat16", "int4", None),
        ("qwen3_moe", "modelopt-mixed", "bfloat16", "fp8 nvfp4", "sm80"),
        ("qwen3", "gptq", "float16", "int4", "sm89"),
        ("qwen3", "fp8", "bfloat16", "fp8", "sm86"),
    ],
    indirect=["card"],
)
def test_every_bucket_of_a_checkpoint(name, scheme, dtype, formats, card, tmp_path, oracle_device):
    """The oracle is transformers with the dequantised weights."""
    model, folder = wide_model(name, tmp_path / "plain", oracle_device, vocab_size=16_000), tmp_path / "model"
    model = fp8.publish(model, folder, (128, 128)) if scheme == "fp8" else four_bits.publish(model, folder, scheme)
    artifact = soar.compile(folder, tmp_path / "artifact", dtype=dtype, target=card, fp8_activations=False)
    matrices = (node for node in Artifact(artifact).graph().nodes() if node.op == "dequantise")
    assert {format_of(node.attrs).name for node in matrices} == set(formats.split())
    done, narrow = sweep(artifact), getattr(torch, dtype)
    assert_passes(done.routed_ratios(model, narrow) if name in WIDE_EXPERTS else done.ratios(model, narrow))
