"""Column maps, the order of nodes, and the references that are more than one call to torch."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

from soar import ops
from soar.runtime.graph import COLLECTIVES, reference
from soar.runtime.graph.columns import Columns
from soar.runtime.graph.op_table import OPS
from soar.runtime.graph.pointwise import POINTWISE
from tests.support.small_graphs import assert_close, f, graph_of, hidden


@pytest.mark.parametrize(
    ("index", "loops", "step"),
    [
        ([4], (), 1),
        ([1, 3, 5], ((3, 2),), 2),
        ([2, 1, 0], ((3, -1),), -1),
        ([7, 7], ((2, 0),), 0),
        ([2, 3, 0, 1, 6, 7, 4, 5], ((2, 4), (2, -2), (2, 1)), None),
        ([0, 1, 2, 5, 6], None, None),
        ([0, 1, 4, 6], None, None),
    ],
)
def test_a_column_map_is_loops_only_if_it_is_regular(index, loops, step):
    columns = Columns(index)
    assert (columns.strided and columns.strided.loops, columns.step) == (loops, step)
    assert Columns.from_json(json.loads(json.dumps(columns.to_json()))).index.tolist() == index
    x = torch.arange(16.0).view(2, 8)
    assert reference.take(ops.take(hidden(8), index), x).equal(x[:, index])


def test_a_deep_graph_is_ordered_without_recursion():
    chain = [hidden()]
    for _ in range(5000):
        chain.append(f("add", chain[-1], chain[-1]))
    assert graph_of(chain[-1]).nodes()[2:] == chain


@pytest.mark.parametrize("window", [None, 1, 4, 20])
@pytest.mark.parametrize("count", [1, 3, 9])
def test_the_last_queries_attend_as_in_the_whole_sequence(count, window):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(heads, 9, 8, generator=generator) for heads in (4, 2, 2))
    seen = torch.from_numpy(np.tri(9) - np.tri(9, k=-(window or 9))).bool()
    wanted = functional.scaled_dot_product_attention(q, k, v, seen, scale=0.7, enable_gqa=True)
    node = ops.attention(hidden(32), hidden(), hidden(), 8, 0.7, window, None, "float32")
    got = reference.attend(node, q.transpose(0, 1).unflatten(1, (2, 2))[-count:], k, v, None)
    assert_close(got, wanted.transpose(0, 1).flatten(1)[-count:])


def test_the_table_of_ops_and_the_references_name_the_same_ops():
    computed = {name for name, op in OPS.items() if op.kind in ("row", "routing", "core")}
    assert computed <= {*reference.REFERENCES, *POINTWISE} <= OPS.keys()
    assert all(hasattr(reference.Collectives, name) and hasattr(ops, name) for name in COLLECTIVES)
