"""`--weight-format exact12`: every bit comes back, and the kernels match transformers."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import soar
from soar import LLM, SamplingParams, SoarError, ops
from soar.formats import exact12
from soar.passes.quantise_weights import part_recipes
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import as_text, describe
from soar.runtime.graph import reference
from soar.targets import TARGETS
from soar.tools.explain.command import explain
from soar.tools.verify.command import verify
from tests.support.exact12 import with_large_exceptions
from tests.support.families import FAMILIES, greedy, random_model, random_prompts, tiny_config
from tests.support.fp8 import publish
from tests.support.gate import GATE, failing
from tests.support.planted import edit_kernel, texts_of
from tests.support.sweeps import sweep
from tests.support.variants import FEW

EXACT12 = {"weight_format": "exact12", "dtype": "bfloat16"}


@pytest.fixture
def any_number_of_exceptions(monkeypatch):
    monkeypatch.setattr(exact12, "MOST_EXCEPTIONS", 1)


@pytest.fixture(scope="module")
def artifact(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("exact12")
    return soar.compile(tiny("llama").folder, root / "artifact", target=FEW, dump=root / "dump", **EXACT12)


def exceptions_after_a_round_trip(matrix):
    weight = ops.weight("matrix", tuple(matrix.shape), "bfloat16")
    parts = part_recipes(weight, exact12.Exact12(), {"matrix": matrix})
    restored = reference.static_value(
        ops.dequantise(parts, exact12.Exact12(), weight.shape, "bfloat16"), {"matrix": matrix}
    )
    assert torch.equal(restored.view(torch.int32), matrix.float().view(torch.int32))
    return parts[-1].width - 1


def test_every_value_of_bfloat16_comes_back_under_any_scale(any_number_of_exceptions):
    """Zeros of both signs, subnormals, infinities and NaN too. The first 192 columns decide a row's scale."""
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(-1, 64)
    for usual in 2e-38, 1e-20, 0.02, 3e4:
        matrix = torch.cat([torch.full((1024, 192), usual).bfloat16(), values], 1)
        assert 50_000 < exceptions_after_a_round_trip(matrix) < 2**16 - 3000


def test_zeros_and_subnormals_need_no_exception_and_an_outlier_needs_one():
    matrix = (1 + torch.rand(32, 256, generator=torch.Generator().manual_seed(0))).bfloat16()
    matrix[0], matrix[1, ::2], matrix[2], matrix[3] = 0, -0.0, matrix[2] * 1e-39, matrix[3] * torch.logspace(-2, 2, 256)
    assert exceptions_after_a_round_trip(matrix) == 0
    matrix[4, 7], matrix[5, 0], matrix[31, 255] = 1e9, -1e-9, torch.inf
    assert exceptions_after_a_round_trip(matrix) == 3


def test_real_weights_come_back():
    tensors = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    matrices = [each for name, each in tensors.items() if each.ndim == 2 and re.search(r"layers\.(0|15|29)\.", name)]
    exceptions = sum(map(exceptions_after_a_round_trip, matrices))
    assert len(matrices) == 21 and 0 < exceptions < 2e-4 * sum(each.numel() for each in matrices)


def test_a_model_in_which_nothing_packs_is_refused(tmp_path):
    tiny_config("llama", hidden_size=96, intermediate_size=96, head_dim=24).save_pretrained(tmp_path / "model")
    with pytest.raises(SoarError, match=r"No matrix .* no multiple of 64"):
        soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True, **EXACT12)


