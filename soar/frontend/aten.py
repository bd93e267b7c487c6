"""What each raw ATen op becomes in SOAR's graph."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from soar import ops
from soar.frontend import filling, lookups, masks, routing, stateful
from soar.frontend.complex_numbers import Complex, lower_complex
from soar.frontend.traced import FLOATS, RowCount, TracedOp, as_view
from soar.frontend.views import SAMPLE_TOKENS, Unsupported, View, layout, share_source
from soar.runtime.graph import TOKENS, Node
from soar.runtime.graph.pointwise import POINTWISE

# The movements that may be given the number of tokens. To any other, it would be a place to read from.
SHAPINGS = frozenset({"view", "_unsafe_view", "reshape", "unflatten", "expand", "repeat", "slice", "tensor_split"})
TRANSPOSES = frozenset({"t", "numpy_T", "mT", "transpose", "permute"})
# Not roll: one by the sample's number of tokens would seem to move nothing.
MOVEMENTS = frozenset(
    {*SHAPINGS, *TRANSPOSES, "flatten", "squeeze", "unsqueeze", "movedim", "repeat_interleave", "flip"}
    | {"narrow", "select", "index_select", "split", "split_with_sizes", "chunk", "unbind"}
    | {"cat", "concat", "concatenate", "stack"}
)
# They change no value here: soar.frontend.precision adds the rounding of a cast.
COPIES = frozenset({"to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "dropout"})
# They do the same to each place along the token axis, so it may be folded.
ROW_BLIND = frozenset(
    {*MOVEMENTS, *COPIES, *POINTWISE, "view_as", "rsub", "pow", "clamp"}
    | {"mean", "sum", "amax", "var", "layer_norm", "rms_norm"}
)
POWERS = {1: [], 2: ["square"], 0.5: ["sqrt"], -0.5: ["rsqrt"], -1: ["reciprocal"], 4: ["square", "square"]}
UNKNOWN = "is not an op that SOAR knows to work on each token alone"


def lower_call(call: TracedOp) -> Any:
    """Returns what an op becomes: a View, a matrix, a constant, a RowCount, or a list of those."""
    if call.name not in ROW_BLIND and any(isinstance(each, View) and each.is_folded for each in call.leaves()):
        raise Unsupported("takes the parts of a token for tokens of their own")
    if call.name == "sym_size":
        return RowCount()
    if "empty" in call.name and not (call.name in filling.EMPTIES and call.has(View)):
        raise Unsupported("makes a tensor to be filled in place")
    if not call.has(View, Node, Complex, RowCount):
        return _evaluate(call)
    if call.has(RowCount) and call.name not in SHAPINGS | filling.FACTORIES:
        raise Unsupported("computes values from the number of tokens")
    if call.target.namespace not in ("aten", "soar"):
        raise Unsupported(UNKNOWN)
    if call.has(Complex) or call.name in ("polar", "view_as_complex"):
        return lower_complex(call, _move if call.name in MOVEMENTS else None)
    if call.name in MOVEMENTS:
        return _move(call)
    if call.name in COPIES:
        return _copy(call)
    return LOWERINGS.get(call.name, _pointwise)(call)


def _evaluate(call: TracedOp) -> Any:
    """Runs an op on constants."""
    if torch.Tag.nondeterministic_seeded in call.target.tags:
        raise Unsupported("draws random numbers")
    args, kwargs = fx.node.map_aggregate(
        (call.args, call.kwargs), lambda leaf: torch.device("cpu") if isinstance(leaf, torch.device) else leaf
    )
    return call.target(*args, **kwargs)


def _move(call: TracedOp) -> Any:
    first, *rest = call.args
    if any(isinstance(leaf, View | Node) for leaf in (*rest, *call.kwargs.values())):
        raise Unsupported("moves data by amounts that are not constant")
    if call.has(torch.dtype):
        raise Unsupported("reads bits as another type")
    if isinstance(first, Node) and call.name in TRANSPOSES:
        return _transpose(call)
    joins = isinstance(first, list | tuple)
    source, labels = share_source([as_view(part) for part in (first if joins else [first])])
    rest = fx.node.map_aggregate(rest, lambda leaf: leaf.sign * SAMPLE_TOKENS if isinstance(leaf, RowCount) else leaf)
    parts = [call.example] if isinstance(call.example, Tensor) else call.example
    token_axes = [layout(part)[1] for part in parts]
    try:
        moved = call.target(labels if joins else labels[0], *rest, **call.kwargs)
    except (IndexError, RuntimeError):  # it reaches for a token beyond the sample's
        raise Unsupported("mixes tokens") from None
    if isinstance(moved, Tensor):
        return View.checked(source, moved, token_axes[0])
    return [View.checked(source, part, axis) for part, axis in zip(moved, token_axes, strict=True)]


def _view_as(call: TracedOp) -> View:
    x, (shape, token_axis) = as_view(call.args[0]), layout(call.example)
    return View.checked(x.node, x.labels.reshape(shape), token_axis)


def _transpose(call: TracedOp) -> Node:
    matrix, *axes = call.args
    swaps = call.target(torch.empty(1, 2), *axes).shape == (2, 1)
    return ops.transposed(matrix) if swaps else matrix


def _copy(call: TracedOp) -> Any:
    source = call.traced.all_input_nodes[0].meta["val"]
    if call.example.dtype == torch.bool and not isinstance(call.args[0], Tensor):
        return call.args[0] if source.dtype == torch.bool else masks.to_mask(call)
    exact = FLOATS.keys() | (set() if source.is_floating_point() else {torch.int32, torch.int64})
    if call.example.dtype not in exact:
        raise Unsupported(f"rounds to {call.example.dtype}")
    if call.name == "dropout" and call.arg(1, "p") and call.arg(2, "train"):
        raise Unsupported("draws random numbers")
    x = call.args[0]
    return x.to(call.example.dtype) if isinstance(x, Tensor) else x


def _pointwise(call: TracedOp) -> View:
    if call.name not in POINTWISE:
        raise Unsupported(UNKNOWN)
    if call.kwargs or len(call.args) != POINTWISE[call.name].arity:
        raise Unsupported("has an option that SOAR does not know")
    return _apply(call, call.name, *call.args)


def _apply(call: TracedOp, function: str, *operands: Any) -> View:
    """Applies a function, rounded as IEEE says if the op is exact. A GPU's usual quotients and roots may fall short."""
    if not call.exact or function not in ("div", "reciprocal", "sqrt"):
        return call.apply(function, *operands)
    if function == "sqrt":
        return call.apply("sqrt_rn", *operands)
    dividend, divisor = operands if function == "div" else (1, *operands)
    if isinstance(divisor, int | float) and math.frexp(divisor)[0] == 0.5:  # a power of two has an exact reciprocal
        return call.apply("mul", dividend, 1 / divisor)
    return call.apply("div_rn", dividend, divisor)


