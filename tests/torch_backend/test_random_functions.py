"""Random functions, of ops that SOAR compiles and of ops that it must leave alone, agree with eager torch."""

import random

import pytest
import torch
from torch.nn import functional

from tests.support.torch_functions import Compiler, assert_like

SIZE = 4  # of every dimension, so that no shape tells rows from columns
AXES = ("-1", "-1", "-1", "0", "1", "-2")
STEPS = (
    *("{a} + {b}", "{a} * {b}", "{a} - {b}", "torch.maximum({a}, {b})", "torch.where({a} > 0.123, {a}, {b})"),
    *("{a}.tanh()", "{a} * 1", "{a}.clone()", "{a}.float()", "{a}.square()", "{a} / ({b}.square() + 1).sqrt()"),
    *("{a}.mean({axis}, keepdim=True)", "{a}.sum({axis})", "{a}.amax({axis}, keepdim=True)", "{a}.softmax({axis})"),
    *("{a} - {a}.mean(-1, keepdim=True)", "{a} * ({a}.square().mean(-1, keepdim=True) + 0.1).rsqrt()"),
    *("functional.layer_norm({a}, [4], v, eps=0.1)", "functional.rms_norm({a}, [4], v, 0.1)", "{a} * v", "{a} + 0.5"),
    *("functional.linear({a}, w, v)", "{a} @ w", "{a} @ w.T", "{a} @ {b}", "functional.linear({a}, w[:1])"),
    *("{a}.flip({axis})", "{a}.chunk(2, {axis})[1]", "{a}[..., ::2]", "{a}[..., 1]", "{a}.unsqueeze({axis})"),
    *(
        "torch.cat([{a}, {b}], {axis})",
        "torch.stack([{a}, {b}], {axis})",
        "{a}.unflatten(-1, (2, 2))",
        "{a}.flatten(-2)",
    ),
    *("{a}.transpose(0, -1)", "{a}.add_(1)", "{a}.mul_({b}.clone())", "{a}.contiguous()", "{a}.cumsum({axis})"),
)


def arguments(rank):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn([SIZE] * each, generator=generator) for each in (rank, rank, 1, 2)]


def define(lines, results):
    namespace = {"torch": torch, "functional": functional}
    exec("\n    ".join(["def function(x, y, v, w):", *lines, f"return {', '.join(results)},"]), namespace)
    return namespace["function"]


def random_function(rng, rank):
    names, lines = ["x", "y"], []
    while len(lines) < 10:
        step = rng.choice(STEPS).format(a=rng.choice(names[-2:]), b=rng.choice([*names, "v"]), axis=rng.choice(AXES))
        line = f"t{len(lines)} = {step}"
        try:
            define([*lines, line], ["x"])(*arguments(rank))
        except (RuntimeError, IndexError, ValueError):  # the shapes do not fit
            continue
        names.append(f"t{len(lines)}")
        lines.append(line)
    print(*lines, sep="\n")
    return define(lines, [*names[-2:], *rng.sample(names, 2)])


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 200))])
def test_a_random_function_agrees_with_eager(seed, tmp_path):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 3])
    function, ours, theirs = random_function(rng, rank), arguments(rank), arguments(rank)
    compiled = Compiler(tmp_path, interpret=seed % 4 > 0).compile(function, dynamic=seed % 5 == 0)
    assert_like([compiled(*ours), ours], [function(*theirs), theirs])
