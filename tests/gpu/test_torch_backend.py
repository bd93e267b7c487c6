"""The backend of `torch.compile` on CUDA tensors, against eager torch."""

import pytest
import torch
from torch.nn import functional

from soar import SoarError
from tests.support.torch_functions import CASES, HAZARDS, Compiler, assert_like, check_case, gated_mlp, wave

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA")]
BUSY_CYCLES = 50_000_000  # for which a stream is held, so that work on another would overtake it


@pytest.fixture
def compiler(tmp_path):
    with torch.no_grad():
        yield Compiler(tmp_path, "cuda")


def mlp_arguments(compiler, rows, width=2048, hidden=4096):
    """At these widths a few rows take the matmul whose programs share the depth, and count their arrivals."""
    shapes = (hidden, width), (hidden, width), (width, hidden)
    weights = [compiler.randn(*shape, dtype=torch.bfloat16) / shape[1] ** 0.5 for shape in shapes]
    return compiler.randn(rows, width, dtype=torch.bfloat16), *weights


@pytest.mark.parametrize("name", CASES)
def test_kernels_agree_with_eager(name, compiler):
    check_case(compiler, name, torch.bfloat16, (1,), (150,))


@pytest.mark.parametrize("hazard", HAZARDS)
def test_no_hazard_gives_a_wrong_result(hazard, tmp_path):
    hazard(Compiler(tmp_path, "cuda"))


@pytest.mark.parametrize("rows", [1, 19, 150, 9000])
def test_matmuls_at_real_widths_read_a_matrix_in_either_order(rows, compiler):
    x, gate, up, down = mlp_arguments(compiler, rows)
    compiler.check(lambda x, *w: gated_mlp(x, *w), (x, gate, up.T.contiguous().T, down.T.contiguous().T))
    compiler.assert_all_compiled()


def test_more_values_than_32_bits_can_index(compiler):
    x = torch.randn(2**31 // 4096 + 5, 4096, device="cuda", dtype=torch.bfloat16)
    got = compiler.compile(wave)(x)
    for part in slice(0, 9), slice(2**18 - 4, 2**18 + 4), slice(-9, None):
        assert_like(got[part], wave(x[part]))


def test_nothing_is_copied(compiler):
    arguments = mlp_arguments(compiler, 1)
    compiled = compiler.compile(lambda x, gate, up, down: functional.linear(x, gate) @ up)
    compiled(*arguments)
    torch.cuda.reset_peak_memory_stats()
    compiled(*arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < arguments[1].nbytes / 4


def test_calls_follow_the_work_on_their_own_streams(compiler):
    compiled, (x, *weights) = compiler.compile(gated_mlp), mlp_arguments(compiler, 19)
    compiled(x, *weights)
    torch.cuda.synchronize()
    results = []
    for factor in 2, 3, 4:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            scaled = x * factor
            results.append([compiled(scaled, *weights) for _ in range(20)])
    torch.cuda.synchronize()
    assert_like(results, [[gated_mlp(x * factor, *weights)] * 20 for factor in (2, 3, 4)])


def test_weights_that_torch_has_just_written_are_read_whole(compiler):
    compiled, (x, *weights) = compiler.compile(gated_mlp), mlp_arguments(compiler, 1)
    first = compiled(x, *weights)
    torch.cuda._sleep(BUSY_CYCLES)
    results = [compiled(x, weights[0], weights[1].neg_(), weights[2]) for _ in range(40)]
    assert all(got.equal(first if turn % 2 else -first) for turn, got in enumerate(results))


def test_a_cuda_graph_replays_a_call_once_its_bucket_is_built(compiler):
    compiled, (x, *weights) = compiler.compile(gated_mlp), mlp_arguments(compiler, 100)
    torch._dynamo.mark_dynamic(first := x[:20].clone(), 0)
    compiled(first, *weights)
    few, graph = x[:19].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = compiled(few, *weights)
        with pytest.raises(SoarError, match="Call with as many rows before"):
            compiled(x, *weights)
    for _ in range(2):
        few.normal_()
        graph.replay()
        assert_like([got, compiled(x, *weights)], [gated_mlp(few, *weights), gated_mlp(x, *weights)])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_tensors_need_not_be_on_the_current_device(tmp_path):
    check_case(Compiler(tmp_path, "cuda:1"), "gated_mlp", torch.bfloat16, (5,))
