"""Random weights route evenly, and `soar bench` counts the experts that the device picked."""

import numpy as np
import pytest
import torch

import soar
from soar import LLM, SamplingParams
from soar.passes.analysis.routing import routed_matmuls
from soar.runtime.artifact.plan import Argument, Launch
from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends.engine_reference import random_fill
from soar.runtime.graph import reference
from soar.tools.bench import report
from soar.tools.bench.experts import touched_in_decode
from soar.tools.bench.meter import GpuMeter
from soar.tools.bench.workloads import Measurement
from tests.support.families import expert_config, random_model, random_prompts

slow = pytest.mark.slow


@slow
def test_the_count_is_of_the_experts_that_transformers_picks(tmp_path):
    model, picked = random_model(expert_config("qwen3_moe", num_experts=12)), []
    model.save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu")
    llm, prompts = LLM(artifact, backend="interpreter", kv_cache_tokens=256), random_prompts([3, 3, 3])
    touched = touched_in_decode(llm.engine, prompts, SamplingParams(max_tokens=3, temperature=0, ignore_eos=True))

    texts = torch.tensor(prompts)
    texts = torch.hstack([texts, model(texts).logits[:, -1:].argmax(2)])  # the step after the first token is queued
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, given: picked.append(given[1].view(3, 4, -1)[:, -1]))
    model(texts)
    counts = [len(ids.unique()) for ids in picked]
    assert [count for _, count in touched.counts] == counts and not llm.engine.has_work
    row = report.row(Measurement("decode 3", "ms a step", [1.0], notes=touched.notes()))
    assert row.endswith(f"  {np.mean(counts):.1f} of 12 experts")

    meter = object.__new__(GpuMeter)  # its constructor measures a GPU
    meter.launcher, meter.model = llm.engine.backend.launcher, llm.artifact.model
    unread = sum(12 - count for count in counts) * 3 * 48 * 64 * 4
    assert meter.step_bytes(0, 0, touched._replace(counts=[])) - meter.step_bytes(0, 0, touched) == unread
    lookup = Launch("rows_lookup_0", 1, (Argument("weight:model.embed_tokens.weight"), Argument("arena")))
    assert meter.weight_bytes(lookup, {}) == 0, "its ids need not be the tokens themselves"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("glm4_moe", {"n_routed_experts": 32, "n_group": 1, "topk_group": 1}, marks=slow),
        pytest.param("qwen3_moe", {"num_experts": 32, "num_hidden_layers": 48}, marks=slow),
        pytest.param("gpt_oss", {"num_local_experts": 32, "num_hidden_layers": 12, "layer_types": None}, marks=slow),
        pytest.param("gemma4_text", {"num_experts": 32, "num_hidden_layers": 12, "layer_types": None}, marks=slow),
    ],
)
def test_random_weights_spread_even_one_text_over_the_experts(family, changes, tmp_path):
    sizes = {"hidden_size": 256, "vocab_size": 2000, "num_hidden_layers": 3}
    expert_config(family, **sizes | changes).save_pretrained(tmp_path / "model")
    artifact = Artifact(soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True))
    graph, (text,) = artifact.graph(), random_prompts([512], vocab=2000)
    tensors = {name: torch.from_numpy(random_fill(name, each)) for name, each in artifact.random_weights.items()}
    inputs = dict.fromkeys(graph.inputs(), torch.arange(512)) | {"tokens": torch.tensor(text)}
    routes = list(routed_matmuls(graph.nodes()))
    values = reference.evaluate(graph, inputs, tensors, reference.WholeSequences([512]), routes)
    assert routes and values[graph.outputs["logits"]].isfinite().all()
    for ids in routes:
        touched = np.mean([len(step.unique()) for step in values[ids].split(16)])
        assert touched > 0.95 * 32 * (1 - (1 - 3 / 32) ** 16)
        assert values[ids].flatten().bincount().max() < 2 * 512 * 3 / 32
