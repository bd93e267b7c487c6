"""The accuracy gate with an FP8 KV cache, against transformers with the same rounding of its keys and values."""

import pytest
import torch

import soar
from soar.runtime.artifact.reader import Artifact
from soar.runtime.cache.spec import layers_in
from soar.runtime.graph.dtypes import FP8
from tests.support.fp8 import plant_key_bias, with_fp8_cache
from tests.support.wide_models import assert_passes, sweep, wide_model

pytestmark = [pytest.mark.gpu, pytest.mark.gate, pytest.mark.usefixtures("reads_fp8")]


@pytest.mark.parametrize(("name", "dtype"), [("qwen3", "bfloat16"), ("gemma2", "bfloat16"), ("phi3", "float16")])
def test_every_bucket(name, dtype, tmp_path, oracle_device):
    model = with_fp8_cache(wide_model(name, tmp_path / "model", oracle_device))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype=dtype, kv_cache_dtype="fp8")
    assert_passes(sweep(artifact).ratios(model, getattr(torch, dtype)))


def test_every_bucket_with_large_key_biases(tmp_path, oracle_device):
    """The first layer's would decide its scores. The second's are beyond FP8's range, but no query heeds them much."""
    model = wide_model("qwen2", tmp_path / "model", oracle_device, intermediate_size=1024)
    plant_key_bias(model, 0, 300.0)
    plant_key_bias(model, 1, 3000.0, query=2.0**-11)
    model.save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", kv_cache_dtype="fp8")
    assert layers_in(Artifact(artifact).model.caches, FP8) == [1]
    assert_passes(sweep(artifact).ratios(with_fp8_cache(model, [1])))
