"""Traces a model with TorchDynamo into an FX graph, with no weights and no GPU."""

import gc
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, TextIO, cast

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram

from soar.frontend.origins import short_path
from soar.frontend.replacing import standing_in
from soar.runtime.errors import SoarError


@torch.library.custom_op("soar::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    unsupported: str,
) -> Tensor:
    """Marks causal attention in a trace; tensors are [tokens, heads, head size], and `sinks` has one score a head.

    `unsupported` names what else the model's attention takes, so that lowering can refuse it with the module.
    """
    assert not unsupported
    return plain_attention(q, k, v, scale, window, softcap, sinks)


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Computes the same in ordinary torch ops, on any device and with gradients."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    positions = torch.arange(len(q), device=q.device)
    age = positions[:, None] - positions
    scores = scores.masked_fill((age < 0) | (age >= (window or len(q))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v.float()).to(q.dtype).contiguous()


@attention.register_fake
def _attention_shape(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


def is_attention(traced: fx.Node) -> bool:
    return traced.target is torch.ops.soar.attention.default


def capture(model: torch.nn.Module, device: str = "meta", hidden: Tensor | None = None) -> ExportedProgram:
    """Traces `model(tokens [1, T], positions [1, T], logit_rows [R])` with T and R symbolic.

    Given one token's `hidden` state, the model also takes one like it for each token.
    """
    # Dynamo would take one tensor passed twice for one input, and a size of 1 for a constant.
    examples = [torch.zeros(shape, dtype=torch.long, device=device) for shape in [(1, 7), (1, 7), (3,)]]
    examples += [] if hidden is None else [hidden.repeat(1, 7, 1)]
    tokens, logit_rows = Dim("T", min=1), Dim("R", min=1)
    shapes = ({1: tokens}, {1: tokens}, {0: logit_rows}, {1: tokens})[: len(examples)]
    try:
        with torch.no_grad(), _quiet(), _no_collection(), standing_in(model):
            return torch.export.export(model, tuple(examples), dynamic_shapes=shapes, strict=True)
    except Exception as error:  # whatever the model's own code or Dynamo raises
        raise SoarError(f"Cannot capture this model as one graph: {_reason(error)}.") from error


@contextmanager
def _no_collection() -> Iterator[None]:
    """Turns off the garbage collector. Tracing makes little garbage, and looking for it takes a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _WithoutGraphs:
    """A stream, less the partial graphs that export prints. The progress bar must still get through."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if text.startswith("class GraphModule") else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the traceback and the graph that torch prints before it raises, which would bury the refusal."""
    loggers = [logging.getLogger(name) for name in ("torch._guards", "torch._subclasses.fake_tensor")]
    with warnings.catch_warnings(), redirect_stderr(cast(TextIO, _WithoutGraphs(sys.stderr))), ExitStack() as stack:
        warnings.filterwarnings("ignore", "While compiling, we found certain side effects")
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def _reason(error: Exception) -> str:
    summary = str(error).strip().partition("\n")[0].rstrip(".")
    if summary.startswith("Constraints violated"):
        return "its code loops or branches on the number of tokens"
    if raised := re.search(r"raised exception (.+)", str(error)):
        summary = raised[1]
    stack = re.findall(r'File "([^"]+)", line (\d+), in (\w+)', str(error))
    frames = [(Path(file).name, *rest) for file, *rest in stack if not short_path(file).startswith("torch/")]
    return f"TorchDynamo reports {summary!r}" + (" at {}:{}, in {}".format(*frames[-1]) if frames else "")
