"""What only a real GPU can show of the kernels and the CUDA backend."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import soar
from soar import LLM, SamplingParams, pipeline
from soar.runtime.backends import choose_backend
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.targets import TARGETS
from tests.support.constraints import byte_model, check_a_mixed_batch, check_thinking_budgets
from tests.support.families import greedy, random_model, random_prompts, tiny_config
from tests.support.gate import GATE, Sweep, failing
from tests.support.random_graphs import RandomChains
from tests.support.sampling_kernels import compare_with_reference
from tests.support.small_graphs import as_model, assert_close, evaluate, interpret
from tests.support.tool_calls import SPECIAL, THINKER
from tests.support.variants import LIMITS, compile_variants

pytestmark = pytest.mark.gpu

GREEDY = SamplingParams(temperature=0, max_tokens=70, ignore_eos=True)
SERVE = """
import sys
from soar import LLM, SamplingParams

llm = LLM(sys.argv[1], backend="cuda", max_num_batched_tokens=150, kv_cache_tokens=1024)
everything = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 2, "prompt_logprobs": 1}
for lengths in [1], [3, 9], [30, 2, 2], [200, 70, 5, 1, 1]:
    llm.generate([[7] * length for length in lengths], SamplingParams(max_tokens=3, **everything))
assert not {"torch", "triton", "transformers", "sympy", "networkx"} & sys.modules.keys()
print("served")
"""


def saved(config, folder):
    model = random_model(config)
    model.save_pretrained(folder / "model")
    return model, folder / "model"


@pytest.mark.gate
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"head_dim": 24, "hidden_size": 72, "intermediate_size": 100}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 47, "max_window_layers": 1}),
        ("gpt2", {}),
        ("qwen2", {"num_attention_heads": 3, "hidden_size": 192}),  # heads of 64, for specialised attention
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96, "attn_logit_softcapping": 2.0}),
    ],
)
def test_every_template_variant(family, changes, hopper, tmp_path):
    """Gemma's soft caps are the only users of the `tanh` intrinsic inside attention."""
    model, folder = saved(tiny_config(family, **changes), tmp_path)
    llm = LLM(compile_variants(folder, tmp_path / "artifact", cubins=True, dtype="bfloat16"), **LIMITS)
    assert not failing(Sweep(llm, 256, least_rows=48).every_bucket().ratios(model), GATE)


@pytest.mark.gate
def test_every_template_variant_in_float16(hopper, tmp_path):
    model, folder = saved(tiny_config("llama", head_dim=128), tmp_path)
    llm = LLM(compile_variants(folder, tmp_path / "artifact", cubins=True, dtype="float16"), **LIMITS)
    assert not failing(Sweep(llm, 256, least_rows=48).every_bucket().ratios(model, torch.float16), GATE)


@pytest.mark.parametrize("seed", range(2))
def test_every_pointwise_function_after_a_matmul(seed, tmp_path):
    graph = as_model(RandomChains(seed))
    wanted = evaluate(graph)
    target = replace(TARGETS[choose_backend("cuda")[1]], decode_buckets=(1, 16), mixed_buckets=(16,))
    for got in interpret(pipeline.optimise(graph), tmp_path, target):
        assert_close(got, wanted[: len(got)])


@pytest.mark.gate
def test_sampling_kernels_match_their_references(tmp_path):
    _, folder = saved(tiny_config("llama", vocab_size=128_256), tmp_path)
    llm = LLM(soar.compile(folder, tmp_path / "artifact", dtype="bfloat16"), kv_cache_tokens=256 * PAGE_TOKENS)
    differing = sum(compare_with_reference(llm, rows, seed) for seed, rows in enumerate([1, 3, 31, 256, 200]))
    assert differing == 0


