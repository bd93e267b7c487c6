"""The emitted kernels and the real launch plan, in Triton's interpreter, and their cubins."""

import ast
import json
import re
import runpy
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

import soar
from soar import LLM, model_sources, ops, pipeline
from soar.codegen import schedules
from soar.codegen.build import cubins
from soar.codegen.hooks import Fused
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.kernels.matmul.skinny import SkinnyTiles
from soar.codegen.kernels.matmul.specialised import SpecialisedMatmul
from soar.codegen.kernels.matmul.tile_rules import BlockTiles
from soar.codegen.source import Source
from soar.dump import Dump
from soar.formats import FORMATS
from soar.options import CompileOptions
from soar.planning.bucket_shapes import bucket_shapes
from soar.planning.language_model import engine_harness
from soar.planning.tile_tables import with_known_tiles
from soar.runtime.artifact.reader import Artifact
from soar.runtime.graph import Graph
from soar.targets import TARGETS
from tests.support.families import EXPERT_FAMILIES, FAMILIES, expert_config, tiny_config
from tests.support.gate import GATE, Sweep, failing
from tests.support.paths import CONFIGS, ROOT
from tests.support.sampling_kernels import SETTINGS, compare_with_reference
from tests.support.sweeps import AWKWARD, saved, sweep
from tests.support.variants import LIMITS, SMALL, compile_variants, every_variant


@pytest.mark.parametrize(
    "family",
    [name if name == "qwen3" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_every_variant_matches_transformers(family, tiny, tmp_path):
    errors = sweep(tiny(family).folder, tmp_path / "artifact").errors(tiny(family).model)
    assert len(errors) == 13 and not failing(errors, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "llama", "gemma2"])
def test_awkward_shapes_pass_the_gate_in_bfloat16(family, tmp_path):
    """Attention uses TMA only in 16 bits."""
    model = saved(tiny_config(family, **AWKWARD[family]), tmp_path / "model")
    done = sweep(tmp_path / "model", tmp_path / "artifact", least_rows=8, dtype="bfloat16")
    assert not failing(done.ratios(model), GATE)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_family_passes_the_gate(family, dtype, tiny, tmp_path):
    done = sweep(tiny(family).folder, tmp_path / "artifact", least_rows=8, dtype=dtype)
    assert not failing(done.ratios(tiny(family).model, getattr(torch, dtype)), GATE)


def test_bits_do_not_depend_on_buffer_reuse(tiny, tmp_path):
    logits, arenas = [], []
    for disabled in [], ["reuse_buffers"]:
        artifact = soar.compile(tiny("qwen3").folder, tmp_path / "artifact", target="cpu", disable_pass=disabled)
        done = Sweep(LLM(artifact, backend="interpreter", **LIMITS), 200)
        sequences = [done.new(100), done.new(100)]
        for stage, count in ("mixed", 70), ("decode", 1), ("split", 1):
            done.step(stage, dict.fromkeys(sequences, count), "all")
        logits.append(done.logits()["all"])
        arenas.append(done.runner.plan.buffers["arena"])
    assert np.array_equal(*logits) and np.isfinite(logits[0]).all()
    assert arenas[0] < arenas[1] / 2


def test_sampling_kernels_match_their_references(tmp_path):
    tiny_config("gpt2", vocab_size=4500, num_hidden_layers=1).save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True)
    llm = LLM(artifact, backend="interpreter")
    assert [compare_with_reference(llm, 2 * len(SETTINGS), seed) for seed in range(2)] == [0, 0]


def launches_a_layer(artifact, stage, rows):
    """By kernel, leaving out those that run once a step."""
    plan = pipeline.plan(artifact.graph(), TARGETS["sm90"]).plan
    (program,) = [each for each in plan.programs if (each.stage, each.rows) == (stage, rows)]
    counts = Counter(plan.kernels[launch.kernel].function for launch in program.launches)
    return {function: count / len(artifact.model.caches) for function, count in counts.items() if count > 1}


def test_a_llama_layer_is_five_launches_and_six_with_split_attention(tiny):
    artifact = Artifact(tiny("llama").artifact)
    five = {"norm_matvec_rotary_cache": 1, "attend": 1, "matvec_residual": 2, "norm_matvec_silu": 1}
    assert launches_a_layer(artifact, "decode", 1) == five
    assert sum(launches_a_layer(artifact, "decode", 16).values()) == 5
    assert sum(launches_a_layer(artifact, "split", 1).values()) == 6


@pytest.mark.parametrize(("family", "launches"), [("qwen2", 5), ("qwen3", 6), ("gpt2", 7), ("gpt_neox", 7)])
def test_launches_a_layer(family, launches, tiny):
    assert sum(launches_a_layer(Artifact(tiny(family).artifact), "decode", 1).values()) == launches


