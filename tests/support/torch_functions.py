"""Functions for `torch.compile`, and the checks against eager torch that hold on any device."""

import re
import threading
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from soar.torch_backend import compile_graph

WIDTH = 24
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Compiler:
    """Compiles functions for one way of running, and reads their dumps."""

    def __init__(self, folder, device="cpu", **options):
        torch._dynamo.reset()
        torch.manual_seed(0)
        self.folder, self.device, self.options = folder, device, options

    def compile(self, function, **keywords):
        return torch.compile(function, backend=compile_graph, options=self.options | {"dump": self.folder}, **keywords)

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)

    @torch.no_grad()
    def check(self, function, *calls, **keywords):
        """Each call is a tuple of arguments."""
        compiled = self.compile(function, **keywords)
        for arguments in calls:
            assert_like(compiled(*arguments), function(*arguments))

    @property
    def summary(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("graph_*/summary.txt")))

    @property
    def graphs(self):
        return len(list(self.folder.glob("graph_*")))

    def assert_all_compiled(self):
        assert "compiles" in self.summary and "eagerly" not in self.summary, self.summary

    def launches(self):
        """Counts those of the first region's latest plan."""
        (plan,) = self.folder.glob("graph_0_0/region_0/*plan_memory*.txt")
        return len(re.findall(r"^ +\w+\[\d+\]\(", plan.read_text(), re.MULTILINE))


def assert_like(got, wanted):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        scale = float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        tolerance = TOLERANCES.get(theirs.dtype, 1e-12 * theirs.is_floating_point())
        torch.testing.assert_close(ours, theirs, atol=tolerance * scale, rtol=tolerance, equal_nan=True)


def wave(x):
    return x.sin().pow(2).mean(-1, keepdim=True) * (x + 1)


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_and_norm(x, residual, gain):
    total = x + residual
    return rms_norm(total, gain), total


def gated_mlp(x, gate, up, down):
    return functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)


def hidden_and_projection(x, matrix):
    hidden = x.tanh()
    return hidden, functional.linear(hidden, matrix)


def norm_of_heads(x, matrix, gain):
    heads = functional.linear(x, matrix).unflatten(-1, (3, 8))
    return functional.rms_norm(heads, [8], gain).flatten(-2)


def in_place(x):
    doubled = x * 2
    doubled += 1
    return functional.relu(doubled, inplace=True)


class Example(NamedTuple):
    function: object
    shapes: list  # of its arguments; ... stands for the leading dimensions
    launches: int | None = None  # for a few rows


X, VECTOR, SQUARE = (..., WIDTH), (WIDTH,), (WIDTH, WIDTH)
CASES = {
    "wave": Example(wave, [X], 1),
    "chain": Example(lambda x, y: (x.exp() - y / 3).clamp(-1, 2) * torch.where(x > y, x, 0.5), [X, X], 1),
    "rms_norm": Example(rms_norm, [X, VECTOR], 1),
    "add_and_norm": Example(add_and_norm, [X, X, VECTOR], 1),
    "default_epsilon": Example(lambda x: functional.rms_norm(x * 1e-3, [WIDTH]), [X], 1),
    "layer_norm": Example(lambda x, gain, bias: functional.layer_norm(x, [WIDTH], gain, bias), [X, VECTOR, VECTOR], 1),
    "softmax": Example(lambda x: x.softmax(-1), [X], 1),
    "reductions": Example(lambda x: (x.square().sum(-1).sqrt(), (x - 9).amax(-1, keepdim=True), x.var(-1)), [X]),
    "row_factor": Example(lambda x, factor: x * factor, [X, (..., 1)], 1),
    "halves": Example(lambda x: torch.cat([x.chunk(2, -1)[1].neg(), x[..., :12]], -1), [X]),
    "same_twice": Example(lambda x: (x + 1, x + 1, x * 1, x.clone()), [X]),
    "in_place": Example(in_place, [X], 1),
    "epilogue": Example(
        lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)) + x, [X, SQUARE, VECTOR], launches=1
    ),
    "columns_first": Example(lambda x, w, bias: torch.relu(x @ w + bias), [X, (WIDTH, 40), (40,)], 1),
    "transposed": Example(lambda x, w: (x @ w.T).tanh(), [X, (40, WIDTH)], 1),
    "both_ways": Example(lambda x, w: functional.linear(x @ w, w), [X, (WIDTH, 7)], 2),
    "norm_and_matmul": Example(lambda x, gain, w: functional.linear(rms_norm(x, gain), w), [X, VECTOR, SQUARE]),
    "gated_mlp": Example(gated_mlp, [X, (40, WIDTH), (40, WIDTH), (WIDTH, 40)], 3),
    "hidden_and_projection": Example(hidden_and_projection, [X, SQUARE], 2),
    "norm_of_heads": Example(norm_of_heads, [X, SQUARE, (8,)]),
}