@pytest.mark.whole_gpu
def test_pages_from_the_top_of_a_pool_that_fills_the_card(tmp_path):
    """One layer takes the whole pool, so its offsets pass 32 bits."""
    model, folder = saved(tiny_config("llama", num_hidden_layers=1, num_key_value_heads=4, head_dim=128), tmp_path)
    prompts = random_prompts([1, 90, 600])
    for dtype in "float32", "bfloat16":  # TMA serves only the second
        llm = LLM(soar.compile(folder, tmp_path / "artifact", dtype=dtype), gpu_memory_utilization=0.8)
        runner = llm.engine.backend
        assert runner.buffers["kv:0"].nbytes > 2**33
        done = Sweep(llm, 1000, poison=False)
        cache = done.synthetic.cache
        cache.take_back(sorted(cache.lend(runner.pages)))  # so that the highest are taken first
        sequences = [done.new(1000) for _ in prompts]
        done.step("mixed", dict(zip(sequences, map(len, prompts), strict=True)), "prefill")
        for stage in ["decode", "split"] * 12:
            done.step(stage, dict.fromkeys(sequences, 1), stage)
        assert not (failing(done.errors(model), 1e-4) if dtype == "float32" else failing(done.ratios(model), GATE))
        llm.close()


def test_random_weights_are_those_of_the_cpu_backend(tmp_path):
    tiny_config("qwen2").save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", random_weights=True)
    backends = [LLM(artifact, backend=backend, kv_cache_tokens=1024) for backend in ("cuda", "cpu")]
    for llm in backends:
        llm.generate(random_prompts([40]), SamplingParams(max_tokens=1))
    np.testing.assert_allclose(*(llm.engine.backend.logits(1) for llm in backends), atol=1e-4)


def test_a_model_folder_compiles_on_first_use(tmp_path):
    model, folder = saved(tiny_config("qwen2"), tmp_path)
    (prompt,) = random_prompts([20])
    llm = LLM(folder, kv_cache_tokens=1024)
    assert llm.artifact.targets == [choose_backend("cuda")[1]]
    assert llm.generate([prompt], GREEDY)[0].outputs[0].token_ids == greedy(model, prompt, 70)


@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_speculation_and_conversations_give_transformers_tokens(method, always, tmp_path):
    model, folder = saved(tiny_config("llama"), tmp_path)
    artifact = soar.compile(folder, tmp_path / "artifact")
    config = {"method": "ngram", "prompt_lookup_min": 1} if method == "ngram" else {"model": artifact}
    llm = LLM(artifact, kv_cache_tokens=2048, speculative_config=config)
    branches = llm.conversation().append(random_prompts([60])[0]).fork(2)
    for _ in range(2):
        prompts = [branch.append([token]).token_ids for token, branch in enumerate(branches)]
        assert [reply.token_ids for reply in branches.generate(GREEDY)] == [greedy(model, ids, 70) for ids in prompts]
    assert llm.get_draft_counts().drafts > 0 and branches[0].num_cached_tokens == 130


@pytest.mark.parametrize("config", [None, {"method": "ngram", "prompt_lookup_min": 1}], ids=["plain", "speculating"])
def test_constraints_give_transformers_tokens(config, always, tmp_path):
    model, artifact = byte_model(tmp_path)
    llm = LLM(artifact, kv_cache_tokens=2048, speculative_config=config)
    check_a_mixed_batch(llm, model, [290, 3, 50, 52, 54, 55, 53, 1, 9])
    assert not config or llm.get_draft_counts().accepted_tokens


@pytest.mark.parametrize(
    "options",
    [{}, {"resident": True}, {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}],
    ids=["plain", "resident", "speculating"],
)
def test_thinking_budgets_give_transformers_tokens(options, always, tmp_path):
    model, artifact = byte_model(tmp_path, THINKER, SPECIAL)
    check_thinking_budgets(LLM(artifact, kv_cache_tokens=2048, **options), model)


@pytest.mark.parametrize(("tool", "head_size"), [(None, 32), ("memcheck", 32), ("memcheck", 64), ("racecheck", 32)])
def test_serving_is_clean_and_loads_no_compiler(tool, head_size, hopper, tmp_path):
    """Heads of 64 get specialised attention, whose two groups race on purpose to write the same zeros."""
    if tool and not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    _, folder = saved(tiny_config("qwen3", head_dim=head_size), tmp_path)
    artifact = compile_variants(folder, tmp_path / "artifact", cubins=True, dtype="bfloat16")
    sanitizer = (
        ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "9"] if tool else []
    )
    command = [*sanitizer, sys.executable, "-c", SERVE, artifact]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(soar.__file__).parents[1], timeout=300)
    assert done.returncode == 0 and "served" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
