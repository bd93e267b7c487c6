"""The accuracy gate for sinks, latents and heads of 256 and 512, at published widths."""

import pytest

import soar
from tests.support.attention_models import WIDE, wide_config
from tests.support.families import random_model
from tests.support.fp8 import with_fp8_cache
from tests.support.wide_models import assert_passes, sweep

pytestmark = pytest.mark.gpu


def compiled(name, folder, device, **options):
    model = random_model(wide_config(name), device=device)
    for path, parameter in model.named_parameters():
        if path.endswith("sinks"):
            parameter += 8  # which gives them a good share of a long context's softmax
            parameter.copy_(parameter.bfloat16())
        if path.endswith("k_norm.weight"):
            parameter /= 8  # Gemma 4 does not scale its scores, and with gains of 1 a near tie would decide each row
    model.save_pretrained(folder / "model")
    return model, soar.compile(folder / "model", folder / "artifact", dtype="bfloat16", **options)


@pytest.mark.gate
@pytest.mark.parametrize("name", WIDE)
def test_every_bucket(name, tmp_path, oracle_device):
    model, artifact = compiled(name, tmp_path, oracle_device)
    assert_passes(sweep(artifact).ratios(model))


@pytest.mark.gate
def test_every_bucket_with_the_latent_unabsorbed(tmp_path, oracle_device):
    model, artifact = compiled("latent", tmp_path, oracle_device, disable_pass=["absorb_latents"])
    assert_passes(sweep(artifact).ratios(model))


@pytest.mark.gate
@pytest.mark.parametrize("name", ["sinks", "latent"])
def test_every_bucket_with_an_fp8_cache(name, tmp_path, oracle_device, reads_fp8):
    model, artifact = compiled(name, tmp_path, oracle_device, kv_cache_dtype="fp8")
    assert_passes(sweep(artifact).ratios(with_fp8_cache(model)))
