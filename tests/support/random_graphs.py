"""Modules of random arithmetic that no model has."""

import random
from itertools import count

import numpy as np

from soar import ops
from soar.runtime.graph.pointwise import POINTWISE
from tests.support.small_graphs import (
    f,
    project,
    weight,
)


class RandomChains:
    """Every pointwise function, in a random order, in a few short chains that each follow a matmul."""

    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), (f"w{i}" for i in count())
        self.functions = self.rng.sample(list(POINTWISE), len(POINTWISE))

    def __call__(self, x):
        residual = project(x, "residual", self.rng.choice([7, 16, 40]))
        results = []
        for functions in np.array_split(self.functions, self.rng.randint(4, 6)):
            values = [project(f("cos", residual), next(self.names), residual.width)]
            for function in functions:
                values.append(self.apply(str(function), values, residual))
            results.append(values[-1])
        return ops.concat(results)

    def apply(self, function, values, residual):
        x = values[-1]
        if function in ("sqrt", "sqrt_rn", "rsqrt", "log", "log1p", "reciprocal"):
            return f(function, f("add", f("abs", x), 0.5))
        if function.startswith("to_"):  # of a value that the matmul's last bits cannot tip
            return f("add", x, f(function, f("mul", f("heaviside", x, 0), 0.3)))
        if function in ("exp", "expm1"):
            return f(function, f("minimum", x, 2))
        if POINTWISE[function].arity == 1:
            return f(function, x)
        other = self.rng.choice([self.rng.choice(values), residual, weight(next(self.names), x.width), -0.75])
        other = residual if other is x else other  # or a product would become a square
        first, second = self.rng.sample([x, other], 2)
        if function == "where":
            return f(function, f("relu", x), f("add", first, 1), second)
        return f(function, first, f("add", f("square", second), 0.5) if function.startswith("div") else second)
