"""`--kv-cache-dtype fp8`, against transformers with the same rounding of its keys and values."""

import copy
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import soar
from soar import LLM, SamplingParams, SoarError, model_sources
from soar.dump import Dump
from soar.models.folder import open_model
from soar.options import CompileOptions
from soar.passes.analysis.ranges import Ranges
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import as_text, describe
from soar.runtime.cache.spec import layers_in
from soar.runtime.graph import reference
from soar.targets import TARGETS
from soar.tools.explain.cards import CARDS
from soar.tools.explain.command import explain
from soar.tools.verify.command import verify
from tests.support.families import MORE_FAMILIES, greedy, random_model, random_prompts, tiny_config
from tests.support.fp8 import plant_key_bias, with_fp8_cache, with_fp8_weights
from tests.support.gate import GATE, Sweep, failing
from tests.support.loads import logprobs_under_load
from tests.support.planted import edit_kernel, texts_of
from tests.support.sweeps import AWKWARD, saved, sweep
from tests.support.variants import LIMITS

FP8 = {"kv_cache_dtype": "fp8"}
FEW = replace(TARGETS["cpu"], decode_buckets=(16,), mixed_buckets=(64,))
PROMPTS = random_prompts([3, 70])
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def artifact(tiny, tmp_path_factory):
    return soar.compile(tiny("llama").folder, tmp_path_factory.mktemp("fp8_cache") / "artifact", target="cpu", **FP8)


def compiled(model, root, **options):
    model.save_pretrained(root / "model")
    return soar.compile(root / "model", root / "artifact", target="cpu", **FP8 | options)


def assert_generates_like(model, path, **options):
    llm = LLM(path, backend="cpu", kv_cache_tokens=256, **options)
    results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    assert [each.outputs[0].token_ids for each in results] == [greedy(model, prompt, 12) for prompt in PROMPTS]
    return llm


@pytest.mark.parametrize(
    "family", ["qwen3", *(pytest.param(name, marks=slow) for name in ("gpt2", "gpt_neox", *MORE_FAMILIES))]
)
def test_greedy_tokens_on_the_cpu_with_every_layer_in_fp8(family, tmp_path):
    model = random_model(tiny_config(family, **MORE_FAMILIES.get(family, {})))
    llm = assert_generates_like(with_fp8_cache(model), compiled(model, tmp_path))
    assert layers_in(llm.artifact.model.caches, "float8_e4m3fn") == [0, 1]


@slow
@pytest.mark.parametrize(("family", "dtype"), [("qwen2", "bfloat16"), ("llama", "float16"), ("gemma2", "float16")])
def test_every_variant_passes_the_gate_at_awkward_shapes(family, dtype, tmp_path):
    model = saved(
        tiny_config(family, **AWKWARD[family] | {"num_hidden_layers": 1, "max_window_layers": 0}), tmp_path / "model"
    )
    done = sweep(tmp_path / "model", tmp_path / "artifact", least_rows=8, dtype=dtype, **FP8)
    assert not failing(done.ratios(with_fp8_cache(model), getattr(torch, dtype)), GATE)


def test_the_worst_input_of_each_column_meets_its_bound_and_does_not_pass_it(tiny):
    """For a column after a norm, that is a row which points along the column's weights."""
    model = tiny("qwen2").model
    graph = model_sources.from_model(open_model(tiny("qwen2").folder), CompileOptions(), Dump(None)).graph
    tensors = {name: each.to_torch() for name, each in Artifact(tiny("qwen2").artifact).tensors().items()}
    ranges = Ranges(lambda node: tensors[node.attrs["name"]] if node.op == "weight" else reference.operation(node)())
    keys, values = [ranges.bound(node.inputs[0]) for node in graph.nodes() if node.op == "write_kv"][:2]
    layer = model.model.layers[0]

    def largest(projection):
        rows = projection.weight * layer.input_layernorm.weight
        return projection(layer.input_layernorm(torch.cat([rows, -rows])))

    torch.testing.assert_close(largest(layer.self_attn.v_proj).abs().amax(0), values, rtol=1e-4, atol=0)
    turned = largest(layer.self_attn.k_proj).unflatten(1, (2, -1)).norm(dim=1).amax(0).repeat_interleave(2)
    assert (turned <= keys).all() and (keys < 2.5 * turned).all()


