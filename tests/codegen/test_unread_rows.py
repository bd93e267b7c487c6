"""After the last write to a cache, a step computes little more than the rows whose logits are wanted."""

from dataclasses import replace

import numpy as np
from transformers.models.cohere2_moe.modeling_cohere2_moe import Cohere2MoeDecoderLayer

import soar
from soar import LLM
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.synthetic import SyntheticSteps
from tests.support.families import ROUTED, logits, random_prompts, tiny_config
from tests.support.sweeps import saved
from tests.support.variants import LIMITS, SMALL

TARGET = replace(SMALL, capability=None, pdl=False, mixed_buckets=(150,), decode_buckets=(8,))


def run(llm, width):
    """Returns the logits of some steps, and for each how many rows of the last layer it wrote."""
    runner, steps = llm.engine.backend, SyntheticSteps(llm.engine.backend)
    first, second = (steps.sequence(np.random.default_rng(seed).integers(100, size=200).tolist()) for seed in (0, 1))
    hidden, found, written = runner.buffers["hidden:0"], [], []
    for chunks in (
        [Chunk(first, 0, 100, False)],
        [Chunk(first, 100, 101, True), Chunk(second, 0, 70, False)],
        [Chunk(second, 70, 170, True, range(100, 104)), Chunk(first, 101, 140, False)],
    ):
        runner.device.upload(hidden.address, np.full(hidden.nbytes, 0xA5, np.uint8))
        samples = steps.run(chunks).samples
        found += list(runner.logits(len(samples))) if samples else []
        rows = runner.device.download(hidden).reshape(-1, 4 * width)
        written.append(int((rows != 0xA5).any(1).sum()))
    return np.stack(found), written


def test_the_last_layer_skips_rows_and_the_logits_stay(tiny, tmp_path):
    model, results = tiny("qwen3"), []
    for disabled in [], ["skip_unread_rows"]:
        artifact = soar.compile(model.folder, tmp_path / "artifact", target=TARGET, disable_pass=disabled)
        results.append(run(LLM(artifact, backend="interpreter", **LIMITS), model.model.config.hidden_size))
    (got, written), (expected, all_written) = results
    assert len(got) == 6 and np.array_equal(got, expected)
    assert (written, all_written) == ([1, 1, 100], [100, 71, 139])


def test_experts_that_share_a_sort_across_the_last_write(tmp_path, monkeypatch):
    """In this order the first matmul of the experts runs before attention, and the second after it."""

    def experts_first(self, hidden, **keywords):
        normed = self.input_layernorm(hidden)
        return hidden + self.mlp(normed) + self.self_attn(hidden_states=normed, **keywords)[0]

    monkeypatch.setattr(Cohere2MoeDecoderLayer, "forward", experts_first)
    config = tiny_config("cohere2_moe", **ROUTED | {"num_experts": 7, "head_dim": 16, "num_hidden_layers": 1})
    model, (first, second) = saved(config, tmp_path / "model"), random_prompts([100, 100])
    llm = LLM(soar.compile(tmp_path / "model", tmp_path / "artifact", target=TARGET), backend="interpreter", **LIMITS)
    steps = SyntheticSteps(llm.engine.backend)
    steps.run([Chunk(steps.sequence(first), 0, 30, True), Chunk(steps.sequence(second), 0, 60, False)])
    assert np.allclose(llm.engine.backend.logits(1)[0], logits(model, first[:30])[-1], atol=1e-5)
