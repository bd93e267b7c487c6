"""Graphs that no model has, through all the passes: whatever fires, the numbers stay."""

import random
from itertools import count

import numpy as np
import pytest

from soar import ops, pipeline
from soar.runtime.graph.pointwise import POINTWISE
from tests.support.random_graphs import RandomChains
from tests.support.small_graphs import (
    as_model,
    assert_close,
    assert_kernels_agree,
    attend,
    evaluate,
    f,
    interpret,
    kernels,
    norm,
    optimised,
    project,
    turn,
    weight,
)


class RandomBlock:
    def __init__(self, seed):
        self.rng, self.names, self.values = random.Random(seed), (f"w{i}" for i in count()), []
        self.disabled = [name for name in pipeline.OPTIONAL_PASSES if self.rng.random() < 0.1]

    def __call__(self, x):
        self.values = [x]
        steps = [self.project] * 2 + [self.take] * 2 + [self.pointwise] * 4 + [self.reduce, self.join, self.attend]
        for _ in range(self.rng.randint(4, 14)):
            self.values.append(self.rng.choice(steps)(self.rng.choice(self.values[-3:])))
        read = {source for node in self.values for source in node.inputs}
        return ops.concat([node for node in self.values if node not in read] + [x])

    def like(self, x):
        return self.rng.choice([node for node in self.values if node.width in (1, x.width)])

    def project(self, x):
        return project(x, next(self.names), self.rng.choice([1, 7, 8, 16, 16, 32]))

    def take(self, x):
        columns, half = np.arange(x.width), x.width // 2
        shuffled = self.rng.sample(range(x.width), x.width)
        choices = columns[::2], columns[1::2], columns[:half], columns[half:], columns[::-1], shuffled
        return ops.take(x, self.rng.choice([each for each in (*choices, columns.repeat(2)) if len(each)]))

    def pointwise(self, x):
        if self.rng.random() < 0.3:
            return f(self.rng.choice(["silu", "tanh", "neg", "cos"]), x)
        other = self.rng.choice([self.like(x), self.like(x), weight(next(self.names), x.width), 1, 0.5])
        return f(self.rng.choice(["add", "mul", "sub"]), *self.rng.sample([x, other], 2))

    def reduce(self, x):
        group = self.rng.choice([size for size in (x.width, x.width, 4, 8) if x.width % size == 0])
        kind = self.rng.choice(["rms", "rms", "layer", "mean", "sum"])
        return ops.reduce(kind, x, group, "float32") if kind in ("mean", "sum") else norm(x, group, kind == "layer")

    def join(self, x):
        return ops.concat([x, self.rng.choice(self.values)])

    def attend(self, x):
        if x.width % 8:
            return x
        k, v = (self.rng.choice([node for node in self.values if node.width == x.width]) for _ in "kv")
        return self.rng.choice([turn(x), attend(turn(x), turn(k), v), attend(x, k, v)])


def test_passes_keep_the_numbers():
    for seed in range(300):
        graph = as_model(block := RandomBlock(seed))
        wanted = evaluate(graph)
        assert_close(evaluate(optimised(graph, block.disabled)), wanted)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(100)])
def test_kernels_keep_the_numbers(seed, tmp_path):
    block = RandomBlock(seed)
    assert_kernels_agree(block, tmp_path, block.disabled)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(100)])
def test_chains_of_pointwise_ops_fuse_after_a_matmul_and_match_torch(seed, tmp_path):
    graph = as_model(RandomChains(seed))
    wanted = evaluate(graph)
    graph = optimised(graph, ["merge_projections"] * (seed % 2))
    assert {op for kernel in kernels(graph) if "linear" in kernel for op in kernel.split()} >= POINTWISE.keys()
    assert not POINTWISE.keys() & {op for kernel in kernels(graph) if "linear" not in kernel for op in kernel.split()}
    for got in interpret(graph, tmp_path):
        assert_close(got, wanted[: len(got)])
