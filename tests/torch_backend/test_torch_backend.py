"""The backend of `torch.compile` agrees with eager torch, through the references and through the emitted kernels."""

import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from soar.runtime.backends import interpreter
from soar.targets import TARGETS
from soar.torch_backend import compile_graph, runners
from tests.support.paths import ROOT
from tests.support.torch_functions import CASES, HAZARDS, WIDTH, Compiler, MlpBlock, assert_like, check_case, wave

slow = pytest.mark.slow


@pytest.fixture
def compiler(tmp_path):
    return Compiler(tmp_path)


@pytest.fixture
def guarded(monkeypatch):
    """A kernel that reads or writes outside a tensor raises."""
    device, bind = interpreter.InterpreterDevice(guarded=True), runners.KernelRunner._bind

    def bind_known_memory(runner, bucket, rows, stream, tensors):
        device._memory += [each.detach().view(-1).view(torch.uint8).numpy() for each in tensors]
        return bind(runner, bucket, rows, stream, tensors)

    monkeypatch.setattr(interpreter, "InterpreterDevice", lambda: device)
    monkeypatch.setattr(runners.KernelRunner, "_bind", bind_known_memory)


@pytest.mark.parametrize("name", CASES)
def test_kernels_agree_with_eager(name, tmp_path, guarded):
    compiler = Compiler(tmp_path, interpret=True)
    check_case(compiler, name, torch.float32, (2, 5))
    assert CASES[name].launches in (None, compiler.launches())


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_a_gpus_kernels_agree_for_any_rows(name, dtype, tmp_path, guarded):
    check_case(Compiler(tmp_path, interpret=True, target="sm90"), name, dtype, (1,), (3,), (150,))


@pytest.mark.parametrize("name", CASES)
def test_references_agree_with_eager(name, compiler):
    check_case(compiler, name, torch.bfloat16, (3,))


@pytest.mark.parametrize("interpret", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_no_hazard_gives_a_wrong_result(hazard, interpret, tmp_path):
    hazard(Compiler(tmp_path, interpret=interpret))


def test_tma_reads_only_the_rows_that_there_are(tmp_path, guarded):
    compiler = Compiler(tmp_path, interpret=True, target="sm90")
    check_case(compiler, "hidden_and_projection", torch.bfloat16, (19,))
    assert any("x_desc" in path.read_text() for path in tmp_path.rglob("kernels/*.py"))


def test_one_compilation_serves_any_rows_and_builds_only_their_buckets(tmp_path, monkeypatch):
    loaded, load = [], runners.KernelRunner._load
    monkeypatch.setattr(
        runners.KernelRunner, "_load", lambda self, guard: loaded.append(guard.sup) or load(self, guard)
    )
    compiler = Compiler(tmp_path, interpret=True)
    compiler.check(wave, *((compiler.randn(rows, WIDTH),) for rows in (3, 9, 300, 16)), dynamic=True)
    assert (compiler.graphs, loaded) == (1, [16, 512])


def test_more_rows_than_the_largest_bucket_run_in_parts(tmp_path, monkeypatch, guarded):
    monkeypatch.setitem(TARGETS, "cpu", replace(TARGETS["cpu"], decode_buckets=(1, 16), mixed_buckets=(32,)))
    monkeypatch.setattr(runners, "MAX_ROWS", 32)
    check_case(Compiler(tmp_path, interpret=True), "gated_mlp", torch.float32, (5, 13))


@pytest.mark.parametrize("width", [1, 4096, 14336, 1 << 20])
def test_no_bucket_outgrows_32_bits_or_misaligns_the_next(width):
    most = runners._bucket_limits(TARGETS["sm90"], width)[-1]
    assert min(runners.MAX_ROWS, 2**29 // width) <= most < np.iinfo(np.int32).max / width
    assert most % runners.ALIGNMENT == 0


def test_the_parts_around_an_unknown_op_are_compiled_and_the_dump_says_why(compiler):
    def function(x):
        return torch.sort(x.exp() + 1).values.tanh() * 2

    compiler.check(function, (compiler.randn(3, WIDTH),))
    line = function.__code__.co_firstlineno + 1
    assert compiler.summary.splitlines() == [
        "region_0 compiles exp, add",
        "region_1 compiles tanh, mul",
        f"sort (test_torch_backend.py:{line}) runs eagerly: it is not an op that SOAR compiles",
    ]


@pytest.mark.parametrize(
    ("step", "steps"), [(lambda x: x.sin() + x.cos(), 30), pytest.param(torch.sin, 500, marks=slow)]
)
def test_a_long_loop_is_split_into_kernels_that_can_be_built(step, steps, tmp_path):
    def function(x):
        for _ in range(steps):
            x = step(x)
        return x

    compiler = Compiler(tmp_path, interpret=True)
    compiler.check(function, (compiler.randn(3, WIDTH),))
    assert "too long for one kernel" in compiler.summary


def test_a_region_is_dumped_as_a_model_is(compiler):
    compiler.check(MlpBlock(), (compiler.randn(3, WIDTH),))
    folder = compiler.folder / "graph_0_0" / "region_0"
    assert {"00_capture.txt", "report.html", "kernels"} <= {path.name for path in folder.iterdir()}
    assert "gate: fired" not in (summary := (folder / "summary.txt").read_text()) and "bias: fired 3x" in summary
    assert "# down torch_functions.py:" in (folder / "00_capture.txt").read_text()


def test_a_width_that_is_marked_dynamic_runs_eagerly(compiler):
    torch._dynamo.mark_dynamic(x := compiler.randn(3, WIDTH), 1)
    compiler.check(wave, (x,), (compiler.randn(3, 9),))
    assert compiler.graphs == 1 and "has a dynamic size" in compiler.summary


def test_control_flow_and_random_numbers_stay_with_torch(compiler):
    compiler.check(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (compiler.randn(3, WIDTH),))
    assert "The whole graph runs eagerly" in compiler.summary
    results, x = [], compiler.randn(3, WIDTH)
    for wrap in compiler.compile, lambda function: function:
        torch.manual_seed(1)
        results.append(wrap(lambda x: functional.dropout(x + 1) * torch.rand_like(x))(x))
    assert_like(*results)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"dumps": "x"}}, "must be one of dump, "),
        ({"options": {"disable_pass": "pack_weights"}}, "A pass to disable"),
        ({"options": {"target": ["sm80", "sm90"]}}, "target must be one of"),
        ({"mode": "max-autotune"}, "has no modes"),
    ],
)
def test_a_wrong_option_is_refused(keywords, message, compiler):
    with pytest.raises(Exception, match=message):
        torch.compile(wave, backend=compile_graph, **keywords)(compiler.randn(3, WIDTH))


def test_torch_finds_the_backend_by_its_entry_point(tmp_path):
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    (info := tmp_path / "soar_llm-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: soar-llm\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nsoar = {entries['soar']}\n")
    script = f"""if True:
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import torch

        @torch.compile(backend="soar", options={{"dump": {str(tmp_path)!r}}})
        def double(x):
            return x * 2

        assert double(torch.ones(2, 3)).sum() == 12 and "transformers" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
    assert (tmp_path / "graph_0_0" / "summary.txt").read_text() == "region_0 compiles mul\n"
