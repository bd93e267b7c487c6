"""The matmul that widens narrow weights beside the product, in each of its shapes and under unusual store hooks."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import soar
from soar import LLM
from soar.formats import exact12
from tests.support.exact12 import with_large_exceptions
from tests.support.families import MORE_FAMILIES, random_model, tiny_config
from tests.support.fp8 import with_fp8_weights
from tests.support.gate import Sweep
from tests.support.variants import compile_specialised
from tests.support.wide_models import assert_passes

pytestmark = [pytest.mark.gpu, pytest.mark.gate, pytest.mark.usefixtures("hopper")]

LIMITS = {"max_num_batched_tokens": 300, "max_num_seqs": 96, "kv_cache_tokens": 32_768}
SERVE = """
import sys
from soar import LLM, SamplingParams

llm = LLM(sys.argv[1], backend="cuda", max_num_batched_tokens=300, kv_cache_tokens=1024)
for length in 3, 130, 290:
    llm.generate([[7] * length], SamplingParams(max_tokens=2))
print("served")
"""


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Compiles a model at widths that few tiles divide. With exact12, a tile has many steps of exceptions."""
    monkeypatch.setattr(exact12, "MOST_EXCEPTIONS", 1)

    def build(family, weight_format, dtype):
        widths = {"hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 320}
        model = random_model(tiny_config(family, **MORE_FAMILIES.get(family, {}) | widths))
        model = with_large_exceptions(model, 0.3) if weight_format == "exact12" else model
        model.save_pretrained(tmp_path / "model")
        artifact = compile_specialised(
            tmp_path / "model", tmp_path / "artifact", weight_format=weight_format, dtype=dtype
        )
        return with_fp8_weights(model) if weight_format == "fp8" else model, artifact

    return build


@pytest.mark.parametrize(
    ("family", "weight_format", "dtype"),
    [("qwen2", "exact12", "bfloat16"), ("gemma2", "exact12", "bfloat16"), ("gpt_neox", "fp8", "float16")],
)
def test_every_shape_passes_the_gate_and_repeats(family, weight_format, dtype, compiled):
    model, artifact = compiled(family, weight_format, dtype)
    sweeps = []
    for eager in False, True:
        with closing(LLM(artifact, enforce_eager=eager, **LIMITS)) as llm:
            sweeps.append(Sweep(llm, 512, least_rows=96).every_bucket())
    assert_passes(sweeps[0].ratios(model, getattr(torch, dtype)))
    np.testing.assert_equal(*(each.logits() for each in sweeps))


def test_it_stays_within_its_memory(compiled):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    _, artifact = compiled("qwen2", "exact12", "bfloat16")
    sanitizer = ["compute-sanitizer", "--report-api-errors", "no", "--error-exitcode", "9"]
    command = [*sanitizer, sys.executable, "-c", SERVE, artifact]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(soar.__file__).parents[1], timeout=300)
    assert done.returncode == 0 and "served" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
