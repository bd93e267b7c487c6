"""Builds the graph's nodes. A function that is named after an op makes one, and derives its shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from soar.formats import format_of
from soar.formats.base import DENSE, Part, QuantisedFormat, WeightFormat
from soar.formats.column_major import ColumnMajor
from soar.runtime.graph import ALLOWS_FP8_INPUT, LOGIT_ROWS, TOKENS, Node, in_order
from soar.runtime.graph.columns import Columns
from soar.runtime.graph.dtypes import FP8

KEYS, VALUES = 0, 1


def graph_input(name: str, width: int, dtype: str, rows: str = TOKENS) -> Node:
    """An activation that the graph's caller supplies."""
    return Node("input", [], (rows, width), dtype, {"name": name})


def step_input(name: str) -> Node:
    """An integer for each row, which the engine supplies: `tokens`, `positions`, `slots` or `logit_rows`."""
    return graph_input(name, 1, "int32", LOGIT_ROWS if name == "logit_rows" else TOKENS)


def weight(name: str, shape: tuple[int, ...], dtype: str) -> Node:
    """A stored vector, or a matrix [outputs, inputs]. Experts' matrices are one matrix [experts * outputs, inputs]."""
    return Node("weight", [], shape, dtype, {"name": name})


def weight_names(node: Node) -> list[str]:
    """Returns the names of the weights that a node is made from."""
    return [step.attrs["name"] for step in in_order([node]) if step.op == "weight"]


def transposed(matrix: Node) -> Node:
    attrs = matrix.attrs | {"transposed": not matrix.attrs.get("transposed")}
    return replace(matrix, shape=matrix.shape[::-1], attrs=attrs)


def constant(values: ArrayLike) -> Node:
    """A vector whose values the graph itself holds."""
    flat = tuple(np.ravel(values).astype(float).tolist())
    return Node("constant", [], (len(flat),), "float32", {"values": flat})


def scalar_value(node: Node) -> float | None:
    return node.attrs["values"][0] if node.op == "constant" and node.width == 1 else None


def pointwise(function: str, operands: Sequence[Node], dtype: str) -> Node:
    """A function from `POINTWISE`. An operand of width 1 applies to every column, and a static one to every row."""
    width = max(operand.width for operand in operands)
    assert all(operand.width in (1, width) for operand in operands)
    assert all(operand.rows or len(operand.shape) == 1 for operand in operands), "a weight matrix takes no arithmetic"
    rows = [operand.rows for operand in operands if operand.rows][:1]
    return Node(function, list(operands), (*rows, width), dtype)


def take(x: Node, index: ArrayLike) -> Node:
    """The columns `index` of x. From a matrix it takes the rows that produce those columns."""
    columns = Columns(index)
    if x.op == "take":
        return take(x.inputs[0], x.attrs["columns"].index[columns.index])
    if np.array_equal(columns.index, np.arange(x.width)):
        return x
    return Node("take", [x], _with_width(x, len(columns)), x.dtype, {"columns": columns})


def untake(node: Node) -> tuple[Node, np.ndarray]:
    """Returns a source and the columns of it that make up the node."""
    return (node.inputs[0], node.attrs["columns"].index) if node.op == "take" else (node, np.arange(node.width))


def concat(parts: Sequence[Node]) -> Node:
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else "float32"
    return Node("concat", list(parts), _with_width(parts[0], sum(part.width for part in parts)), dtype)


def rejoined(joined: Node, source_op: str) -> Node | None:
    """Returns a `concat` as one take, if its parts are all columns of the same node, and that has this op."""
    sources, columns = zip(*map(untake, joined.inputs), strict=True)
    if len(set(sources)) > 1 or sources[0].op != source_op:
        return None
    return take(sources[0], np.concatenate(columns))


def _with_width(node: Node, width: int) -> tuple[str | int, ...]:
    return (width, *node.shape[1:]) if node.is_static else (node.shape[0], width)