def check_case(compiler, name, dtype, *leading_shapes):
    """Runs a case with each leading shape in turn."""
    case = CASES[name]
    weights = [None if ... in shape else compiler.randn(*shape, dtype=dtype) / 3 for shape in case.shapes]
    calls = [
        [
            compiler.randn(*lead, shape[1], dtype=dtype) if ... in shape else weights[i]
            for i, shape in enumerate(case.shapes)
        ]
        for lead in leading_shapes
    ]
    compiler.check(case.function, *calls)
    compiler.assert_all_compiled()


class MlpBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


@torch.no_grad()
def weights_that_change(compiler):
    block, x = MlpBlock().to(compiler.device), compiler.randn(5, WIDTH)
    compiled = compiler.compile(block)
    changes = (
        lambda: None,
        lambda: block.gate.weight.mul_(2),
        lambda: block.up.weight.data.add_(1),  # which torch's version counter misses
        lambda: setattr(block.norm.weight, "data", compiler.randn(WIDTH)),
        lambda: setattr(block.down, "weight", nn.Parameter(compiler.randn(WIDTH, 40))),
        lambda: block.load_state_dict(MlpBlock().state_dict()),
    )
    for change in changes:
        change()
        assert_like(compiled(x), block(x))
    compiler.assert_all_compiled()


def awkward_memory(compiler):
    whole, matrix = compiler.randn(6 * 2 * WIDTH + 1), compiler.randn(WIDTH * WIDTH + 1)[1:].view(SQUARE)
    misaligned = whole[1 : 1 + 6 * WIDTH].view(6, WIDTH)
    strided = whole[:-1].view(6, -1)[:, ::2]
    repeated = whole[:WIDTH].expand(6, WIDTH)
    transposed = compiler.randn(WIDTH, 6).T
    inputs = compiler.randn(6, WIDTH), misaligned, strided, repeated, transposed
    compiler.check(lambda x, w: functional.linear(x, w).relu() + 1, *((x, matrix) for x in inputs), (strided, matrix.T))
    compiler.assert_all_compiled()


@torch.no_grad()
def a_transposed_input_gives_torchs_strides(compiler):
    x = compiler.randn(WIDTH, 6).T
    got = compiler.compile(lambda x: x.sin() + 1)(x)
    assert got.stride() == (x.sin() + 1).stride()
    assert_like(got, x.sin() + 1)


def empty_inputs(compiler):
    compiler.check(
        wave, *((compiler.randn(*shape),) for shape in [(0, WIDTH), (3, WIDTH), (4, WIDTH), (0, WIDTH), (3, 0)])
    )


def broadcasts(compiler):
    def function(x, by_position, by_batch, by_column, scalar):
        return ((x + by_position) * by_batch).tanh() * by_column + scalar

    compiler.check(function, [compiler.randn(*shape) for shape in [(4, 4, 4), (4, 4), (4, 1, 4), (1, 1, 4), ()]])
    assert "shared along some leading dimensions" in compiler.summary and "compiles" in compiler.summary


def sizes_that_coincide(compiler):
    """A vector is as long as there are rows, and a matrix is also an activation."""

    def function(x, vector):
        return x * x.sum(-1) + (vector + 1), (x @ x).exp() * vector[:, None], x.sum(-1) + vector

    compiler.check(function, (compiler.randn(8, 8) / 3, compiler.randn(8)))


def the_leading_dimensions_are_not_mixed(compiler):
    def function(x):
        y = x.tanh()
        mixed = y.mean(0, keepdim=True), y.softmax(1), y.flip(0), y.flip(1), y.transpose(0, 1), y.cumsum(0), y.sum()
        joined = torch.cat([y, y]), torch.stack([y, y], 1), y[1:], y[:, 0], y.amax([1, 2]), y.chunk(1)[0], y.var()
        return [each * 2 for each in (*mixed, *joined, functional.layer_norm(y, y.shape[1:]))]

    compiler.check(function, (compiler.randn(3, 3, 3),), (compiler.randn(4, 2, 3),))
    assert "leading dimension" in compiler.summary