def test_emitted_source_is_tidy(tiny, tmp_path):
    """No kernel has an unused import, an undefined name, or a variable that nothing reads."""
    for family in "llama", "qwen3", "gpt2":
        compile_variants(tiny(family).folder, tmp_path / family)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "--output-format", "concise"]
    done = subprocess.run([*command, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert all(ast.get_docstring(ast.parse(file.read_text())) for file in tmp_path.glob("*/kernels/*.py"))


def test_every_variant_builds_for_sm90(tiny, tmp_path):
    artifact = Artifact(compile_variants(tiny("llama").folder, tmp_path / "artifact", cubins=True, dtype="bfloat16"))
    kernels = artifact.plan("sm90").kernels
    assert all((artifact.path / f"kernels/{key}.sm90.cubin").read_bytes().startswith(b"\x7fELF") for key in kernels)
    assert any(kernel.descriptors for kernel in kernels.values())
    assert {kernel.hidden_pointers for kernel in kernels.values()} == {2}


@pytest.mark.parametrize(("family", "weight_format"), [("llama", "fp8"), ("olmo", "auto"), ("gpt_oss", "auto")])
def test_no_product_runs_on_while_its_registers_are_rewritten(family, weight_format, tmp_path, monkeypatch):
    """Triton lets a product whose first operand is in registers do that, and a GPU then gives wrong results."""
    monkeypatch.setattr(SpecialisedMatmul, "declines", lambda *_: "in Gluon, the template itself waits")
    config = expert_config if family in EXPERT_FAMILIES else partial(tiny_config, num_hidden_layers=1)
    config(family, hidden_size=512, dtype="bfloat16").save_pretrained(tmp_path / "model")
    options = {"target": "cpu", "random_weights": True, "weight_format": weight_format}
    options["disable_pass"] = ["narrow_operands"]  # so that a matmul casts its input
    graph = Artifact(soar.compile(tmp_path / "model", tmp_path / "artifact", **options)).graph()
    sources = pipeline.plan(graph, replace(TARGETS["sm90"], decode_buckets=(1,), mixed_buckets=(512,))).sources
    source = next(each for each in sources if re.search("matmul.*(silu|sigmoid)", each.function))
    (tmp_path / "kernel.py").write_text(source.text)
    kernel = runpy.run_path(str(tmp_path / "kernel.py"))[source.function]
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(source.types) if kind.startswith("*")}
    assert source.types[0] == "*fp32" or "fp8" in source.types[1]
    parsed = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, source.types, strict=True)), {}, aligned)
    settings = {"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": True}
    built = triton.compile(parsed, GPUTarget("cuda", 90, 32), settings)
    assert set(re.findall(r"pendings = (\d+)", built.asm["ttgir"])) == {"0"}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("gemma2", {"head_dim": 192, "sliding_window": 300})])
def test_specialised_attention_builds_and_the_interpreter_refuses_it(family, settings, tmp_path):
    tiny_config(family, num_hidden_layers=1, dtype="bfloat16", **{"head_dim": 128} | settings).save_pretrained(
        tmp_path / "model"
    )
    target = replace(TARGETS["sm90"], decode_buckets=(1,), mixed_buckets=(8192,))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=target, random_weights=True)
    kernels = Artifact(artifact).plan("sm90").kernels.values()
    assert [kernel.warps for kernel in kernels if kernel.function == "attend_prefill"] == [12]
    with pytest.raises(soar.SoarError, match="Gluon"):
        LLM(artifact, backend="interpreter", kv_cache_tokens=64).generate([[1, 2]])


@pytest.mark.parametrize("limit", [{"sliding_window": 64}, {"head_dim": 100}, {"head_dim": 48}, {"dtype": "float32"}])
def test_specialised_attention_is_not_chosen_where_it_would_be_wrong_or_slower(limit, tmp_path):
    settings = {"head_dim": 128, "num_key_value_heads": 2, "sliding_window": None, "dtype": "bfloat16"}
    tiny_config("mistral", num_hidden_layers=1, **settings | limit).save_pretrained(tmp_path / "model")
    graph = Artifact(soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True)).graph()
    assert not any("gluon" in source.text for source in pipeline.plan(graph, TARGETS["sm90"]).sources)


def test_the_shipped_tiles_are_read(tmp_path, monkeypatch):
    """A table with one bad entry would count as empty."""
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path))
    assert "matmul bfloat16 4096x14336 rows=1" in with_known_tiles(TARGETS["sm90"]).tiles


def compile_published(name, target, folder, **changes):
    AutoConfig.from_pretrained(CONFIGS / name, num_hidden_layers=1, layer_types=["full_attention"]).save_pretrained(
        folder / "model"
    )
    return Artifact(soar.compile(folder / "model", folder / "artifact", target=target, random_weights=True, **changes))


