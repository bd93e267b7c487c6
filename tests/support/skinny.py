"""A check of the skinny matmul by itself, on matrices in which every block has a scale of its own."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import torch

from soar import ops, pipeline
from soar.codegen import schedules
from soar.codegen.kernels.matmul import skinny
from soar.codegen.kernels.matmul.skinny import SkinnyMatmul, SkinnyTiles
from soar.formats.fp8 import Fp8
from soar.runtime.graph import Graph
from tests.support.launching import Kernels
from tests.support.small_graphs import gained, norm

BUCKETS, ROWS = (4, 8), (2, 4, 7)
ROUNDING = 0.03  # of the worst of many values in bfloat16; one wrong scale gives over 0.1


class Case(NamedTuple):
    n: int
    k: int
    weight_format: Fp8 | None
    tiles: SkinnyTiles
    dtype: str = "bfloat16"


AWKWARD = {  # sizes that no tile divides
    "dense": Case(20, 712, None, SkinnyTiles(8, 384, 2)),
    "a scale a row": Case(20, 720, Fp8(), SkinnyTiles(16, 512, 2)),
    "blocks of half a line": Case(12, 704, Fp8(64), SkinnyTiles(8, 256, 2), "float16"),
    "blocks of a line": Case(20, 1152, Fp8(128), SkinnyTiles(8, 768, 2)),
    "blocks of two runs": Case(20, 768, Fp8(256), SkinnyTiles(16, 128, 1, norm_first=True)),
}
WIDE = {
    "dense": Case(4096, 4096, None, SkinnyTiles(8, 1024)),
    "a scale a row": Case(4096, 4096, Fp8(), SkinnyTiles(8, 2048, 8)),
    "blocks": Case(4096, 5120, Fp8(128), SkinnyTiles(8, 2560, norm_first=True)),
    "blocks in wider tiles": Case(4096, 2048, Fp8(128), SkinnyTiles(16, 512)),
}


def _matrix(case):
    """Returns the stored tensors by name, and the matrix that they stand for."""
    values = torch.randn(case.n, case.k)
    if not case.weight_format:
        dense = (values / 64).to(getattr(torch, case.dtype))
        return {"matrix": dense}, dense.float()
    codes = (64 * values).to(torch.float8_e4m3fn)
    scales = 2 ** (4 * torch.rand(case.n, case.k // (case.weight_format.block or case.k)) - 14)
    names = case.weight_format.tensor_names("matrix")
    return dict(zip(names, (codes, scales), strict=True)), case.weight_format.decode(codes, scales)


def worst_errors(case, target):
    """Returns the largest error of any value, relative to the usual size of its column's, for each number of rows."""
    torch.manual_seed(0)
    dtype, (stored, matrix) = getattr(torch, case.dtype), _matrix(case)
    x, dense = ops.graph_input("x", case.k, case.dtype), ops.weight("matrix", (case.n, case.k), case.dtype)
    graph = pipeline.optimise(Graph({"y": ops.linear(replace(gained(norm(x)), dtype=case.dtype), dense)}))
    if case.weight_format:
        parts = [
            ops.weight(name, tuple(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in stored.items()
        ]
        graph.outputs["y"].inputs[1] = ops.dequantise(parts, case.weight_format, dense.shape, case.dtype)
    gain = (1 + 0.3 * torch.randn(case.k)).to(dtype).float()
    stored["gain"] = gain.to(getattr(torch, graph.recipes["gain"].dtype))

    def choose(problem, target):
        assert not SkinnyMatmul().declines(problem, target)
        return skinny.fit(case.tiles, problem)

    errors = {}
    with patch.object(schedules, "choose", choose), closing(Kernels(graph, stored, target, BUCKETS)) as kernels:
        for rows in ROWS:
            given = torch.randn(rows, case.k).to(dtype).float()
            wanted = torch.nn.functional.rms_norm(given, [case.k], gain, 1e-3) @ matrix.T
            errors[rows] = float(((kernels(x=given)["y"].float() - wanted) / matrix.norm(dim=1)).abs().max())
    return errors
