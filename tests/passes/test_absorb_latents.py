"""Latent attention as a pass. `after` checks that it leaves the numbers as they were."""

import numpy as np
import pytest

from soar import ops
from soar.passes.absorb_latents import absorb_latents
from tests.support.small_graphs import after, f, hidden, project, reasons, weight

OWN, SHARED, VALUE = 6, 2, 5


def attention(keys, values, heads=4, kv_heads=4, shared_first=False, **extras):
    """Attention whose heads join their part of `keys` to the same shared columns."""
    own = np.arange(keys.width).reshape(kv_heads, OWN)
    shared = np.tile(keys.width + np.arange(SHARED), (kv_heads, 1))
    k = ops.take(
        ops.concat([keys, hidden(SHARED, "shared")]), np.hstack([shared, own] if shared_first else [own, shared])
    )
    return ops.attention(hidden(heads * (OWN + SHARED), "q"), k, values, OWN + SHARED, 0.5, 4, 3.0, "float32", **extras)


def projected(latent, kv_heads=4):
    return project(latent, "keys", kv_heads * OWN), project(latent, "values", kv_heads * VALUE)


@pytest.mark.parametrize("heads", [4, 8])
@pytest.mark.parametrize("shared_first", [False, True])
def test_only_the_latent_and_the_shared_columns_are_attended_to(heads, shared_first):
    output = attention(*projected(hidden(7)), heads, shared_first=shared_first, sinks=weight("sinks", heads))
    graph, _ = after(output, absorb_latents)
    (node,) = [node for node in graph.nodes() if node.op == "attention"]
    assert [each.width for each in node.inputs[1:3]] == [SHARED, 7] and node.attrs["kv_heads"] == 1


KEYS, VALUES = projected(hidden(7))


@pytest.mark.parametrize(
    ("keys", "values", "reason"),
    [
        (f("add", KEYS, weight("bias", KEYS.width)), VALUES, "its keys' own columns come from add"),
        (KEYS, f("silu", VALUES), "its values come from silu"),
        (KEYS, ops.concat([ops.take(VALUES, range(10)), hidden(10, "other")]), "its values come from several ops"),
        (KEYS, projected(hidden(7, "other"))[1], "different latents"),
        (*projected(hidden(50)), "would save no room"),
    ],
)
def test_it_says_why_it_declines(keys, values, reason):
    _, report = after(attention(keys, values), absorb_latents)
    assert not report.fired and reason in reasons(report, "absorb_projections")


def test_ordinary_attention_is_passed_over_in_silence():
    _, report = after(ops.attention(hidden(24, "q"), KEYS, VALUES, OWN, 0.5, None, None, "float32"), absorb_latents)
    assert not report.fired and not report.declined