def _add(call: TracedOp) -> View:
    """Lowers a sum. The only one of integers that it allows is an offset position, which float32 holds exactly."""
    x, offset = call.args[:2]
    options = call.args[2:] or call.kwargs
    if call.example.dtype == torch.int64 and isinstance(offset, int) and abs(offset) < 1 << 16 and not options:
        return call.apply("add", x, offset, dtype="float32")
    return _pointwise(call)


def _subtract_from(call: TracedOp) -> View:
    if call.arg(2, "alpha", 1) != 1:
        raise Unsupported("has an option that SOAR does not know")
    return call.apply("sub", call.args[1], call.args[0])


def _power(call: TracedOp) -> View:
    x, exponent = call.args
    if not isinstance(exponent, int | float) or exponent not in (3, *POWERS):
        raise Unsupported("raises to a power that SOAR does not know")
    if exponent == 3:
        return call.apply("mul", call.apply("square", x), x)
    for function in POWERS[exponent]:
        x = _apply(call, function, x)
    return x


def _clamp(call: TracedOp) -> View:
    x = call.args[0]
    for function, bound in ("max", call.arg(1, "min")), ("min", call.arg(2, "max")):
        x = x if bound is None else _bound(call, function, x, bound)
    return x


def _extreme(call: TracedOp) -> View | list[View]:
    if call.target is torch.ops.aten.max.dim:
        return routing.largest(call)
    if not isinstance(call.arg(1, "other"), View | Node | Tensor):
        raise Unsupported(UNKNOWN)
    return _bound(call, call.name[:3], *call.args)


def _bound(call: TracedOp, function: str, *operands: Any) -> View:
    """Lowers a bound to `max` or `min`, which pass on a NaN as torch does, unless no operand can be one."""
    finite = all(_is_finite(as_view(operand).node) for operand in operands)
    return call.apply(f"{function}imum" if finite else function, *operands)


def _is_finite(node: Node) -> bool:
    """Whether it is a finite constant, a weight, or a projection with its bias and bounds."""
    if node.op == "constant":
        return all(map(math.isfinite, node.attrs["values"]))
    is_bias = node.op == "add" and node.inputs[1].is_static
    if is_bias or node.op in ("take", "maximum", "minimum"):
        return all(map(_is_finite, node.inputs))
    return node.op in ("weight", "linear")


def _reduce(call: TracedOp) -> View:
    x, group = as_view(call.args[0]).grouped(call.arg(1, "dim") or ())
    return call.result(ops.reduce(call.name, x, group, call.dtype))


