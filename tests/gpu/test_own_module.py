"""The arithmetic that only an own module needs, on a real GPU and against eager torch on the CPU."""

import pytest
import torch

import soar
from soar import LLM, SamplingParams
from tests.support.edge_values import PROBES, AfterAMatmul, Probe, assert_has_the_logits_of
from tests.support.families import random_prompts

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("function", PROBES)
def test_edge_values_give_the_numbers_of_torch(function, tmp_path):
    module = Probe(function, PROBES[function])
    artifact = soar.compile(module, tmp_path / "artifact", max_num_batched_tokens=16)
    assert_has_the_logits_of(module, artifact, "cuda")


def test_the_same_functions_run_after_a_matmul_of_narrow_weights(tmp_path):
    """On sm90 that kernel is in Gluon, which has no interpreter."""
    module, (prompt,) = AfterAMatmul().bfloat16().requires_grad_(False), random_prompts([100])
    artifact = soar.compile(module, tmp_path / "artifact", weight_format="fp8")
    llm = LLM(artifact, backend="cuda", max_num_batched_tokens=128, kv_cache_tokens=256)
    llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
    wanted = module(torch.tensor(prompt), torch.arange(len(prompt)))[-1:].float()
    torch.testing.assert_close(torch.tensor(llm.engine.backend.logits(1)), wanted, rtol=0, atol=0.1)