@pytest.mark.slow
def test_real_widths_build_for_sm80_without_pdl_or_tma(tmp_path):
    target = replace(TARGETS["sm80"], decode_buckets=(1, 32), mixed_buckets=(8192,))
    artifact = compile_published("qwen3-0.6b", target, tmp_path)
    plan = artifact.plan("sm80")
    assert not plan.overlaps and not any(kernel.descriptors for kernel in plan.kernels.values())
    assert 48 << 10 < max(kernel.shared_bytes for kernel in plan.kernels.values()) <= target.shared_bytes
    assert not any("wait_for_previous" in file.read_text() for file in artifact.path.glob("kernels/*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm80", "sm86", "sm89", "sm90"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("llama-3.1-8b", "bfloat16"), ("qwen2.5-7b", "float16"), ("qwen3-0.6b", "float32")]
)
def test_every_bucket_fits_every_card(name, dtype, target, tmp_path):
    plan = compile_published(name, target, tmp_path, dtype=dtype).plan(target)
    assert max(kernel.shared_bytes for kernel in plan.kernels.values()) <= TARGETS[target].shared_bytes


def test_a_kernel_too_large_for_shared_memory_gets_fewer_stages(tiny):
    graph = Artifact(tiny("llama").artifact).graph()
    with every_variant():
        sources = pipeline.plan(graph, SMALL).sources
    source = next(each for each in sources if each.function == "matmul_residual" and each.stages == 3)
    roomy = cubins.build_cubins([source], SMALL)[source.key].facts
    tight = cubins.build_cubins([source], replace(SMALL, shared_bytes=roomy["shared_bytes"] - 1))[source.key].facts
    assert tight["stages"] < roomy["stages"] and tight["shared_bytes"] < roomy["shared_bytes"]


def test_cubins_are_cached_by_content(tmp_path, monkeypatch):
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path))
    text = "import triton\nimport triton.language as tl\n\n\n@triton.jit\ndef put(at):\n    tl.store(at, {})\n"
    good, other, bad = (Source("put", text.format(value), ("*i32",), 1, 1) for value in (1, 2, "nothing"))
    built = cubins.build_cubins([good, other, bad], TARGETS["sm80"])
    assert built[good.key].binary != built[other.key].binary
    assert "nothing" in json.dumps(built[bad.key].facts["error"])

    monkeypatch.setattr(cubins, "start_module", None)
    assert cubins.build_cubins([good], TARGETS["sm80"]) == {good.key: built[good.key]}


def test_tiles_tuned_for_a_matrix_are_not_used_for_its_transpose():
    """TMA needs rows of whole 16 bytes. GPT-2's head has those, and its transpose does not."""
    problem = MatmulProblem(128, 50257, 768, "bfloat16", normed=False)
    target = replace(TARGETS["sm90"], tiles={problem.key: BlockTiles(128, 128, 64, 8, 4, tma=True)})
    for is_transposed in False, True:
        matrix = ops.weight("head", (problem.n, problem.k), problem.dtype)
        matrix.attrs["transposed"] = is_transposed
        graph = Graph({"out": ops.linear(ops.graph_input("x", problem.k, problem.dtype), matrix)})
        (call,) = schedules.emit(Fused(list(graph.outputs.values()), graph.users()), "forward", problem.rows, target)
        assert ("weight_desc" in call.source.text) != is_transposed


def test_a_matmul_template_names_no_format_and_fits_two_screens():
    templates = list((ROOT / "soar/codegen/kernels/matmul").glob("*.j2"))
    assert templates
    for template in templates:
        text = template.read_text()
        assert not re.search("|".join([*FORMATS, "column_major"]), text, re.IGNORECASE), template.name
        assert text.count("\n") <= 120, template.name


def test_turning_overlap_off_changes_no_tile(tmp_path):
    """So that it changes no bit, which is how the GPU's tests find a load that comes too early."""
    AutoConfig.for_model("llama", num_hidden_layers=1, hidden_size=512, vocab_size=1000).save_pretrained(tmp_path)
    graph = model_sources.optimise(tmp_path, CompileOptions(random_weights=True, dtype="bfloat16"), Dump(None)).graph

    def tiles(*disabled):
        target = pipeline.switched(replace(TARGETS["sm90"], decode_buckets=(1, 8)), disabled)
        return [
            schedules.choose(problem, target)
            for bucket in bucket_shapes(graph, engine_harness(graph, target))
            for fused in bucket.kernels
            for problem in schedules.problems(fused, bucket.stage, bucket.rows, target)
        ]

    assert (usual := tiles()) == tiles("overlap_launches")
    assert any(isinstance(each, SkinnyTiles) for each in usual) and any(getattr(each, "early", 0) for each in usual)
