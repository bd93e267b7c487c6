"""A user's own torch module: the attention op that it calls, and its capture."""

import copy
import inspect
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from soar import ops
from soar.frontend import capture
from soar.frontend.lower import lower
from soar.frontend.traced import FLOATS
from soar.runtime.checks import check_number
from soar.runtime.errors import SoarError
from soar.runtime.graph import LOGITS, Graph, Node
from soar.runtime.graph.pointwise import POINTWISE
from soar.runtime.options import DTYPES


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes causal attention within one sequence, in the dtype of `v`.

    `q` is [tokens, heads, head size], and `k` is [tokens, KV heads, head size]. So is `v`, whose head size may differ
    and is the result's. A token sees the last `window` tokens, itself included. Scores are scaled by `scale` (head
    size ** -0.5), then bounded by `softcap`. `sinks` [heads] joins each softmax as a score that has no value.
    """
    if (
        {q.ndim, k.ndim, v.ndim} != {3}
        or k.shape[:2] != v.shape[:2]
        or q.shape[2] != k.shape[2]
        or q.shape[1] % k.shape[1]
    ):
        raise SoarError("soar.attention takes q [tokens, heads, size], and k and v [tokens, a divisor of heads, size]")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise SoarError("soar.attention takes sinks of shape [heads]")
    if (window is not None and window < 1) or (softcap is not None and softcap <= 0):
        raise SoarError("soar.attention takes a window and a softcap that are positive, or None")
    scale = q.shape[2] ** -0.5 if scale is None else scale
    q, k = q.to(v.dtype), k.to(v.dtype)
    if torch.compiler.is_exporting():
        return capture.attention(q, k, v, scale, window, softcap, sinks, "")
    return capture.plain_attention(q, k, v, scale, window, softcap, sinks)


class OwnModule(nn.Module):
    """A copy of the module for tracing, with no values in its parameters. A `dtype` other than auto converts them."""

    def __init__(self, module: nn.Module, dtype: str) -> None:
        super().__init__()
        _check_signature(module)
        self.max_length = getattr(module, "max_model_len", None)
        if self.max_length is not None:
            self.max_length = check_number("The module's max_model_len", self.max_length, 2, 2**31, whole=True)
        self.dtype = _own_dtype(module) if dtype == "auto" else dtype
        self._weights = dict(module.named_parameters(remove_duplicate=False))
        self._constants = _constants(module)
        self.lm = _hollow_copy(module, self._constants, None if dtype == "auto" else getattr(torch, dtype)).eval()

    def forward(self, tokens: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
        logits = self.lm(tokens[0], positions[0])
        if not isinstance(logits, Tensor) or logits.ndim != 2 or not logits.is_floating_point():
            raise SoarError("forward(tokens, positions) must return one tensor of logits, [tokens, vocabulary]")
        return logits[logit_rows]

    def graph(self) -> Graph:
        buffers = {name: tensor.detach().cpu() for name, tensor in self._constants.items() if not tensor.is_meta}
        with torch.autocast("cpu", enabled=False):  # the caller's is no part of the module
            picked = lower(capture.capture(self, "cpu"), buffers, prefix="lm.").outputs[LOGITS]
        graph = Graph({LOGITS: replace(_pick_before_head(*picked.inputs), dtype=picked.dtype)})
        named = {node.attrs["name"] for node in graph.nodes() if node.op == "weight"}
        if lost := named - self._weights.keys() - self._constants.keys():
            raise SoarError(f"{min(lost)} is in a container or a global. Make it a buffer or an attribute.")
        return graph

    def tensors(self) -> dict[str, Tensor]:
        """Returns the values of what the graph's weights may name."""
        if empty := [name for name, weight in self._weights.items() if weight.is_meta]:
            raise SoarError(f"{empty[0]} is on the meta device. Load the weights, or pass random_weights=True.")
        return self._constants | self._weights


def _check_signature(module: nn.Module) -> None:
    signature = inspect.signature(module.forward)
    if "attention_mask" in signature.parameters and hasattr(module, "save_pretrained"):
        raise SoarError("This is a transformers model. Save it with save_pretrained, and compile that folder.")
    try:
        signature.bind("tokens", "positions")
    except TypeError:
        raise SoarError(f"{type(module).__name__} needs a forward(tokens, positions).") from None


def _own_dtype(module: nn.Module) -> str:
    largest = max(module.parameters(), key=Tensor.numel, default=None)
    if largest is None:
        raise SoarError(f"{type(module).__name__} has no parameters.")
    for name, weight in module.named_parameters():
        if weight.is_floating_point() and str(weight.dtype).removeprefix("torch.") not in DTYPES:
            raise SoarError(
                f'{name} is in {weight.dtype}, which SOAR does not keep. Pass dtype="float32" to convert it.'
            )
    return FLOATS.get(largest.dtype, "float32")


def _constants(module: nn.Module) -> dict[str, Tensor]:
    """Returns a module's buffers, and the tensors that it holds as plain attributes."""
    constants = dict(module.named_buffers(remove_duplicate=False))
    for path, part in module.named_modules(remove_duplicate=False):
        held = {name: value for name, value in vars(part).items() if isinstance(value, Tensor)}
        constants |= {f"{path}.{name}".removeprefix("."): value for name, value in held.items()}
    return constants


def _hollow_copy(module: nn.Module, constants: dict[str, Tensor], dtype: torch.dtype | None) -> nn.Module:
    """Copies a module with its tensors unwritten. Constants keep their dtype: 16 bits would spoil rotary angles."""
    stand_ins = {id(tensor): torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in constants.values()}
    for weight in module.parameters():
        empty = torch.empty(weight.shape, dtype=dtype if dtype and weight.is_floating_point() else weight.dtype)
        stand_ins[id(weight)] = nn.Parameter(empty, requires_grad=False)
    try:
        hollow = copy.deepcopy(module, dict(stand_ins))
    except Exception as error:  # whatever the module holds
        raise SoarError(f"Cannot copy {type(module).__name__} to trace it: {error}.") from error
    for name, tensor in constants.items():
        path, _, leaf = name.rpartition(".")
        delattr(hollow.get_submodule(path), leaf)
        hollow.get_submodule(path).register_buffer(leaf, stand_ins[id(tensor)], persistent=False)
    return hollow


def _pick_before_head(logits: Node, rows: Node) -> Node:
    """Returns the logits of only `rows`, which are picked before the last matmul. The module gives every token's."""

    def look_up(node: Node, reader: Node) -> Node:
        return replace(ops.lookup(node, rows), module=reader.module, lines=reader.lines)

    @cache
    def picked(node: Node) -> Node:
        if node.is_static:
            return node
        if node.op == "linear":
            inputs = [look_up(node.inputs[0], node), node.inputs[1]]
        elif node.op in POINTWISE or node.op in ("take", "concat"):
            inputs = [picked(source) for source in node.inputs]
        else:
            return look_up(node, node)
        return replace(node, inputs=inputs, shape=(rows.rows, node.width))

    return picked(logits)