def test_outliers_are_scaled_and_a_layer_whose_scores_they_decide_is_kept(tiny, tmp_path, caplog):
    model = copy.deepcopy(tiny("qwen2").model)
    plant_key_bias(model, 0, 300.0)
    plant_key_bias(model, 1, 3000.0, query=2.0**-11)
    model.model.layers[1].self_attn.v_proj.weight[0] *= 2.0**12
    model.model.layers[1].self_attn.o_proj.weight[:, ::16] *= 2.0**-12
    artifact = compiled(model, tmp_path)
    assert re.search(r"layers\.0\.self_attn stays in float32: its keys are so large", caplog.text)
    assert "1 layer in float32, 1 layer in float8_e4m3fn" in as_text(Artifact(artifact))
    assert_generates_like(with_fp8_cache(model, [1]), artifact)
    done = Sweep(LLM(artifact, backend="interpreter", **LIMITS), 200)
    sequences = [done.new(100)]
    for stage, count in ("mixed", 70), ("decode", 1), ("split", 1):
        done.step(stage, dict.fromkeys(sequences, count), "all")
    assert done.errors(with_fp8_cache(model, [1]))["all"] < done.errors(model)["all"] / 5


@pytest.mark.parametrize("disabled", [(), pytest.param("recognise_rotary", marks=slow)])
def test_biases_that_meet_only_once_they_have_turned_are_found(disabled, tiny, tmp_path):
    model = copy.deepcopy(tiny("qwen2").model)
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias[0], attention.q_proj.bias[attention.head_dim // 2] = 20, 20
    assert layers_in(Artifact(compiled(model, tmp_path, disable_pass=disabled)).model.caches, "float8_e4m3fn") == [1]


def test_a_model_in_which_no_layer_suits_is_refused(tmp_path):
    model = random_model(tiny_config("qwen2", num_hidden_layers=1))
    plant_key_bias(model, 0, 300.0)
    with pytest.raises(SoarError, match=r"No layer of this model suits.*keys are so large"):
        compiled(model, tmp_path)


class Own(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.words, self.before, self.qkv = nn.Embedding(101, 64), before, nn.Linear(64, 192, bias=False)

    def forward(self, tokens, positions):
        return (
            soar.attention(*self.qkv(self.before(self.words(tokens))).unflatten(1, (3, 4, 16)).unbind(1)).flatten(1)
            @ self.words.weight.T
        )


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (torch.exp, "nothing bounds the exp"),
        (nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))), "towards zero"),
    ],
    ids=["none", "loose"],
)
def test_a_layer_needs_a_bound_that_is_near_its_values(before, cause, tmp_path):
    with pytest.raises(SoarError, match=cause):
        soar.compile(Own(before), tmp_path / "artifact", target="cpu", **FP8)


def test_a_page_takes_a_byte_a_value(artifact, tiny):
    plain, narrow = (describe(Artifact(each))["model"] for each in (tiny("llama").artifact, artifact))
    assert (plain["cache_dtypes"], narrow["cache_dtypes"]) == (["float32"] * 2, ["float8_e4m3fn"] * 2)
    assert (plain["kv_bytes_per_token"], narrow["kv_bytes_per_token"]) == (4 * 128, 128)
    assert LLM(artifact, backend="interpreter", kv_cache_tokens=128).engine.backend.buffers["kv:1"].nbytes == 128 * 64


