"""FP8 activations, against transformers with the same roundings."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import soar
from soar import LLM, SamplingParams, SoarError, pipeline
from soar.codegen.build.cubins import build_cubins
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import as_text
from soar.targets import TARGETS
from soar.tools.explain.cards import CARDS
from soar.tools.explain.command import explain
from soar.tools.verify.command import verify
from tests.support.families import random_model, tiny_config
from tests.support.folders import edit_json
from tests.support.fp8 import AFTER_A_NORM, COMPRESSED, Fp8Inputs, publish, with_fp8_weights
from tests.support.fp8_models import BLOCK, DENSE, MODELS, RING_TARGET, every_ring, published_model
from tests.support.gate import Sweep
from tests.support.paths import ROOT
from tests.support.planted import edit_kernel, texts_of
from tests.support.variants import SMALL, every_variant

ASKED = {"weight_format": "fp8", "fp8_activations": True}
TWO_SIZES = replace(TARGETS["cpu"], decode_buckets=(16,), mixed_buckets=(64, 128))
LIMITS = {"backend": "interpreter", "max_num_batched_tokens": 128, "max_num_seqs": 32, "kv_cache_tokens": 2048}
FP8_INPUTS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}


def median_error(done, label, model):
    """A last bit can round a value the other way, which moves the rest of that sequence."""
    got, wanted = done.logits()[label], done.reference(model)[label]
    return np.median(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


def prompts(artifact, text=None):
    """Steps of 64 and 65 tokens."""
    done = Sweep(LLM(artifact, **LIMITS), 100, text=text)
    for label, sequences, tokens in ("few", 16, 4), ("many", 13, 5):
        done.step("mixed", {done.new(9): tokens for _ in range(sequences)}, label)
    return done


def functions(artifact, rows, target="cpu"):
    plan = Artifact(artifact).plan(target)
    program = next(each for each in plan.programs if (each.stage, each.rows) == ("mixed", rows))
    return [plan.kernels[launch.kernel].function for launch in program.launches]


def rounds(artifact):
    return any(name.endswith("fp8") for name in functions(artifact, 128))


def with_inputs(inputs):
    return COMPRESSED | {
        "config_groups": {"all": COMPRESSED["config_groups"]["group_0"] | {"input_activations": inputs}}
    }


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    root = tmp_path_factory.mktemp("asked")
    model = random_model(tiny_config("llama", **DENSE))
    model.save_pretrained(root / "model")
    return with_fp8_weights(model), soar.compile(root / "model", root / "artifact", target=TWO_SIZES, **ASKED)


def test_only_steps_of_many_rows_are_rounded(asked):
    model, artifact = asked
    done, rounding = prompts(artifact), Fp8Inputs(model, by_row=AFTER_A_NORM)
    assert median_error(done, "few", model) < 2e-5 and median_error(done, "many", model) > 1e-2
    assert median_error(done, "many", rounding) < 2e-5


@pytest.mark.parametrize("name", ["dense", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])])
def test_a_checkpoint_in_blocks_has_activations_in_blocks(name, tmp_path):
    model = published_model(name, tmp_path / "model")
    done = prompts(soar.compile(tmp_path / "model", tmp_path / "artifact", target=TWO_SIZES))
    assert median_error(done, "few", model) < 2e-5
    assert median_error(done, "many", Fp8Inputs(model)) < 2e-5 < 1e-2 < median_error(done, "many", model)


def test_each_rounding_is_in_the_kernel_that_makes_its_value(tmp_path):
    config = AutoConfig.from_pretrained(ROOT / "benchmarks/configs/llama-3.1-8b-fp8", num_hidden_layers=1)
    config.save_pretrained(tmp_path / "m")
    target = replace(TARGETS["sm90"], capability=None, decode_buckets=(1,), mixed_buckets=(8192,))
    graph = Artifact(soar.compile(tmp_path / "m", tmp_path / "artifact", target=target, random_weights=True)).graph()
    plan = pipeline.plan(graph, replace(target, capability=90)).plan
    (program,) = (each for each in plan.programs if each.stage == "mixed")
    found = " ".join(plan.kernels[launch.kernel].function for launch in program.launches)
    assert found.endswith(
        "rows_norm_fp8 rows_cos_sin matmul_rotary_cache attend attend_prefill matmul_residual "
        "rows_norm_fp8 matmul_silu_fp8 matmul_residual"
    )


@pytest.mark.parametrize(
    ("scheme", "is_declared"),
    [
        (COMPRESSED, False),
        (with_inputs(FP8_INPUTS), True),
        (with_inputs(FP8_INPUTS | {"strategy": "tensor", "dynamic": False}), True),
        (with_inputs(FP8_INPUTS | {"type": "int"}), False),
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
    ],
)
def test_the_checkpoint_decides_by_default(scheme, is_declared, tiny, tmp_path):
    publish(tiny("llama").model, tmp_path / "model", (1, None))
    edit_json(tmp_path / "model/config.json", quantization_config=scheme)
    for random_weights in False, True:
        artifact = soar.compile(tmp_path / "model", tmp_path / "out", target=TWO_SIZES, random_weights=random_weights)
        assert rounds(artifact) == is_declared == ("FP8 activations" in as_text(Artifact(artifact)))


def test_they_can_be_turned_off(tiny, tmp_path):
    publish(tiny("llama").model, tmp_path / "model", (1, None))
    edit_json(tmp_path / "model/config.json", quantization_config=with_inputs(FP8_INPUTS))
    usual = soar.compile(tmp_path / "model", tmp_path / "usual", target=TWO_SIZES)
    assert rounds(soar.compile(usual, tmp_path / "rebuilt", target=TWO_SIZES))
    for source in tmp_path / "model", usual:
        for off in {"fp8_activations": False}, {"deterministic": True}:
            artifact = soar.compile(source, tmp_path / "off", target=TWO_SIZES, **off)
            assert not rounds(artifact) and not Artifact(artifact).has_fp8_activations()
    assert not rounds(soar.compile(usual, tmp_path / "older", target=replace(TWO_SIZES, fp8=False)))
    advice = explain(str(tmp_path / "model"), CARDS["h100"], context=64, fp8_activations=False)
    assert re.search("soar serve .* --no-fp8-activations( --|$)", advice, re.MULTILINE)


@pytest.mark.slow
def test_an_engine_compiles_a_model_as_its_option_says(tiny, tmp_path):
    publish(tiny("llama").model, tmp_path / "model", (1, None))
    for wanted in True, False:
        llm = LLM(tmp_path / "model", backend="cpu", fp8_activations=wanted, kv_cache_tokens=64)
        assert llm.artifact.has_fp8_activations() == wanted


def test_what_cannot_be_honoured_is_refused(asked, tiny, tmp_path):
    with pytest.raises(SoarError, match="--weight-format fp8"):
        soar.compile(tiny("llama").folder, tmp_path / "out", target="cpu", fp8_activations=True)
    with pytest.raises(SoarError, match="deterministic"):
        soar.compile(tiny("llama").folder, tmp_path / "out", target="cpu", deterministic=True, **ASKED)
    with pytest.raises(SoarError, match=r"without fp8_activations.*Compile the model again"):
        soar.compile(tiny("llama").artifact, tmp_path / "out", target="cpu", fp8_activations=True)
    with pytest.raises(SoarError, match=r"with fp8_activations.*--no-fp8-activations"):
        LLM(asked[1], fp8_activations=False)


@pytest.mark.parametrize(
    ("block", "reason"), [((128, 64), "blocks have 64 columns"), ((32, 128), "do not share their scales")]
)
def test_scales_that_the_kernels_cannot_take_leave_a_matmul_in_16_bits(block, reason, tmp_path):
    publish(random_model(tiny_config("llama", **DENSE)), tmp_path / "model", block)
    assert not rounds(soar.compile(tmp_path / "model", tmp_path / "out", target=TWO_SIZES))
    with pytest.raises(SoarError, match=reason):
        soar.compile(tmp_path / "model", tmp_path / "out", target=TWO_SIZES, fp8_activations=True)


@pytest.mark.slow
def test_a_rank_whose_share_cuts_a_block_is_left_in_16_bits(tmp_path):
    """Each of two ranks has 224 gates, so the second one's begin within a block."""
    publish(random_model(tiny_config("llama", **DENSE | {"intermediate_size": 448})), tmp_path / "model", BLOCK)
    graph = Artifact(soar.compile(tmp_path / "model", tmp_path / "out", target="cpu", tensor_parallel_size=2)).graph()
    allowed = {node.module.rpartition(".")[2] for node in graph.nodes() if "allows_fp8_input" in node.attrs}
    assert allowed and not allowed & {"gate_proj", "up_proj"}


