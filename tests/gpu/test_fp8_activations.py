"""FP8 activations. Their rounding hides a small fault from the gate, so each kernel is checked by itself too."""

import pytest
import torch

import soar
from soar.tools.verify.command import verify
from tests.support.fp8 import AFTER_A_NORM, Fp8Inputs, publish, with_fp8_weights
from tests.support.fp8_models import BLOCK, MODELS, RING_TARGET, every_ring, published_model
from tests.support.wide_hybrids import wide_hybrid
from tests.support.wide_models import assert_passes, sweep, wide_model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("reads_fp8")]


@pytest.mark.parametrize(("block", "dtype"), [(BLOCK, "bfloat16"), ((1, None), "float16")], ids=["by block", "by row"])
@pytest.mark.parametrize("name", MODELS)
def test_every_ring_agrees_with_its_reference(name, block, dtype, hopper, tmp_path, capsys):
    published_model(name, tmp_path, block)
    with every_ring():
        status = verify(tmp_path, target=[RING_TARGET], dtype=dtype, fp8_activations=True)
    print(out := capsys.readouterr().out)
    assert status == 0 and "on the GPU" in out and "matmul_silu_fp8" in out


@pytest.mark.gate
@pytest.mark.parametrize(("name", "card"), [("llama", None), ("qwen3", "sm89")], indirect=["card"])
def test_every_bucket_with_scales_by_row(name, card, tmp_path, oracle_device):
    model = with_fp8_weights(wide_model(name, tmp_path / "model", oracle_device, vocab_size=16_000))
    options = {"dtype": "bfloat16", "weight_format": "fp8", "fp8_activations": True, "target": card}
    done = sweep(soar.compile(tmp_path / "model", tmp_path / "artifact", **options))
    assert_passes(done.ratios(model, torch.bfloat16, Fp8Inputs(model, by_row=AFTER_A_NORM)))


@pytest.mark.gate
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_every_bucket_with_scales_by_block(name, tmp_path, oracle_device):
    model = (wide_model if name == "qwen3_moe" else wide_hybrid)(name, tmp_path / "plain", oracle_device)
    model = publish(model, tmp_path / "model", BLOCK, left_out=r"in_proj_[ab]\.")
    done = sweep(soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16"), num_state_slots=400)
    assert_passes(done.routed_ratios(model, peer=Fp8Inputs(model)))