def lookup(table: Node, index: Node) -> Node:
    """For each row, the rows of `table` that `index` names, side by side. The table is a weight or an activation."""
    return Node("lookup", [table, index], (index.rows, index.width * table.shape[1]), table.dtype)


def unreplace(index: Node) -> tuple[Node, list[float]]:
    """Returns the ids that an index is made from, and the numbers by which it replaces some, such as placeholders."""
    numbers = []
    while index.op == "where" and index.dtype == "int32":
        number, index = sorted(index.inputs[1:], key=lambda choice: not choice.is_static)
        numbers += number.attrs["values"]
    return index, numbers


def topk(x: Node, group: int, count: int) -> Node:
    """The places of the `count` largest within each `group` neighbouring columns, the largest first.

    A NaN is the largest of all, and of equal values the first wins.
    """
    assert x.width % group == 0 and 0 < count <= group
    return Node("topk", [x], (x.rows, x.width // group * count), "int32", {"group": group})


def gather(x: Node, index: Node, group: int) -> Node:
    """Within each `group` neighbouring columns of x, those that its equal share of `index` names."""
    assert x.width % group == 0 and index.width % (x.width // group) == 0
    return Node("gather", [x, index], index.shape, x.dtype, {"group": group})


def scatter(x: Node, index: Node, values: Node) -> Node:
    """x, with `values` in the columns that `index` names. Those must differ, unless there is only one value."""
    assert values.width in (1, index.width)
    return Node("scatter", [x, index, values], (index.rows, x.width), "float32")


def linear(x: Node, matrix: Node) -> Node:
    """x times the transpose of a weight or of a `dequantise`, in that matrix's dtype."""
    assert x.width == matrix.shape[1]
    return Node("linear", [x, matrix], (x.rows, matrix.width), matrix.dtype)


def indexed_linear(x: Node, matrix: Node, ids: Node, experts: int, shares: Node | None = None) -> Node:
    """A `linear` for each column of `ids`, which is a pick, by the expert that it names. The results lie side by side.

    `matrix` holds the experts' matrices, one under another. The picks read the same x, or each its own part of it.
    With `shares`, which has a factor for each pick, the result is the weighted sum of the picks instead.
    Constant ids give each head of x a matrix of its own.
    """
    assert x.width in (matrix.shape[1], ids.width * matrix.shape[1]) and matrix.width % experts == 0
    width = matrix.width // experts * (1 if shares else ids.width)
    inputs = [x, matrix, ids, shares] if shares else [x, matrix, ids]
    return Node("linear", inputs, (x.rows, width), matrix.dtype, {"experts": experts})


def is_indexed(node: Node) -> bool:
    return node.op == "linear" and "experts" in node.attrs


def picks_apart(matmul: Node) -> int:
    """Returns how many results of equal width lie side by side in a matmul's. Only an indexed one has several."""
    return matmul.inputs[2].width if len(matmul.inputs) == 3 else 1


def rows_of_every_expert(matmul: Node, columns: np.ndarray) -> np.ndarray:
    """Returns the rows of a matmul's weights that make some columns of any one pick, along the last axis."""
    experts = matmul.attrs.get("experts", 1)
    firsts = np.arange(experts)[:, None] * (matmul.inputs[1].width // experts)
    return (firsts + columns[..., None, :]).reshape(*columns.shape[:-1], -1)


def columns_of_one_pick(matmul: Node, columns: np.ndarray) -> np.ndarray | None:
    """Returns some columns of a matmul within one pick, if along the last axis they are the same of each in turn."""
    picks = picks_apart(matmul)
    if columns.shape[-1] % picks:
        return None
    size = matmul.width // picks
    within = columns.reshape(*columns.shape[:-1], picks, -1) - np.arange(picks)[:, None] * size
    return None if np.ptp(within, axis=-2).any() else within[..., 0, :]


def operand_dtype(core: Node) -> str:
    """Returns the dtype in which a matmul or attention multiplies."""
    return core.attrs.get("operands", core.inputs[1].dtype)


def allows_fp8_input(node: Node) -> bool:
    return ALLOWS_FP8_INPUT in node.attrs


def to_fp8(x: Node, block: int) -> tuple[Node, Node]:
    """The codes of x in FP8, and a scale for each `block` neighbouring columns, at which their largest is FP8's."""
    scales = Node("fp8_scales", [x], (x.rows, x.width // block), "float32", {"group": block})
    return Node("to_fp8", [x, scales], x.shape, FP8), scales


def from_fp8(codes: Node, scales: Node) -> Node:
    """The values that they stand for. Only a matmul reads this, and multiplies the codes themselves."""
    return Node("from_fp8", [codes, scales], codes.shape, "float32")


def quantise(matrix: Node, weight_format: QuantisedFormat, role: str, part: Part) -> Node:
    """The recipe of one part of a matrix that is stored in a format."""
    return Node("quantise", [matrix], part.shape, part.dtype, weight_format.to_attrs() | {"role": role})


def pack(plain: Node, weight_format: QuantisedFormat, role: str, part: Part) -> Node:
    """The recipe of one stored part of a matrix, from the plain part that a checkpoint gives."""
    return Node("pack", [plain], part.shape, part.dtype, weight_format.to_attrs() | {"role": role})


def literal(tensor: Tensor) -> Node:
    """The recipe of a stored tensor that a pass has already computed."""
    return Node("literal", [], tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), {"tensor": tensor})


def dequantise(parts: Sequence[Node], weight_format: QuantisedFormat, shape: tuple[int, ...], dtype: str) -> Node:
    """The matrix that some stored parts stand for. The kernels that read it dequantise it themselves."""
    return Node("dequantise", list(parts), shape, dtype, weight_format.to_attrs())


def weight_format(matrix: Node) -> WeightFormat:
    """Returns the format in which kernels find a matrix of a packed graph."""
    if matrix.op == "dequantise":
        return format_of(matrix.attrs)
    return ColumnMajor() if matrix.attrs.get("transposed") else DENSE


def dequantises_rows(node: Node) -> bool:
    return node.op == "lookup" and node.inputs[0].op == "dequantise"


def reduce(function: str, x: Node, group: int, dtype: str) -> Node:
    """The `mean`, `sum` or `amax` of each `group` neighbouring columns."""
    return Node(function, [x], (x.rows, x.width // group), dtype, {"group": group})


def norm(x: Node, group: int, eps: float, centred: bool) -> Node:
    """Each `group` neighbouring columns over their root mean square, after subtracting their mean if `centred`."""
    return Node("norm", [x], x.shape, "float32", {"group": group, "eps": eps, "centred": centred})


def rotary(x: Node, angles: Node, head_size: int, dtype: str) -> Node:
    """Turns columns 2i and 2i + 1 of each head by angle i. `angles` holds the cosines, then the sines.

    Pairs beyond the last angle stay as they are.
    """
    return Node("rotary", [x, angles], x.shape, dtype, {"head_size": head_size})


def attention(
    q: Node,
    k: Node,
    v: Node,
    head_size: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    dtype: str,
    **extras: Node,
) -> Node:
    """Causal attention within one sequence, over the last `window` tokens. Values may have a head size of their own.

    The `extras` may be `sinks`, a static score for each query head that takes its share of the softmax and has no
    value; and `value_queries`, whose products with the values are added to those of q with the keys.
    """
    kv_heads = k.width // head_size
    sizes = {"kv_heads": kv_heads, "head_size": head_size, "value_size": v.width // kv_heads}
    attrs = sizes | {"scale": scale, "window": window, "softcap": softcap, "extras": tuple(extras)}
    return Node("attention", [q, k, v, *extras.values()], (q.rows, q.width // k.width * v.width), dtype, attrs)


def write_kv(whole: Node, part: int, slots: Node, layer: int) -> Node:
    """Stores the KEYS or VALUES of the attention `whole` in a layer of the pool, each row at its slot.

    If the pool is in FP8, a third input has a scale for each column, which the row is divided by.
    """
    x, widths = whole.inputs[1 + part], [each.width for each in whole.inputs[1:3]]
    attrs = {"layer": layer, "part": part, "head_size": x.width // whole.attrs["kv_heads"], "slot_width": sum(widths)}
    return Node("write_kv", [x, slots], x.shape, whole.dtype, attrs)


def paged_attention(whole: Node, keys: Node, values: Node) -> Node:
    """The attention `whole`, for each sequence of a step, over what `write_kv` has put in the pool.

    If that is in FP8, the extras include `key_scale` and `value_scale`, and `operands` is its dtype once loaded.
    """
    inputs = [whole.inputs[0], keys, values, *whole.extras.values()]
    return Node("paged_attention", inputs, whole.shape, whole.dtype, whole.attrs | {"layer": keys.attrs["layer"]})


def causal_conv(x: Node, taps: Node, dilation: int, dtype: str) -> Node:
    """Each column of x, summed over its own latest tokens, which lie `dilation` apart. Before the first are zeros.

    `taps` is a static vector [tokens, columns] of their factors, the oldest token's first.
    """
    assert taps.is_static and taps.width % x.width == 0
    return Node("causal_conv", [x, taps], x.shape, dtype, {"dilation": dilation})


class Recurrence(NamedTuple):
    """The attributes of a `recurrence`."""

    key_size: int
    value_size: int
    decay_per: Literal["head", "key", "value"]  # what has a column of the decay to itself, within each head
    delta: bool  # whether an update is only what the state does not yet predict
    scale: float = 1.0  # of the queries
    eps: float | None = None  # with one, each query and key is first divided by sqrt(its sum of squares + eps)


def recurrence(q: Node, k: Node, v: Node, log_decay: Node, form: Recurrence, dtype: str, **extras: Node) -> Node:
    """Carries a state S [keys, values] for each head through a sequence. It starts as zeros, and each token does:

        S = exp(log_decay * rates) * S
        S += outer(k, beta * (v - k @ S if delta else v))
        result = scale * q @ S

    Neighbouring heads may share their queries and keys. The `extras` are 1 if they are left out: `beta` has a column
    for each head, and `rates` is a static vector [heads, keys, values].
    """
    heads = v.width // form.value_size
    assert q.width == k.width and heads % (k.width // form.key_size) == 0
    assert log_decay.width == heads * {"head": 1, "key": form.key_size, "value": form.value_size}[form.decay_per]
    attrs = form._asdict() | {"extras": tuple(extras)}
    return Node("recurrence", [q, k, v, log_decay, *extras.values()], v.shape, dtype, attrs)


def transpose_heads(matrix: Node, heads: int) -> Node:
    """A matrix that stacks one for each head, with each of those transposed."""
    shape = heads * matrix.shape[1], matrix.width // heads
    return Node("transpose_heads", [matrix], shape, matrix.dtype, {"heads": heads})


def shard(static: Node, index: np.ndarray) -> Node:
    """On rank r, what `take` gives for row r of `index`."""
    return Node("shard", [static], _with_width(static, index.shape[1]), static.dtype, {"columns": Columns(index)})


def shard_inputs(matrix: Node, ranks: int) -> Node:
    """On rank r, the r-th of so many equal pieces of each row."""
    return Node("shard_inputs", [matrix], (matrix.width, matrix.shape[1] // ranks), matrix.dtype)


def broadcast(x: Node) -> Node:
    """Rank 0's value."""
    return Node("broadcast", [x], x.shape, x.dtype)


def all_reduce(x: Node) -> Node:
    """The sum of the ranks' values."""
    return Node("all_reduce", [x], x.shape, x.dtype)


def all_gather(x: Node, ranks: int) -> Node:
    """The ranks' columns, side by side."""
    return Node("all_gather", [x], (x.rows, ranks * x.width), x.dtype)


def stored_as(node: Node) -> Node:
    """Returns the node whose memory holds this one."""
    return node.inputs[0] if node.traits.in_place else node
