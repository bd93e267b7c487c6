"""What a trace runs instead of the five functions by which transformers' models carry a state.

Each has the signature of the one that it replaces, for one sequence that starts with no state. Only the step from token
to token is an op of its own. Biases, activations, gates and skip connections are traced as ordinary arithmetic.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from soar.frontend.stateful import causal_conv, recurrence

L2_NORM_EPS = 1e-6


def convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1
) -> Tensor:
    """`hidden_states` is [1, channels, tokens], and `weight` is [channels, taps]."""
    result = causal_conv(hidden_states[0].T, weight, dilation)
    if bias is not None:
        result = result + bias
    if activation is not None:
        from transformers.activations import ACT2FN  # slow to import, and a user's own module needs none of it

        result = ACT2FN[activation](result)
    return result.to(hidden_states.dtype).T[None]


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    *,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, None]:
    """Tensors are [1, tokens, heads, ...]. The log of the decay, `g`, has a value for each head or for each key."""
    log_decay = g[0, ..., None] if g.ndim == 4 else g[0, ..., None, None]
    scale, eps = query.shape[-1] ** -0.5, L2_NORM_EPS if use_qk_l2norm_in_kernel else None
    return recurrence(query[0], key[0], value[0], log_decay, beta[0], None, True, scale, eps)[None], None


def mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """Activations are [1, tokens, heads or groups, ...], and weights have a value for each head."""
    x, step = hidden_states[0], _time_step(dt[0], dt_bias, dt_softplus)
    shortest, longest = dt_limit
    if shortest > 0 or not dt_softplus:
        step = step.clamp(min=shortest)
    if longest < math.inf:
        step = step.clamp(max=longest)
    result = recurrence(C[0], B[0], x, (step * A)[..., None, None], step, None, False, 1.0, None).float()
    return (result if D is None else result + D[:, None] * x)[None]


def mamba1_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Tensor:
    """Activations are [1, channels or keys, tokens], and `A` is [channels, keys]. The channels make up one head."""
    x, step = hidden_states[0].T, _time_step(dt[0].T, delta_bias, delta_softplus)
    q, k, v = (each[:, None] for each in (C[0].T, B[0].T, x * step))
    result = recurrence(q, k, v, step[:, None, None], None, A.T[None], False, 1.0, None)[:, 0]
    if D is not None:
        result = result + x * D
    if z is not None:
        result = result * functional.silu(z[0].T)
    return result.T[None]


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    step = dt.float() if bias is None else dt.float() + bias
    return functional.softplus(step) if softplus else step


class StandIn(NamedTuple):
    """A replacement, and what it takes to compare it with the function that it replaces."""

    function: Callable[..., Any]
    head_axes: Mapping[str, int]  # by parameter, so that a comparison can leave most heads out


DELTA_RULE = StandIn(delta_rule, dict.fromkeys(("query", "key", "value", "g", "beta"), 2))
MAMBA2_HEADS = dict.fromkeys(("hidden_states", "dt", "B", "C"), 2) | dict.fromkeys(("A", "D", "dt_bias"), 0)
STAND_INS = {
    "causal_conv1d_fn": StandIn(convolution, {}),
    "torch_chunk_gated_delta_rule": DELTA_RULE,
    "chunk_kimi_delta_attention": DELTA_RULE,
    "mamba2_chunk_scan": StandIn(mamba2_scan, MAMBA2_HEADS),
    "mamba_selective_scan": StandIn(mamba1_scan, {}),
}