@pytest.mark.slow
def test_a_rank_whose_share_is_one_block_keeps_its_scales(tmp_path):
    config = tiny_config("llama", **DENSE | {"intermediate_size": 256, "num_key_value_heads": 2})
    model = publish(random_model(config), tmp_path / "model", BLOCK)
    artifact = soar.compile(tmp_path / "model", tmp_path / "out", target=TWO_SIZES, tensor_parallel_size=2)
    prompt = list(range(3, 83))
    with closing(LLM(artifact, **LIMITS)) as llm:
        (output,) = llm.generate([prompt], SamplingParams(max_tokens=1, logprobs=20))
    got = output.outputs[0].logprobs[0]
    wanted = Fp8Inputs(model)(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    assert [each.logprob for each in got.values()] == pytest.approx(wanted[list(got)].tolist(), abs=1e-3)


def test_verify_reports_their_cost_and_finds_a_wrong_scale(asked, tmp_path, capsys):
    folder, options = asked[1].parent / "model", {"target": [TWO_SIZES], "tokens": 16} | ASKED
    key = edit_kernel(texts_of(asked[1]), tmp_path / "mine", "rows_norm_fp8", "reach * 0.0022", "reach * 0.0023")
    assert verify(folder, kernels=tmp_path / "mine", **options) == 1
    printed = capsys.readouterr().out
    weights, both = (
        float(re.search(rf"{name} +KL (\S+),", printed)[1]) for name in ("quantise_weights", "FP8 activations")
    )
    assert weights < both < 1 and key in printed.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("dense", "float16"), ("experts", "bfloat16"), ("hybrid", "bfloat16")])
