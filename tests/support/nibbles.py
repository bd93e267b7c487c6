"""Matrices of 4 bits with arbitrary codes and scales, and a check of the kernels that multiply by them."""

from contextlib import closing
from dataclasses import replace

import torch

from soar import ops, pipeline
from soar.formats.fp4 import Mxfp4, Nvfp4
from soar.formats.int4 import Int4
from soar.runtime.graph import Graph
from tests.support.launching import Kernels
from tests.support.small_graphs import gained, norm

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CASES = {  # a format and the model's dtype
    "int4": (Int4(128, False, "bfloat16"), "bfloat16"),
    "int4 with zero points": (Int4(32, True, "float16"), "float16"),
    "int4 with other scales": (Int4(64, True, "float16"), "bfloat16"),
    "int4 with wider scales": (Int4(32, False, "float32"), "float16"),
    "int4 in float32": (Int4(64, True, "float32"), "float32"),
    "mxfp4": (Mxfp4(), "bfloat16"),
    "mxfp4 in float16": (Mxfp4(), "float16"),
    "nvfp4": (Nvfp4(), "bfloat16"),
    "nvfp4 in float32": (Nvfp4(), "float32"),
}


def arbitrary(weight_format, rows, columns):
    """Returns plain parts, and the matrix that they stand for by the scheme's own definition."""
    torch.manual_seed(0)
    codes, groups = torch.randint(16, [rows, columns]), [rows, columns // weight_format.group]

    def spread(numbers):
        return numbers.float().repeat_interleave(weight_format.group, 1)

    if isinstance(weight_format, Int4):
        scales = (torch.randn(groups) / 256).to(getattr(torch, weight_format.scale_dtype))
        zeros = torch.randint(17, groups) if weight_format.has_zero_points else torch.full(groups, 8)
        return [codes, scales, zeros][: len(weight_format.roles)], (codes - spread(zeros)) * spread(scales)
    if isinstance(weight_format, Mxfp4):
        powers = torch.randint(-12, -4, groups)
        powers[1] += 9  # scales above 1
        return [codes, powers + 127], E2M1[codes] * spread(2.0**powers)
    scales, factors = torch.randint(0x7F, groups).byte(), (0.5 + torch.rand(rows, 1)) / 2**13
    scales[1] %= 8  # zero and the subnormals
    factors[1] *= 2**13
    return [codes, scales, factors], E2M1[codes] * spread(scales.view(torch.float8_e4m3fn)) * factors


def packed(weight_format, plain):
    stored = weight_format.parts(tuple(plain[0].shape), None)
    return [
        weight_format.pack(role, rows).to(getattr(torch, part.dtype))
        for role, rows, part in zip(weight_format.roles, plain, stored, strict=True)
    ]


def worst_errors(case, width, columns, target, buckets):
    """Multiplies each bucket's rows, and returns the largest relative error in any row or column of each product."""
    weight_format, dtype = CASES[case]
    plain, matrix = arbitrary(weight_format, width, columns)
    stored = dict(zip(weight_format.tensor_names("matrix"), packed(weight_format, plain), strict=True))
    x = ops.graph_input("x", columns, dtype)
    dense = ops.weight("matrix", (width, columns), dtype)
    product = ops.linear(replace(gained(norm(x)), dtype=dtype), dense)
    graph = pipeline.optimise(Graph({"y": product}))
    parts = [
        ops.weight(name, tuple(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in stored.items()
    ]
    graph.outputs["y"].inputs[1] = ops.dequantise(parts, weight_format, dense.shape, dtype)
    gain = (1 + 0.3 * torch.randn(columns)).to(getattr(torch, dtype)).float()
    stored["gain"] = gain.to(getattr(torch, graph.recipes["gain"].dtype))
    errors = {}
    with closing(Kernels(graph, stored, target, buckets)) as kernels:
        for rows in buckets:
            given = torch.randn(rows, columns).to(getattr(torch, dtype)).float()
            normed = torch.nn.functional.rms_norm(given, [columns], gain, 1e-3)
            wrong = (kernels(x=given)["y"].float() - normed @ matrix.T) / matrix.norm(dim=1)
            errors[rows] = float(
                max(wrong.square().mean(axis).max() for axis in ((0, 1) if rows > 15 else (1,))).sqrt()
            )
    return errors