@torch.no_grad()
def mutation_and_aliasing(compiler):
    def function(x, y):
        before = x * 2
        x.contiguous().add_(1)
        after = y * 3
        half = after[:, :4]
        half.mul_(2)
        return before, after + x, half, after, y.view(-1, 2, 12), y.float()

    for aliased in False, True:
        ours = compiler.randn(3, WIDTH), compiler.randn(3, WIDTH)
        theirs = tree_map_only(torch.Tensor, torch.clone, ours)
        if aliased:
            ours, theirs = (ours[0], ours[0][:]), (theirs[0], theirs[0][:])
        got = compiler.compile(function)(*ours)
        assert_like([got, ours], [function(*theirs), theirs])
        assert got[2].data_ptr() == got[3].data_ptr() and got[4].data_ptr() == got[5].data_ptr() == ours[1].data_ptr()


def aliases_that_tracing_hides(compiler):
    def idle_dropout(x):
        doubled = x * 2
        same = functional.dropout(doubled, training=False)
        doubled += 1
        return same * 3

    for function in idle_dropout, lambda x: (x * 2).data + 1, lambda x: (x * 2)[4:].as_strided([4], [1], 0):
        compiler.check(function, (compiler.randn(WIDTH),))


@torch.no_grad()
def results_outlast_the_next_call(compiler):
    compiled, inputs = compiler.compile(lambda x: (wave(x), x * 1)), [compiler.randn(3, WIDTH) for _ in range(3)]
    results = [compiled(x) for x in inputs]
    wanted = [(wave(x), x.clone()) for x in inputs]
    inputs[0].zero_()
    assert_like(results, wanted)


def other_dtypes(compiler):
    def function(x, counts, mask, double):
        return (counts + 2**40) * 3, (x * counts).sin() + 1, torch.where(mask, x, 0).exp(), x > 0, double.exp() / 3

    x = compiler.randn(3, WIDTH)
    compiler.check(function, (x, (x * 9).long(), x < 0.5, x.double() / 3))
    compiler.check(lambda x: (x + 1).view(torch.bfloat16) * 2, (x.half().floor(),))
    assert all(dtype in compiler.summary for dtype in ("int64", "bool", "float64"))


def promotion(compiler):
    def function(narrow, wide, scalar):
        return narrow * wide, narrow * scalar, (wide + 1).half(), narrow.float(), (wide > narrow).to(narrow.dtype)

    compiler.check(
        function, (compiler.randn(3, WIDTH, dtype=torch.bfloat16), compiler.randn(3, WIDTH), compiler.randn())
    )
    compiler.assert_all_compiled()


@torch.no_grad()
def autocast(compiler):
    block, x = MlpBlock().to(compiler.device), compiler.randn(5, WIDTH)
    compiled = compiler.compile(block.gate)
    assert_like(compiled(x), block.gate(x))
    with torch.autocast(compiler.device, torch.bfloat16):
        assert_like(compiled(x), block.gate(x))
        got, wanted = compiler.compile(block)(x), block(x)
    assert got.dtype == wanted.dtype
    assert_like(got.bfloat16(), wanted.bfloat16())
    compiler.check(torch.autocast(compiler.device, torch.bfloat16)(lambda x: block.gate(x).relu()), (x,))


def numbers_that_change(compiler):
    def function(x, factor, shift, eps, power):
        return functional.layer_norm(x * factor + shift, [WIDTH], eps=eps) ** power + x / x.shape[0]

    numbers = (0.5, 1, 0.1, 2), (1.5, 2, 0.1, 2), (-2.5, 3, 5.0, 2), (3.5, 4, 9.0, 3)
    compiler.check(function, *((compiler.randn(3 + each[1], WIDTH), *each) for each in numbers))
    compiler.assert_all_compiled()


def a_changing_factor_keeps_its_precision(compiler):
    x = compiler.randn(9, WIDTH, dtype=torch.bfloat16)
    compiler.check(lambda x, factor: (x * factor).sin(), (x, 100.2), (x, 200.4))


def a_factor_beyond_float32(compiler):
    x = compiler.randn(3, WIDTH)
    compiler.check(lambda x, factor: x * factor, (x, 0.5), (x, 1.5), (x, 1e39))


def a_negated_view(compiler):
    compiler.check(wave, (torch._neg_view(compiler.randn(3, WIDTH)),))


@torch.no_grad()
def another_default_device(compiler):
    x = compiler.randn(3, WIDTH)
    for default in "meta", compiler.device:
        with torch.device(default):
            got = compiler.compile(wave)(x)
        assert_like(got, wave(x))
    compiler.assert_all_compiled()


