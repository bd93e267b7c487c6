"""Every pointwise function that SOAR knows. A new activation is one more row.

A row's key is its op in the graph, and also the name of the ATen op that lowers to it, if there is one.
"""

from typing import NamedTuple


class Function(NamedTuple):
    """A pointwise function, as kernels and as torch compute it."""

    triton: str  # a formula in float32
    torch: str  # the reference, as a path under `torch`
    options: tuple[tuple[str, str], ...] = ()  # keyword arguments of the reference

    @property
    def arity(self) -> int:
        return sum(f"{{{i}}}" in self.triton for i in range(3))


POINTWISE = {
    "add": Function("{0} + {1}", "add"),
    "sub": Function("{0} - {1}", "sub"),
    "mul": Function("{0} * {1}", "mul"),
    "div": Function("{0} / {1}", "div"),
    "div_rn": Function("tl.div_rn({0}, {1})", "div"),  # correctly rounded, and slower
    "gt": Function("tl.where({0} > {1}, 1.0, 0.0)", "gt"),
    "ge": Function("tl.where({0} >= {1}, 1.0, 0.0)", "ge"),
    "heaviside": Function("tl.where({0} == 0.0, {1}, tl.where({0} > 0.0, 1.0, 0.0))", "heaviside"),
    "where": Function("tl.where({0} != 0.0, {1}, {2})", "where"),
    "max": Function("tl.maximum({0}, {1}, tl.PropagateNan.ALL)", "maximum"),
    "min": Function("tl.minimum({0}, {1}, tl.PropagateNan.ALL)", "minimum"),
    "maximum": Function("tl.maximum({0}, {1})", "maximum"),  # only for operands that are not NaN
    "minimum": Function("tl.minimum({0}, {1})", "minimum"),
    "identity": Function("{0}", "clone"),  # gives an output memory of its own
    "neg": Function("-{0}", "neg"),
    "abs": Function("tl.abs({0})", "abs"),
    "floor": Function("tl.floor({0})", "floor"),
    "to_float16": Function("intrinsics.round_to_float16({0})", "Tensor.half"),
    "to_bfloat16": Function("intrinsics.round_to_bfloat16({0})", "Tensor.bfloat16"),
    "square": Function("{0} * {0}", "square"),
    "reciprocal": Function("1.0 / {0}", "reciprocal"),
    "sqrt": Function("tl.sqrt({0})", "sqrt"),
    "sqrt_rn": Function("tl.sqrt_rn({0})", "sqrt"),
    "rsqrt": Function("tl.rsqrt({0})", "rsqrt"),
    "exp": Function("tl.exp({0})", "exp"),
    "expm1": Function("intrinsics.expm1({0})", "expm1"),
    "log": Function("tl.log({0})", "log"),
    "log1p": Function("intrinsics.log1p({0})", "log1p"),
    "sin": Function("tl.sin({0})", "sin"),
    "cos": Function("tl.cos({0})", "cos"),
    "erf": Function("tl.erf({0})", "erf"),
    "tanh": Function("intrinsics.tanh({0})", "tanh"),
    "sigmoid": Function("intrinsics.sigmoid({0})", "sigmoid"),
    "relu": Function("tl.where({0} < 0.0, 0.0, {0})", "relu"),
    "softplus": Function("tl.where({0} > 20.0, {0}, intrinsics.log1p(tl.exp({0})))", "nn.functional.softplus"),
    "silu": Function("{0} * intrinsics.sigmoid({0})", "nn.functional.silu"),
    "gelu": Function("0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))", "nn.functional.gelu"),
    "gelu_tanh": Function(
        "{0} * intrinsics.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))",
        "nn.functional.gelu",
        (("approximate", "tanh"),),
    ),
}
COMMUTATIVE = frozenset({"add", "mul", "max", "min", "maximum", "minimum"})
