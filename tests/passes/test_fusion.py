"""Each kind of fusion fires, holds back where it must, and gives kernels that compute the same numbers."""

import numpy as np
import pytest

from soar import ops
from soar.passes.fuse_epilogues import fuse_epilogues
from soar.passes.fuse_norms import fuse_norms
from soar.passes.fuse_pointwise import fuse_pointwise
from soar.passes.page_attention import page_attention
from tests.support.small_graphs import (
    after,
    assert_kernels_agree,
    attend,
    f,
    gained,
    hidden,
    kernels,
    norm,
    pick,
    project,
    reasons,
    turn,
    weight,
)

BEFORE = (page_attention, fuse_norms, fuse_epilogues, fuse_pointwise)


def fuse(block, last):
    return after(block(hidden()), *BEFORE[: BEFORE.index(last) + 1])


def parts(x, *ranges):
    """Some columns of one matmul."""
    whole = project(x, "w", max(max(each) for each in ranges) + 1)
    return [ops.take(whole, each) for each in ranges]


def biased(x):
    return f("add", x, weight("bias", x.width))


def gate(x, first=range(0, 32, 2), second=range(1, 32, 2)):
    left, right = parts(x, first, second)
    return f("mul", f("silu", left), right)


def rotary_layer(x, prepare=turn):
    q, k, v = parts(x, range(16), range(16, 24), range(24, 32))
    return attend(prepare(q), prepare(k), v)


def head_norms(x, q_group=8):
    return rotary_layer(x, lambda y: turn(gained(norm(y, q_group if y.width == 16 else 8), f"gain{y.width}")))


FUSIONS = {  # the block, the pass, its rule, and the kernel that results
    "RMSNorm and matmul": (lambda x: project(gained(norm(x)), "w"), fuse_norms, "norm_into_matmul", "norm mul linear"),
    "RMSNorm with no gain": (lambda x: project(norm(x), "w"), fuse_norms, "norm_into_matmul", "norm linear"),
    "bias": (lambda x: biased(project(x, "w")), fuse_epilogues, "bias", "linear add"),
    "GeLU": (lambda x: f("gelu", biased(project(x, "w"))), fuse_epilogues, "activation", "linear add gelu"),
    "residual": (lambda x: f("add", x, project(x, "w")), fuse_epilogues, "residual", "linear add"),
    "gate": (gate, fuse_epilogues, "gate", "linear take silu take mul"),
    "rotary and KV write": (
        rotary_layer,
        fuse_epilogues,
        "kv_write",
        "linear take rotary take rotary write_kv take write_kv",
    ),
    "LayerNorm": (
        lambda x: project(biased(gained(norm(project(x, "a"), centred=True))), "b"),
        fuse_pointwise,
        "into_reader",
        "norm mul add",
    ),
    "pointwise": (
        lambda x: f("div", y := f("sin", x), f("add", f("square", y), 1)),
        fuse_pointwise,
        "into_reader",
        "lookup sin square add div",
    ),
    "side by side": (head_norms, fuse_pointwise, "side_by_side", "norm mul rotary norm mul rotary write_kv"),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_fires(name):
    block, last, rule, kernel = FUSIONS[name]
    graph, report = fuse(block, last)
    assert report.fired[rule]
    assert kernel in kernels(graph)


@pytest.mark.parametrize("name", FUSIONS)
def test_kernels_agree_with_the_unfused_graph(name, tmp_path):
    assert_kernels_agree(FUSIONS[name][0], tmp_path)


def detour(x):
    y = project(x, "w")
    return f("add", y, norm(y))


def shared_norm(x):
    y = gained(norm(x))
    return f("add", project(y, "w"), y)


def one_reads_the_other(x):
    first, second = parts(x, range(16), range(16, 32))
    y = norm(first)
    return f("add", project(y, "next"), f("mul", norm(second), y))


def body_and_head(x):
    first, second = parts(x, range(16), range(16, 32))
    return f("add", pick(project(norm(first, centred=True), "next")), project(pick(second), "head"))


def two_readers(x):
    y = f("exp", x)
    return f("add", project(f("sin", y), "a"), project(f("cos", y), "b"))


OBSTACLES = {  # the block, the pass, its rule, and the reason
    "LayerNorm": (lambda x: project(norm(x, centred=True), "w"), fuse_norms, "norm_into_matmul", "mean"),
    "a norm of each head": (lambda x: project(norm(x, 8), "w"), fuse_norms, "norm_into_matmul", "more than one"),
    "a gain for each token": (lambda x: project(f("mul", norm(x), x), "w"), fuse_norms, "norm_into_matmul", "weight"),
    "a shared norm": (shared_norm, fuse_norms, "norm_into_matmul", "other readers"),
    "a bias on one column": (
        lambda x: f("add", project(x, "w", 1), weight("bias", 16)),
        fuse_epilogues,
        "bias",
        "different tiles",
    ),
    "a residual that comes later": (detour, fuse_epilogues, "residual", "between"),
    "a gate in halves": (lambda x: gate(x, range(16), range(16, 32)), fuse_epilogues, "activation", "different tiles"),
    "a gate with pairs astride": (
        lambda x: gate(x, range(1, 33, 2), range(2, 34, 2)),
        fuse_epilogues,
        "gate",
        "different tiles",
    ),
    "reversed columns": (lambda x: parts(x, range(15, -1, -1))[0], fuse_epilogues, "section", "between tiles"),
    "rotary from an odd column": (lambda x: turn(parts(x, range(1, 17))[0]), fuse_epilogues, "rotary", "pairs"),
    "rotary on every other column": (lambda x: turn(parts(x, range(0, 32, 2))[0]), fuse_epilogues, "rotary", "pairs"),
    "two readers": (two_readers, fuse_pointwise, "into_reader", "several kernels"),
    "a reader that reorders": (
        lambda x: ops.take(f("exp", x), np.roll(range(16), 1)),
        fuse_pointwise,
        "into_reader",
        "another order",
    ),
    "norms of two sizes": (lambda x: norm(gained(norm(x, 4))), fuse_pointwise, "into_reader", "another number"),
    "siblings of two sizes": (lambda x: head_norms(x, 16), fuse_pointwise, "side_by_side", "different numbers"),
    "siblings in a chain": (one_reads_the_other, fuse_pointwise, "side_by_side", "reads the other"),
    "siblings in body and head": (body_and_head, fuse_pointwise, "side_by_side", "different rows"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_holds_back(name):
    block, last, rule, reason = OBSTACLES[name]
    assert reason in reasons(fuse(block, last)[1], rule)


@pytest.mark.parametrize("after_norm", [biased, lambda y: f("gelu", y), lambda y: attend(y, turn(y), y)])
def test_an_epilogue_ends_at_an_op_that_needs_the_whole_row(after_norm):
    graph, report = fuse(lambda x: after_norm(norm(project(x, "w"))), fuse_epilogues)
    assert not report.fired
    assert "linear" in kernels(graph)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OBSTACLES if name != "siblings in body and head"])
def test_a_miss_costs_no_accuracy(name, tmp_path):
    assert_kernels_agree(OBSTACLES[name][0], tmp_path, disabled=["interleave_weights"])


def test_two_loads_from_each_of_two_values_keep_their_own_names(tmp_path):
    def block(x):
        other = hidden(name="other")
        first, second = (f("mul", ops.take(x, half), ops.take(other, half)) for half in np.arange(16).reshape(2, 8))
        return f("sub", first, second)

    assert_kernels_agree(block, tmp_path)