def _with_reduction(function: str, x: Node, reduction: str, group: int) -> Node:
    """Returns a function of each column of x and of a reduction of that column's group."""
    reduced = ops.reduce(reduction, x, group, "float32")
    spread = reduced if reduced.width == 1 else ops.take(reduced, np.arange(x.width) // group)
    return ops.pointwise(function, [x, spread], "float32")


def _softmax(call: TracedOp) -> View:
    x, group = as_view(call.args[0]).along_last([call.args[1]])
    powers = ops.pointwise("exp", [_with_reduction("sub", x, "amax", group)], "float32")
    return call.result(replace(_with_reduction("div", powers, "sum", group), dtype=call.dtype))


def _variance(call: TracedOp) -> View:
    axes = call.arg(1, "dim")
    x, group = as_view(call.args[0]).along_last(() if isinstance(axes, bool) else axes or ())
    correction = call.kwargs.get("correction", call.arg(2, "unbiased"))
    squares = ops.pointwise("square", [_with_reduction("sub", x, "mean", group)], "float32")
    total = call.result(ops.reduce("sum", squares, group, "float32"))
    return call.apply("div", total, max(group - (1 if correction is None else correction), 0))


def _normalise(call: TracedOp) -> View:
    centred = call.name == "layer_norm"
    x, group = as_view(call.args[0]).grouped(range(-len(call.args[1]), 0))
    eps = call.arg(4, "eps", 1e-5) if centred else call.arg(3, "eps")
    if eps is None:
        raise Unsupported("leaves its epsilon to the dtype")
    result = call.result(ops.norm(x, group, eps, centred))
    for function, operand in ("mul", call.arg(2, "weight")), ("add", call.arg(3, "bias") if centred else None):
        result = result if operand is None else call.apply(function, result, operand)
    return result


def _project(call: TracedOp, x: Any, matrix: Any, bias: Any, transposed: bool) -> View:
    layout(call.example)  # refuses attention scores by their own name
    if not isinstance(matrix, Node) or call.kwargs:
        raise Unsupported("is not a plain product of activations and a weight matrix")
    flat, depth = as_view(x).grouped([-1])
    if flat.width != depth:
        raise Unsupported("applies one matrix to several parts of a token")
    if matrix.dtype != call.dtype:  # the model casts it, and a kernel multiplies in the dtype that is stored
        matrix = replace(matrix, dtype=call.dtype)
    result = call.result(ops.linear(flat, ops.transposed(matrix) if transposed else matrix))
    return result if bias is None else call.apply("add", result, bias)


def _matmul(call: TracedOp) -> View:
    left, right = call.args
    if isinstance(left, Node) and isinstance(right, View) and right.token_axis == right.labels.ndim - 1 > 0:
        return _project(call, View(right.node, right.labels.mT, right.token_axis - 1), left, None, transposed=False)
    examples = [source.meta["val"] for source in call.traced.all_input_nodes]
    if isinstance(right, Node) or min(each.ndim for each in examples) < 2 or str(examples[0].shape[-1]) != "1":
        return _project(call, left, right, None, transposed=True)
    return call.apply("mul", left, right)  # an outer product


def _outer(call: TracedOp) -> View:
    left, right = map(as_view, call.args)
    return call.apply("mul", replace(left, labels=left.labels[:, None]), right)


def _attention(call: TracedOp) -> View:
    q, k, v, scale, window, softcap, sinks, unsupported = call.args
    if unsupported:
        raise Unsupported(f"also takes {unsupported}")
    if not scale > 0:  # kernels scale the scores after they have masked them
        raise Unsupported("has a scale that is not positive")
    if not all(isinstance(x, View) and x.token_axis == 0 and x.node.rows == TOKENS for x in (q, k, v)):
        raise Unsupported("attends over something other than the tokens")
    (_, heads, size), (_, kv_heads, key_size) = q.labels.shape, k.labels.shape
    if kv_heads != v.labels.shape[1] or size != key_size or heads % kv_heads:
        raise Unsupported("has queries, keys and values whose heads do not match")
    window = None if window and window >= 2**31 else window  # kernels count tokens in 32 bits
    inputs = q.materialise(), k.materialise(), v.materialise()
    extras = {} if sinks is None else {"sinks": as_view(sinks).materialise()}
    if any(extra.shape != (heads,) for extra in extras.values()):
        raise Unsupported("has sinks that are not one weight for each head")
    return call.result(ops.attention(*inputs, size, scale, window, softcap, call.dtype, **extras))


def _bypass(call: TracedOp) -> View:
    raise Unsupported("attends outside transformers' attention interface or soar.attention")


LOWERINGS: dict[str, Callable[[TracedOp], Any]] = {
    **filling.LOWERINGS,
    **lookups.LOWERINGS,
    **masks.LOWERINGS,
    **routing.LOWERINGS,
    **stateful.LOWERINGS,
    "add": _add,
    "rsub": _subtract_from,
    "pow": _power,
    "clamp": _clamp,
    **dict.fromkeys(("max", "min", "maximum", "minimum"), _extreme),
    "gelu": lambda call: call.apply("gelu_tanh" if call.arg(1, "approximate") == "tanh" else "gelu", call.args[0]),
    "mean": _reduce,
    "sum": _reduce,
    "amax": _reduce,
    "var": _variance,
    "softmax": _softmax,
    "layer_norm": _normalise,
    "rms_norm": _normalise,
    "linear": lambda call: _project(call, call.args[0], call.args[1], call.arg(2, "bias"), transposed=False),
    "addmm": lambda call: _project(call, call.args[1], call.args[2], call.args[0], transposed=True),
    "mm": _matmul,
    "matmul": _matmul,
    "outer": _outer,
    "view_as": _view_as,
    "attention": _attention,
    "scaled_dot_product_attention": _bypass,
}