def test_every_variant_agrees_with_its_reference(name, dtype, tmp_path):
    published_model(name, tmp_path)
    target = replace(SMALL, name="cpu", capability=None, decode_buckets=(1, 96), mixed_buckets=(150,))
    with every_variant():
        assert verify(tmp_path, target=[target], dtype=dtype, tokens=80) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", [RING_TARGET, replace(TARGETS["sm89"], decode_buckets=(96,), mixed_buckets=(2048,))])
def test_their_kernels_build(name, target, tmp_path):
    published_model(name, tmp_path / "model")
    graph = Artifact(soar.compile(tmp_path / "model", tmp_path / "out", target="cpu", dtype="bfloat16")).graph()
    with every_ring():
        sources = [
            each for each in pipeline.plan(graph, target).sources if "*fp32" in each.types and "fp8" in each.text
        ]
    assert any("gluon" in each.text for each in sources) == target.wgmma
    assert not [cubin.facts["error"] for cubin in build_cubins(sources, target).values() if "error" in cubin.facts]


def test_rows_of_zeros_and_of_outliers_are_rounded_like_any_other(tmp_path):
    model = random_model(tiny_config("llama", **DENSE))
    model.model.embed_tokens.weight.data[1], model.model.embed_tokens.weight.data[2, 0] = 0, 8192
    model.save_pretrained(tmp_path / "model")
    done = prompts(
        soar.compile(tmp_path / "model", tmp_path / "out", target=TWO_SIZES, **ASKED), [1, 5, 2, 7, 8, 1, 9, 2, 10]
    )
    assert np.isfinite(done.logits()["many"]).all()
    assert median_error(done, "many", Fp8Inputs(with_fp8_weights(model), by_row=AFTER_A_NORM)) < 2e-5