@pytest.mark.parametrize("weight_format", ["fp8", "exact12"])
def test_with_another_format_of_weights(weight_format, tmp_path):
    model = random_model(tiny_config("llama", hidden_size=128, num_hidden_layers=1))
    artifact = compiled(model, tmp_path, weight_format=weight_format, dtype="bfloat16")
    assert weight_format in as_text(Artifact(artifact)).lower()
    assert_generates_like(with_fp8_cache(with_fp8_weights(model) if weight_format == "fp8" else model), artifact)


def test_a_rebuild_keeps_the_format_and_can_be_deterministic(artifact, tiny, tmp_path):
    rebuilt = soar.compile(artifact, tmp_path / "again", target="cpu", deterministic=True)
    engines = LLM(rebuilt, kv_cache_tokens=2048), LLM(rebuilt, kv_cache_tokens=256, max_num_batched_tokens=24)
    (only,) = {logprobs_under_load(llm, PROMPTS[1], 4, seed, 3, 20) for seed, llm in enumerate(engines)}
    assert [token for token, _ in only[::5]] == greedy(with_fp8_cache(tiny("llama").model), PROMPTS[1], 4)


def test_a_draft_model_keeps_its_own_format(artifact, tiny, always):
    config = {"model": str(tiny("llama").artifact), "num_speculative_tokens": 3}
    llm = assert_generates_like(with_fp8_cache(tiny("llama").model), artifact, speculative_config=config, **FP8)
    assert llm.get_draft_counts().drafts


@slow
def test_first_use_compiles_each_format_apart(tiny):
    model, folder = tiny("llama").model, tiny("llama").folder
    narrow = assert_generates_like(with_fp8_cache(model), folder, kv_cache_dtype="fp8_e4m3")
    assert_generates_like(model, folder)
    assert narrow.artifact.path.exists()


def test_what_cannot_be_done_is_refused(artifact, tiny, tmp_path):
    llama = tiny("llama")
    for model, options, cause in [
        (artifact, {"target": "sm80"}, "sm80 cannot read FP8"),
        (llama.artifact, FP8, "soar compile MODEL -o DIR --kv-cache-dtype fp8"),
        (llama.folder, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        (llama.folder, FP8 | {"tensor_parallel_size": 2}, "does not combine"),
    ]:
        with pytest.raises(SoarError, match=cause):
            soar.compile(model, tmp_path / "artifact", **{"target": "cpu"} | options)


@slow
@pytest.mark.parametrize("name", ["sm89", "sm90"])
def test_it_builds(name, tiny, tmp_path):
    target = replace(TARGETS[name], decode_buckets=(1,), mixed_buckets=(8192,))
    artifact = soar.compile(tiny("llama").folder, tmp_path / "artifact", target=target, dtype="bfloat16", **FP8)
    assert Artifact(artifact).targets == [name]


def test_explain_sizes_the_pool_and_passes_the_flag_on(tiny):
    text = explain(str(tiny("llama").folder), CARDS["h100"], **FP8)
    assert "128 bytes a token, with 2 of 2 layers in FP8" in text and "--kv-cache-dtype fp8 --max-model-len" in text
    assert "The weights decide" in text


def test_verify_reports_the_cost(tiny, capsys):
    assert verify(tiny("llama").folder, target=[FEW], tokens=16, layers=1, dtype="bfloat16", **FP8) == 0
    cost = re.search(r"quantise_cache +KL (\S+), greedy agreement \d+ of 21, perplexity", capsys.readouterr().out)
    assert 1e-4 < float(cost[1]) < 1


@slow
def test_verify_finds_a_wrong_kernel(artifact, tiny, tmp_path, capsys):
    key = edit_kernel(texts_of(artifact), tmp_path / "mine", "attend", "acc *= ", "acc *= 1.01 * ")
    assert verify(tiny("llama").folder, tokens=16, kernels=tmp_path / "mine", **FP8) == 1
    assert key in capsys.readouterr().out.splitlines()[-1]