def a_truth_value_that_changes(compiler):
    compiler.check(lambda x: x * (len(x) > 3), (compiler.randn(3, WIDTH),), (compiler.randn(5, WIDTH),), dynamic=True)
    compiler.assert_all_compiled()


def blocks_without_gradients(compiler):
    block, x = MlpBlock().to(compiler.device), compiler.randn(5, WIDTH)
    for mode in torch.no_grad, torch.inference_mode:

        def function(x, mode=mode):
            with mode():
                return block(x)

        got, wanted = compiler.compile(function)(x), function(x)
        assert_like(got, wanted)
        assert (got.is_inference(), torch.is_grad_enabled()) == (wanted.is_inference(), True)
    compiler.assert_all_compiled()


def rows_that_depend_on_data(compiler):
    def function(x):
        return wave(x[x[:, 0] > 0]) * x.sum().item()

    x = compiler.randn(9, WIDTH)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        compiler.check(function, (x,), (-x,), (-x.abs(),), fullgraph=True)


def values_that_are_not_finite(compiler):
    def function(x, w):
        return x.amax(-1), x.softmax(-1), functional.linear(x, w).clamp(-1, 1), torch.maximum(x, w[0])

    x = compiler.randn(4, WIDTH)
    x[0, 3], x[1, 5] = torch.nan, -torch.inf
    compiler.check(function, (x, compiler.randn(*SQUARE)))


def vectors_and_scalars(compiler):
    compiler.check(lambda x: x.sigmoid() * x, *((compiler.randn(*shape),) for shape in [(), (5,), (7,), (300,)]))
    compiler.check(lambda x, w: functional.linear(x, w).softmax(0), (compiler.randn(WIDTH), compiler.randn(5, WIDTH)))
    compiler.assert_all_compiled()


def widths_that_change(compiler):
    compiler.check(wave, *((compiler.randn(*shape),) for shape in [(3, 8), (5, 12), (6, 20), (7, 12)]))
    compiler.assert_all_compiled()


def everything_dynamic(compiler):
    block = MlpBlock().to(compiler.device)
    compiler.check(block, *((compiler.randn(*lead, WIDTH),) for lead in [(2, 3), (5, 7), (3, 3)]), dynamic=True)
    compiler.assert_all_compiled()
    assert compiler.graphs == 1
    compiler.check(wave, (compiler.randn(8, 8),), (compiler.randn(5, 8),), dynamic=True)
    compiler.assert_all_compiled()


def gradients(compiler):
    block, x = MlpBlock().to(compiler.device), compiler.randn(5, WIDTH).requires_grad_()
    compiled = compiler.compile(block)
    with torch.inference_mode():
        assert_like(compiled(x), block(x))
    got, wanted = (torch.autograd.grad(each(x).sum(), [x, *block.parameters()]) for each in (compiled, block))
    assert_like(got, wanted)
    assert "compiles" in compiler.summary and "it needs gradients" in compiler.summary
    jacobian = torch.func.jacrev(wave)
    assert_like(compiler.compile(jacobian)(x.detach()[0]), jacobian(x.detach()[0]))


def tangents_after_a_plain_call(compiler):
    compiled, x, tangent = compiler.compile(wave), compiler.randn(3, WIDTH), compiler.randn(3, WIDTH)
    compiled(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        assert_like(forward_ad.unpack_dual(compiled(dual)), forward_ad.unpack_dual(wave(dual)))


def threads(compiler):
    compiled, inputs, results = compiler.compile(wave), [compiler.randn(3, WIDTH) for _ in range(4)], {}
    compiled(inputs[0])

    def work(number):
        results[number] = [compiled(inputs[number]) for _ in range(5)]

    workers = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert_like([results[number] for number in range(4)], [[wave(x)] * 5 for x in inputs])


HAZARDS = (
    weights_that_change,
    awkward_memory,
    a_transposed_input_gives_torchs_strides,
    empty_inputs,
    broadcasts,
    sizes_that_coincide,
    the_leading_dimensions_are_not_mixed,
    mutation_and_aliasing,
    aliases_that_tracing_hides,
    results_outlast_the_next_call,
    other_dtypes,
    promotion,
    autocast,
    numbers_that_change,
    a_changing_factor_keeps_its_precision,
    a_factor_beyond_float32,
    a_negated_view,
    another_default_device,
    a_truth_value_that_changes,
    blocks_without_gradients,
    rows_that_depend_on_data,
    values_that_are_not_finite,
    vectors_and_scalars,
    widths_that_change,
    everything_dynamic,
    gradients,
    tangents_after_a_plain_call,
    threads,
)