def test_a_matrix_that_packs_badly_stays_as_it_is(tmp_path, caplog):
    model = random_model(tiny_config("llama", intermediate_size=96)).bfloat16()
    model.model.layers[0].self_attn.o_proj.weight.data *= torch.logspace(-12, 0, model.config.hidden_size)
    model.save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", dump=tmp_path / "dump", **EXACT12)
    formats = {name: each["format"] for name, each in describe(Artifact(artifact))["tensors"].items()}
    assert [formats[f"model.layers.{layer}.self_attn.o_proj.weight"] for layer in (0, 1)] == ["bfloat16", "exact12"]
    summary = (tmp_path / "dump/summary.txt").read_text()
    assert "matrices stay as they are" in caplog.text
    assert "far larger or smaller" in summary and "96 columns are no multiple of 64" in summary
    (prompt,) = random_prompts([9])
    (result,) = LLM(artifact, kv_cache_tokens=64).generate([prompt], SamplingParams(temperature=0, max_tokens=9))
    assert result.outputs[0].token_ids == greedy(model.float(), prompt, 9)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in ("llama", "gpt2") else pytest.mark.slow) for name in FAMILIES]
)
def test_greedy_tokens_on_the_cpu(family, tiny, any_number_of_exceptions, tmp_path):
    model = with_large_exceptions(tiny(family).model, 0.2)
    model.save_pretrained(tmp_path / "model")
    llm = LLM(soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", **EXACT12), kv_cache_tokens=256)
    assert sum(each.dtype == "int16" for each in llm.artifact.tensors().values()) >= 7
    (prompt,) = random_prompts([70])
    (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
    assert result.outputs[0].token_ids == greedy(model, prompt, 20)


@pytest.mark.slow
def test_every_variant_passes_the_gate(any_number_of_exceptions, tmp_path):
    """At widths that few tiles divide, and with more exceptions in a tile than a kernel takes at once."""
    config = tiny_config("qwen2", hidden_size=192, num_attention_heads=6, intermediate_size=64, num_hidden_layers=1)
    model = with_large_exceptions(random_model(config), 0.3)
    model.save_pretrained(tmp_path / "model")
    assert not failing(sweep(tmp_path / "model", tmp_path / "artifact", least_rows=4, **EXACT12).ratios(model), GATE)


def test_what_is_stored_and_shown(artifact, tiny, tmp_path):
    plain = soar.compile(tiny("llama").folder, tmp_path / "plain", target="cpu", dtype="bfloat16")
    sizes = [sum(tensor.nbytes for tensor in Artifact(each).tensors().values()) for each in (artifact, plain)]
    assert sizes[0] < 0.85 * sizes[1]  # scales and starts weigh more in rows so short
    assert "8 in exact12" in as_text(Artifact(artifact)) and "int32" not in as_text(Artifact(artifact))
    assert "other operands" not in explain(str(artifact))
    assert Artifact(artifact).model == Artifact(plain).model


def test_random_weights_are_the_same_on_each_backend(tmp_path):
    tiny_config("llama", hidden_size=256, num_hidden_layers=1).save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True, **EXACT12)
    backends = [LLM(artifact, backend=backend, kv_cache_tokens=64) for backend in ("interpreter", "cpu")]
    for llm in backends:
        llm.generate(random_prompts([9]), SamplingParams(max_tokens=1))
    logits = [llm.engine.backend.logits(1) for llm in backends]
    np.testing.assert_allclose(*logits, atol=0.05)
    assert 0.3 < logits[0].std() < 3


def test_a_rebuild_keeps_the_format_and_builds_for_the_oldest_card(artifact, tmp_path):
    target = replace(TARGETS["sm80"], decode_buckets=(1,), mixed_buckets=(8192,))
    rebuilt = soar.compile(artifact, tmp_path / "again", target=target)
    assert (rebuilt / "weights.safetensors").read_bytes() == (artifact / "weights.safetensors").read_bytes()
    assert len(list(rebuilt.glob("kernels/dequantise_rows_*.sm80.cubin"))) == 1


def test_what_does_not_combine_is_refused(tiny, tmp_path):
    publish(tiny("llama").model, tmp_path / "fp8", (1, None))
    for folder, options, cause in (
        (tiny("llama").folder, {"dtype": "auto"}, "Add --dtype bfloat16"),
        (tiny("llama").folder, {"tensor_parallel_size": 2}, "tensor_parallel_size"),
        (tmp_path / "fp8", {}, "is in fp8"),
    ):
        with pytest.raises(SoarError, match=cause):
            soar.compile(folder, tmp_path / "artifact", target="cpu", **EXACT12 | options)


def test_verify_finds_a_kernel_that_drops_exceptions(any_number_of_exceptions, tmp_path, capsys):
    with_large_exceptions(random_model(tiny_config("llama", num_hidden_layers=1)), 0.2).save_pretrained(
        tmp_path / "model"
    )
    options = {"target": [FEW], "tokens": 16} | EXACT12
    assert verify(tmp_path / "model", **options) == 0
    assert "5 matrices unpack to the same bits" in capsys.readouterr().out
    texts = texts_of(soar.compile(tmp_path / "model", tmp_path / "artifact", target=FEW, **EXACT12))
    key = edit_kernel(texts, tmp_path / "mine", "matvec_residual", "by_thread += ", "by_thread += 0 * ")
    assert verify(tmp_path / "model", kernels=tmp_path / "mine", **options) == 1
    assert key in capsys.readouterr().out.splitlines()[-1]
